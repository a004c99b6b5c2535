"""The attributes of an unwrapped push, which arrive mixed with the request's own headers."""

import re
from collections.abc import Collection, Mapping
from http import HTTPStatus

from ....attributes import OWN_PREFIX
from .refusal import Refusal

_STANDARD = frozenset(
    """accept authorization b3 baggage cache-control cdn-loop connection cookie date digest dnt expect forwarded from
    function-execution-id host keep-alive max-forwards origin pragma range referer te traceparent tracestate trailer
    transfer-encoding true-client-ip upgrade upgrade-insecure-requests user-agent via x-api-key x-client-data
    x-cloud-trace-context x-endpoint-api-userinfo x-real-ip x-request-id x-request-start x-scheme""".split()  # noqa: SIM905
) | {
    f"content-{name}" for name in ("disposition", "encoding", "language", "length", "location", "md5", "range", "type")
}
_STANDARD_STARTS = (
    *("accept-", "if-", "proxy-", "sec-", "goog", "x-goog", "x-appengine-", "x-apigateway-", "x-serverless-"),
    *("x-forwarded-", "x-original-", "x-envoy-", "x-b3-"),
)

_ALWAYS_PASSED = re.compile(r"[A-Za-z0-9-]+")
"""The names of headers that no server or proxy drops."""

_WELL_KNOWN = (
    *("eventType", "eventTime", "bucketId", "objectId", "objectGeneration", "payloadFormat", "notificationConfig"),
    *("overwroteGeneration", "overwrittenByGeneration"),
    *(
        f"CloudPubSubDeadLetterSource{name}"
        for name in ("DeliveryCount", "Subscription", "SubscriptionProject", "TopicPublishTime")
    ),
)
"""What Cloud Storage and Google's dead-letter policy write."""


def attributes_in(headers: Mapping[str, str], filtered_by: Collection[str]) -> dict[str, str]:
    """Return the attributes among headers with lower-case names, or raise a `Refusal` if a filter cannot work.

    HTTP loses the case of names, and WSGI turns `_` into `-`. Those that are known get their spelling back, or a filter
    on them would skip every message.
    """
    arrived = set(map(_blurred, headers))
    for name in filtered_by:
        if _is_standard(_blurred(name)):
            reason = f"The filter reads the attribute {name!r}, which an unwrapped push cannot carry."
            raise Refusal(HTTPStatus.BAD_REQUEST, reason, "Turn payload unwrapping off.")
        if _blurred(name) not in arrived and not _ALWAYS_PASSED.fullmatch(name):
            reason = (
                f"The filter reads the attribute {name!r}, which this unwrapped push lacks. Servers such as gunicorn "
                "drop a header with such a name, so the message may match and is not skipped."
            )
            raise Refusal(HTTPStatus.BAD_REQUEST, reason, "Turn payload unwrapping off.")
    own = [name.replace("-", "_") for name in headers if _blurred(name).startswith(_blurred(OWN_PREFIX))]
    spellings = {_blurred(name): name for name in (*_WELL_KNOWN, *own, *filtered_by)}
    token = headers.get("authorization", "").partition(" ")[2].strip()
    attributes = {
        spellings.get(_blurred(name), name): value
        for name, value in headers.items()
        # A proxy may repeat the token under any name. A real one is far longer than a word that data might hold.
        if not (_is_standard(_blurred(name)) or (len(token) > 20 and token in value))
    }
    content_type = headers.get("content-type", "")
    binary = "ce-specversion" in headers and "ce-datacontenttype" not in headers
    if content_type and (binary or content_type.lower().startswith("application/cloudevents")):
        attributes["content-type"] = content_type  # a CloudEvent cannot be read without it
    return attributes


def _blurred(name: str) -> str:
    return name.lower().replace("_", "-")


def _is_standard(name: str) -> bool:
    return name in _STANDARD or name.startswith(_STANDARD_STARTS) or name.endswith("-authorization")
