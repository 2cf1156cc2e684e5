"""The table of `bench utility`, from the scores in its folder."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from tabulate import tabulate

from vpntk_dist.commands.bench.settings import SETS
from vpntk_dist.common.storage import Json, read_json, write_bytes

SCORE = "utility score"
#: Each measure's heading, and the factor and the decimals with which it is shown.
_COLUMNS = {
    "predict": ("`predict`", 100, 1),
    "dinov2": ("`predict`, DINOv2", 100, 1),
    "cnn": ("`cnn`", 100, 1),
    "resnet": ("`resnet`", 100, 1),
    "linear": ("`linear`", 100, 1),
    "finetune": ("`finetune`", 100, 1),
    "recall": ("recall", 1, 2),
    "seconds": ("CPU seconds", 1, 0),
}
_NOTE = (
    "Accuracy in percent on real test images, at δ = 1e-5: the mean ± deviation, with the number of runs in brackets. "
    "`linear` is on {linear}, and `finetune` is of {finetune}. "
    "Recall is the share of real images that lie near synthetic ones. Seconds are those of embed, fit and sample."
)


def read_rows(folder: Path, absent: Sequence[str]) -> list[Json]:
    """A row for each set, ε and adjacency, with each measure's value in every run. Real data has no ε."""
    rows: dict[tuple[int, bool, float, bool], Json] = {}
    for file in sorted(folder.glob("*/*/*.score")):
        score = read_json(file, SCORE, ["set", "epsilon", "adjacency", "measure", "value"])
        place = (SETS.index(score["set"]), not score["epsilon"], score["epsilon"] or 0, score["adjacency"] != "replace")
        row = rows.setdefault(place, {key: score[key] for key in ("set", "epsilon", "adjacency")})
        if score["value"] is not None:
            row.setdefault(score["measure"], []).append(score["value"])
    for name in set(absent) - {row["set"] for row in rows.values()}:
        rows[SETS.index(name), False, 0, False] = {"set": name, "absent": True}
    return [rows[place] for place in sorted(rows)]


def write_table(path: Path, title: str, rows: Sequence[Json], models: dict[str, str]) -> None:
    shown = [name for name in _COLUMNS if any(name in row for row in rows)]
    lines = [
        {"data": row["set"], "ε": _guarantee(row), "adjacency": row.get("adjacency") or ""}
        | {_COLUMNS[name][0]: _cell(row.get(name, []), *_COLUMNS[name][1:]) for name in shown}
        for row in rows
    ]
    table = tabulate(lines, "keys", "github", disable_numparse=True)
    write_bytes(path, f"# {title}\n\n{_NOTE.format_map(models)}\n\n{table}\n".encode())


def _guarantee(row: Json) -> str:
    return "absent" if row.get("absent") else f"{row['epsilon']:g}" if row["epsilon"] else "real data"


def _cell(values: Sequence[float], factor: int, decimals: int) -> str:
    if not values:
        return ""
    spread = f" ± {factor * stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{factor * fmean(values):.{decimals}f}{spread} ({len(values)})"
