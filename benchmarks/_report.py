"""Formats results as Markdown tables, and stores them as JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

type Row = Mapping[str, object]

# The results from which the manual's tables and chart are generated.
PUBLISHED_DIRECTORY = Path(__file__).parent / "results"


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def format_speedup(baseline_seconds: float | None, fused_seconds: float) -> str:
    return "" if baseline_seconds is None else f"{baseline_seconds / fused_seconds:.2f}x"


def format_stock_speedups(timings: Mapping[str, float]) -> Row:
    """Returns the ratio columns for `timings`, whose keys are "LIBRARY MODE" and maybe "torch"."""
    ours = timings["ours graph"]
    return {
        "vs stock graph": format_speedup(timings["stock graph"], ours),
        "vs stock XLA": format_speedup(timings["stock xla"], ours),
        "vs PyTorch": format_speedup(timings.get("torch"), ours),
        "ours in XLA vs stock XLA": format_speedup(timings["stock xla"], timings["ours xla"]),
    }


def format_table(rows: Iterable[Row]) -> Iterator[str]:
    """Yields the lines of a table, each as soon as its row is available."""
    for index, row in enumerate(rows):
        if index == 0:
            yield f"| {' | '.join(row)} |"
            yield f"|---{'|--:' * (len(row) - 1)}|"
        yield f"| {' | '.join(map(str, row.values()))} |"


def print_table(title: str, rows: Iterable[Row]) -> None:
    print(f"\n### {title}\n")
    for line in format_table(rows):
        print(line, flush=True)


def save_rows(rows: Iterable[Row], path: Path, environment: str) -> Iterator[Row]:
    """Yields `rows`, and rewrites `path` after each, so that an interrupted run keeps its rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    saved_rows: list[Row] = []
    for row in rows:
        saved_rows.append(row)
        result = {"environment": environment, "rows": saved_rows}
        path.write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n")
        yield row


def load_published_rows(suite: str) -> list[dict[str, str]]:
    return json.loads((PUBLISHED_DIRECTORY / f"{suite}.json").read_text())["rows"]
