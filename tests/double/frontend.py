"""The path of every call: the log, faults, routing, identity, permission and quota, then the method."""

import threading
import traceback
from collections import Counter
from contextlib import suppress
from functools import partial

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from . import rules
from .state import State
from .streams import Stream
from .unary import Unary
from .wire import METHODS, STREAM_WRITE, Call, Refusal, Violation, kind_of, project_of


class Frontend(grpc.GenericRpcHandler):
    def __init__(self, state: State):
        self._state = state
        self.calls: list[Call] = []
        self.counts: Counter[str] = Counter()
        self.tokens: dict[str, None] = {}
        self.violations: list[str] = []
        self.streams: dict[Stream, None] = {}
        self._handlers = {f"/{method.service}/{name}": self._handler(name) for name, method in METHODS.items()}

    def service(self, handler_call_details):
        return self._handlers.get(handler_call_details.method)

    def _handler(self, name: str):
        codec = METHODS[name].request.FromString, lambda response: response.SerializeToString()
        if name == "StreamingPull":
            return grpc.stream_stream_rpc_method_handler(self._streaming_pull, *codec)
        return grpc.unary_unary_rpc_method_handler(partial(self._unary, name), *codec)

    def _unary(self, name: str, request, context):
        state = self._state
        call = Call(name, request, dict(context.invocation_metadata()), context.peer())
        call.timeout, call.over = context.time_remaining(), threading.Event()
        if not context.add_callback(call.over.set):
            call.over.set()
        self._log(call)
        try:
            state.faults.strike(call, after=False)
            with state.lock:
                self._admit(call)
                response = getattr(Unary(state, call, context), name)(request)
            state.faults.strike(call, after=True)
        except Exception as error:
            refusal = self._judge(call, error)
            call.code = refusal.code
            _explain(refusal, context)
            context.abort(refusal.code, str(refusal))
        call.code = StatusCode.OK
        return response

    def _streaming_pull(self, requests, context):
        state = self._state
        first = next(requests, None)
        if first is None:
            context.abort(StatusCode.UNAVAILABLE, "The client closed the stream.")
        call = self._log(Call("StreamingPull", first, dict(context.invocation_metadata()), context.peer()))
        try:
            state.faults.strike(call, after=False)
            with state.lock:
                self._admit(call)
                stream = Stream(state, call)
                self.streams[stream] = None
            if not context.add_callback(partial(self._forget, stream, call)):
                self._forget(stream, call)
            threading.Thread(target=self._read, args=(stream, call, requests), daemon=True).start()
            state.faults.strike(call, after=True)
            while True:
                with state.lock:
                    response = stream.next_response()
                yield response
        except Exception as error:
            refusal = self._judge(call, error)
            call.code = refusal.code
            _explain(refusal, context)
            context.set_code(refusal.code)
            context.set_details(str(refusal))

    def _read(self, stream: Stream, opening: Call, requests) -> None:
        with suppress(grpc.RpcError):  # The call was cancelled, which `_forget` deals with.
            for request in requests:
                call = self._log(Call(STREAM_WRITE, request, opening.metadata, opening.peer, StatusCode.OK))
                with self._state.lock:
                    try:
                        stream.receive(request)
                    except Exception as error:
                        refusal = self._judge(call, error)
                        call.code = refusal.code
                        stream.end(refusal)
            with self._state.lock:
                if not stream.muted:
                    stream.end(Refusal(StatusCode.UNAVAILABLE, "The client closed the stream."))

    def _forget(self, stream: Stream, call: Call) -> None:
        with self._state.lock:
            stream.end(Refusal(StatusCode.CANCELLED, "The stream was cancelled."))
            call.code = call.code or stream.ending.code
            self.streams.pop(stream, None)

    def _log(self, call: Call) -> Call:
        with self._state.lock:
            self.counts[call.method] += 1
            if token := call.token:
                self.tokens[token] = None
            if self._state.settings.record:
                self.calls.append(call)
        return call

    def _admit(self, call: Call) -> None:
        state, method = self._state, METHODS[call.method]
        resource = method.resource(call.request)
        state.access.authenticate(call.token)
        rules.name(resource, method.kind)
        if state.settings.require_routing:
            rules.routing(call)
        if method.admin:
            state.charge_admin_call(project_of(resource))
        if method.permission:
            state.access.check(call.token, method.permission.format(kind=kind_of(resource)), resource)

    def _judge(self, call: Call, error: Exception) -> Refusal:
        """Notes a violation. A crash is noted too, so that a client's retries cannot hide it."""
        if isinstance(error, Violation):
            self.violations.append(f"{call.method}: {error}")
            return Refusal(error.code, str(error))
        if isinstance(error, Refusal):
            return error
        self.violations.append(f"{call.method} crashed the double: {''.join(traceback.format_exception(error))}")
        return Refusal(StatusCode.DATA_LOSS, f"The double crashed: {error!r}")


def _explain(refusal: Refusal, context) -> None:
    if not refusal.reason:
        return
    status = status_pb2.Status(code=refusal.code.value[0], message=str(refusal))
    info = error_details_pb2.ErrorInfo(reason=refusal.reason, domain="pubsub.googleapis.com", metadata=refusal.metadata)
    status.details.add().Pack(info)
    context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
