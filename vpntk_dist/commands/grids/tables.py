"""A grid's results as Markdown, CSV and a plot."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure
from tabulate import tabulate

from vpntk_dist.common.storage import Json, write_bytes

PERCENT = 100
#: The plot, in inches.
_WIDTH = 8
_MARGINS = 1.6
_ROW_HEIGHT = 0.28
_MOST_HEIGHT = 60


def judge_of(scores: Json) -> str:
    """Figures compare only where this is the same."""
    return f"{scores['classifier']}, {scores['trained']}"


def spread(values: Sequence[float], factor: int = PERCENT, decimals: int = 1) -> str:
    """The mean, and the deviation of more than one."""
    deviation = f" ± {factor * stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{factor * fmean(values):.{decimals}f}{deviation}" if values else ""


def markdown(lines: Sequence[Json]) -> str:
    escaped = [{column: _escaped(_label(value)) for column, value in line.items()} for line in lines]
    return tabulate(escaped, "keys", "github", disable_numparse=bool(lines)) + "\n"


def write_table(file: Path, title: str, note: str, lines: Sequence[Json]) -> None:
    write_bytes(file, f"# {_escaped(title)}\n\n{note}\n\n{markdown(lines)}".encode())


def write_csv(file: Path, rows: Sequence[Json]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *([_inert(value) for value in row.values()] for row in rows)])
    write_bytes(file, text.getvalue().encode())


def write_plot(file: Path, title: str, names: Sequence[str], rows: Sequence[Json]) -> None:
    """Each row's `accuracy` and `deviation`, by how it was `trained`. `names` are the keys that label a row."""
    height = min(_MOST_HEIGHT, _MARGINS + _ROW_HEIGHT * len(rows))
    figure = Figure((_WIDTH, height), layout="constrained")
    axes = figure.add_subplot(xlabel="accuracy on real test images, %", ylim=(len(rows), -1))
    axes.set_title(title, parse_math=False)
    for judge in dict.fromkeys(row["trained"] for row in rows if row["runs"]):
        own = {place: row for place, row in enumerate(rows) if row["trained"] == judge}
        means, spreads = ([PERCENT * (row[key] or 0) for row in own.values()] for key in ("accuracy", "deviation"))
        axes.errorbar(means, list(own), xerr=spreads, fmt="o", label=judge)
    if known := {place: PERCENT * row["published"] for place, row in enumerate(rows) if row["published"] is not None}:
        axes.plot(list(known.values()), list(known), "x", color="#777", label="published")
    labels = [", ".join(f"{name} {_label(row[name])}" for name in names if row[name] is not None) for row in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.grid(color="#e6e6e6")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=140)


def _label(value: object) -> str:
    if value is None:
        return ""
    return f"{value:g}" if isinstance(value, float) else str(value)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", " ".join(text.split()))


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
