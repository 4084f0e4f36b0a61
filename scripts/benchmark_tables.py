"""Rewrites the manual's tables from benchmarks/results: `python -m scripts.benchmark_tables`.

A table follows the line `<!-- results: SUITE -->`. Several suites, separated by spaces, share one
table. With `<!-- results: SUITE; columns: N -->` it has only the first N columns.
"""

import re
from pathlib import Path

from benchmarks._report import format_table, load_published_rows

_ROOT = Path(__file__).parents[1]
PAGE_PATHS = [_ROOT / "README.md", *sorted(_ROOT.glob("docs/*.md"))]
_TABLE = re.compile(
    r"^(?P<marker><!-- results: (?P<suites>[\w ]+)(; columns: (?P<count>\d+))? -->)(\n\|.*)*",
    re.MULTILINE,
)


def _format_match(match: re.Match[str]) -> str:
    column_count = int(match["count"]) if match["count"] else None
    rows = [
        dict(list(row.items())[:column_count])
        for suite in match["suites"].split()
        for row in load_published_rows(suite)
    ]
    return "\n".join([match["marker"], *format_table(rows)])


def fill_tables(page: str) -> str:
    return _TABLE.sub(_format_match, page)


if __name__ == "__main__":
    for path in PAGE_PATHS:
        path.write_text(fill_tables(path.read_text()))
