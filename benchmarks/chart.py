"""Draws the README's chart from benchmarks/results: `python -m benchmarks.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks._report import load_published_rows

_CHART_PATH = Path(__file__).parents[1] / "docs/images/speed.png"
_COLUMN_COLORS = {
    "default settings": "#1b6ca8",
    "both with `jit_compile=True`": "#7fb7dc",
    "default, and one more change": "#e08a3c",
}
_BAR_HEIGHT = 0.28


def main() -> None:
    rows = load_published_rows("runs")
    figure = Figure((8, 3.2), layout="constrained")
    axes = figure.subplots()
    for offset, (column, color) in enumerate(_COLUMN_COLORS.items(), -1):
        # A cell is "[CHANGE: ]TIMES, RATIOx".
        cells = {
            index: row[column].replace("`", "") for index, row in enumerate(rows) if row[column]
        }
        bars = axes.barh(
            [index + offset * _BAR_HEIGHT for index in cells],
            [float(cell.split()[-1].rstrip("x")) - 1 for cell in cells.values()],
            _BAR_HEIGHT,
            left=1,
            color=color,
            label=column.replace("`", ""),
        )
        labels = [re.sub(r"[\d.]+ s → .*, ", "", cell) for cell in cells.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.minorticks_off()
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["model"] for row in rows])
    axes.set(xlabel="a whole training run, times as fast as stock Keras", xlim=(0.8, 60))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(_CHART_PATH, dpi=110)


if __name__ == "__main__":
    main()
