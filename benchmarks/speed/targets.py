"""What gcp_pubsub aims for, judged on medians."""

from dataclasses import dataclass

from benchmarks.speed.results import Results
from benchmarks.speed.works import CONTENDERS, WORKS, Work

MORE_IS_BETTER = {"rate"}
# Two measurements of the same cost differ by about this much.
NOISE = 1.1


@dataclass(frozen=True)
class Target:
    """Ours must be `goal` times better than the `rival` contender, or than ours on the `smaller` work.

    With neither, `goal` is a limit on our own figure.
    """

    work: str
    figure: str
    goal: float
    wording: str
    rival: str | None = None
    smaller: str | None = None

    @property
    def against(self) -> str:
        if self.smaller:
            return WORKS[self.smaller].title
        return CONTENDERS[self.rival] if self.rival else ""

    def ours(self, results: Results) -> float | None:
        return results.median(self.work, "ours", self.figure)

    def theirs(self, results: Results) -> float | None:
        if not self.against:
            return None
        return results.median(self.smaller or self.work, self.rival or "ours", self.figure)

    def advantage(self, results: Results) -> float | None:
        """Returns how many times better ours is, or None if either side was not measured."""
        ours = self.ours(results)
        theirs = self.theirs(results) if self.against else self.goal
        if ours is None or theirs is None:
            return None
        return ours / theirs if self.figure in MORE_IS_BETTER else theirs / ours

    def verdict(self, results: Results) -> str:
        advantage = self.advantage(results)
        if advantage is None:
            return "not measured"
        return "met" if advantage >= (self.goal if self.against else 1) else "**short**"


def main_figure(work: Work) -> str:
    return {"latency": "latency_us", "import": "import_ms"}.get(work.kind, "cpu_us")


def _no_dearer(work: str, smaller: str, margin: float) -> Target:
    return Target(work, "cpu_us", 1 / margin, f"no dearer, within {margin - 1:.0%}", smaller=smaller)


TIMES_BETTER_THAN_GOOGLE = {
    "publish-many": 10,
    "publish": 6,
    "publish-runs": 5,
    "publish-awaited": 3,
    "publish-own-runs": 3,
    "publish-large": 1.5,
    "publish-threads": 1.5,
    "consume": 6,
    "consume-runs": 5,
    "consume-awaiting": 3,
    "consume-runs-awaiting": 3,
    "consume-large": 1.5,
    "consume-threads": 1.5,
    "latency": 2,
    "import": 3,
}
TEN_TIMES = {
    "publish-x10": "publish",
    "consume-x10": "consume",
    "publish-runs-x10": "publish-runs",
    "consume-runs-x10": "consume-runs",
    "subscriptions": "subscriptions-20",
}

TARGETS = [
    *(
        Target(name, main_figure(WORKS[name]), times, f"{times}x", rival="google-best")
        for name, times in TIMES_BETTER_THAN_GOOGLE.items()
    ),
    Target("subscriptions", "threads", 12, "at most 12"),
    Target("subscriptions", "memory_mb", 1 / 0.7, "1.43x: 70% of its", rival="google-best"),
    *(
        Target(work.name, main_figure(work), 1, "ahead", rival="node")
        for work in WORKS.values()
        if "node" in work.contenders
    ),
    Target("emitter", "rate", 100_000, "at least 100,000"),
    *(
        Target(work, "rate", 0.67, "0.67x", rival="redis-py")
        for work in ("redis-publish", "redis-consume", "redis-consume-hiredis")
    ),
    _no_dearer("consume-json", "consume", NOISE),
    *(_no_dearer(work, smaller, 1.15) for work, smaller in TEN_TIMES.items()),
    *(
        Target(work.name, main_figure(work), 1 / NOISE, f"no dearer, within {NOISE - 1:.0%}", rival="other")
        for work in WORKS.values()
    ),
]
