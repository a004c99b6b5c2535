"""Puts a benchmark's results into docs/performance.md, so that no figure there is copied by hand."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--page", action="store_true", help="also replace these results in docs/performance.md")


def fill(name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- /name -->`."""
    start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    before, rest = PAGE.read_text().split(start)
    PAGE.write_text(f"{before}{start}\n{text}\n\n{end}{rest.split(end)[1]}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers_from: int | None = None) -> str:
    """Columns from `numbers_from` on are aligned to the right."""
    rule = ["---" if numbers_from is None or column < numbers_from else "---:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
