"""A sweep's results as Markdown, CSV and a plot."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure
from tabulate import tabulate

from vpntk_dist.commands.sweeps.grid import Cell
from vpntk_dist.common.storage import Json, write_bytes

NOT_RUN = "not run"
_NOTE = "Private: measured on real test images, and outside the guarantee. Accuracy in percent, mean ± deviation."
#: The plot, in inches.
_WIDTH = 8
_MARGINS = 1.6
_ROW_HEIGHT = 0.28
_MOST_HEIGHT = 60
#: Different judges never share a column.
_COLUMNS = {
    "cnn": "CNN from scratch",
    "resnet": "ResNet from scratch",
    "linear": "through an extractor",
    "finetune": "pretrained and fine-tuned",
}


def summarise(cell: Cell, scores: Sequence[Json], names: Sequence[str]) -> Json:
    """One row. `scores` are what `evaluate` gave for the repeats that have run."""
    accuracies = [score["accuracy"] for score in scores]
    return {
        **{name: cell.options.get(name) for name in names},
        "trained": _COLUMNS[scores[0]["classifier"]] if scores else NOT_RUN,
        "runs": len(scores),
        "accuracy": fmean(accuracies) if scores else None,
        "deviation": stdev(accuracies) if len(scores) > 1 else None,
        "published": None if cell.published is None else cell.published / 100,
    }


def write_tables(stem: Path, title: str, names: Sequence[str], rows: Sequence[Json], plot: bool) -> None:
    write_bytes(Path(f"{stem}.md"), _markdown(title, names, rows).encode())
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *([_inert(value) for value in row.values()] for row in rows)])
    write_bytes(Path(f"{stem}.csv"), text.getvalue().encode())
    if plot:
        write_bytes(Path(f"{stem}.png"), _plot(title, names, rows))


def _markdown(title: str, names: Sequence[str], rows: Sequence[Json]) -> str:
    columns = [name for name in _COLUMNS.values() if any(row["trained"] == name for row in rows)] or ["accuracy"]

    def score(row: Json, column: str) -> str:
        if row["trained"] != column:
            return "" if row["runs"] else NOT_RUN
        return f"{100 * row['accuracy']:.1f}" + (f" ± {100 * row['deviation']:.1f}" if row["runs"] > 1 else "")

    lines = [
        {name: _escaped(_label(row[name])) for name in names}
        | {column: score(row, column) for column in columns}
        | {"runs": row["runs"]}
        | ({} if row["published"] is None else {"published": f"{100 * row['published']:.1f}"})
        for row in rows
    ]
    return f"# {_escaped(title)}\n\n{_NOTE}\n\n{tabulate(lines, 'keys', 'github', disable_numparse=True)}\n"


def _plot(title: str, names: Sequence[str], rows: Sequence[Json]) -> bytes:
    height = min(_MOST_HEIGHT, _MARGINS + _ROW_HEIGHT * len(rows))
    figure = Figure((_WIDTH, height), layout="constrained")
    axes = figure.add_subplot(xlabel="accuracy on real test images, %", ylim=(len(rows), -1))
    axes.set_title(title, parse_math=False)
    for column in _COLUMNS.values():
        if own := [(place, row) for place, row in enumerate(rows) if row["trained"] == column]:
            means, spreads = ([100 * (row[key] or 0) for _, row in own] for key in ("accuracy", "deviation"))
            axes.errorbar(means, [place for place, _ in own], xerr=spreads, fmt="o", label=column)
    if known := [(100 * row["published"], place) for place, row in enumerate(rows) if row["published"] is not None]:
        axes.plot(*zip(*known, strict=True), "x", color="#777", label="published")
    labels = [", ".join(f"{name} {_label(row[name])}" for name in names if row[name] is not None) for row in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.grid(color="#e6e6e6")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=140)
    return buffer.getvalue()


def _label(value: object) -> str:
    if value is None:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", " ".join(text.split()))


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
