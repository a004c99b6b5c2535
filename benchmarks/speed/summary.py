"""The results at the length of a manual page."""

from benchmarks._page import table
from benchmarks.speed.report import number
from benchmarks.speed.results import Results
from benchmarks.speed.targets import TARGETS, Target, main_figure
from benchmarks.speed.works import CONTENDERS, WORKS, Work

UNITS = {
    "cpu_us": "",
    "latency_us": ": median µs",
    "import_ms": ": ms",
    "rate": ": events a second",
    "threads": ": threads",
    "memory_mb": ": peak MB",
}
MORE_FIGURES = {
    "subscriptions": ["threads", "memory_mb"],
    **{name: ["rate"] for name, work in WORKS.items() if work.broker == "redis" or name == "emitter"},
}
SWEEPING = ("node", "other")
"""Rivals with one target on every row."""


def figures(results: Results) -> str:
    works = [work for work in WORKS.values() if results.of(work.name)]
    on_pubsub = [work for work in works if work.broker in ("server", "emulator")]
    parts = [_figures(results, part) for part in (on_pubsub, [work for work in works if work not in on_pubsub]) if part]
    setting = ", ".join(f"{name} {value}" for name, value in results.setting.items())
    return "\n\n".join([*parts, f"Measured with {setting}."])


def targets(results: Results) -> str:
    measured = [target for target in TARGETS if target.advantage(results) is not None]
    shown = [target for target in measured if target.rival not in SWEEPING or target.verdict(results) != "met"]
    lines = []
    for rival in SWEEPING:
        if own := [target for target in measured if target.rival == rival]:
            met = sum(target.verdict(results) == "met" for target in own)
            lines.append(f"- {CONTENDERS[rival]}: the target ({own[0].wording}) is met on {met} of {len(own)} rows.")
    rows = [_target(results, target) for target in shown]
    return "\n\n".join([table(["Work", "Against", "Target", "Measured", "Verdict"], rows), "\n".join(lines)]).strip()


def _figures(results: Results, works: list[Work]) -> str:
    present = [name for name in CONTENDERS if any(results.of(work.name, name) for work in works)]
    rows = [
        [work.title + UNITS[figure], *(_cell(results, work, name, figure) for name in present)]
        for work in works
        for figure in (main_figure(work), *MORE_FIGURES.get(work.name, ()))
    ]
    return table(["Work", *map(CONTENDERS.__getitem__, present)], rows, numbers_from=1)


def _cell(results: Results, work: Work, contender: str, figure: str) -> str:
    values = results.values(work.name, contender, figure)
    if results.of(work.name, contender) and not values:
        return "failed"
    has_spread = contender == "ours" and len(set(values)) > 1 and figure == main_figure(work)
    spread = f" ({number(min(values))} to {number(max(values))})" if has_spread else ""
    return number(results.median(work.name, contender, figure)) + spread


def _target(results: Results, target: Target) -> list[str]:
    measured = f"{target.advantage(results):.2f}x" if target.against else number(target.ours(results))
    title = WORKS[target.work].title + UNITS[target.figure]
    return [title, target.against, target.wording, measured, target.verdict(results)]
