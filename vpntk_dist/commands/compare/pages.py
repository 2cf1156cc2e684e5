"""What a comparison says: the table, the page of samples, and the public statements."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from tabulate import tabulate

from vpntk_dist.common.storage import Json, write_bytes
from vpntk_dist.engine.drawing.set_formats import PREVIEW, PREVIEW_CLASSES
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee
from vpntk_dist.privacy.statement import STATEMENT, fresh_starts, stated_total

_COLUMNS = ("method", "judge", "accuracy, %", "95% interval", "its own classifier, %", "seconds", "peak memory, MB")
_JUDGES = {"linear": "linear, through a pretrained extractor", "itself": "none: it is a classifier"}


def write_private_pages(out: Path, rows: Json, guarantee: Guarantee, total: float, classes: Sequence[str]) -> Path:
    table = [_cells(name, row) for name, row in rows.items()]
    text = tabulate(table, _COLUMNS, "github", disable_numparse=True)
    write_bytes(out / "private" / "table.md", f"{text}\n\n{_terms(guarantee, total)}\n".encode())
    report = out / "private" / "report.html"
    write_bytes(report, _page(out / "public", list(rows), _terms(guarantee, total), classes, table))
    return report


def write_public_pages(
    public: Path, names: list[str], guarantee: Guarantee, total: float, classes: Sequence[str]
) -> None:
    terms = _terms(guarantee, total)
    write_bytes(public / "samples.html", _page(public, names, terms, classes, None))
    text = f"""# A comparison of differentially private methods

The folders here ({", ".join(names)}) were made from the same private images, so their costs add up.

**{terms}**

Each `{STATEMENT}` states its own folder's part, and `samples.html` shows the samples. A `synthetic` folder of images
holds tars of `KEY.png` and `KEY.cls`, with the class names in `manifest.json`. The samples are for judging the methods.
None is a record of a real case, and nothing trained on them is fit for decisions about a person.
"""
    write_bytes(public / "README.md", text.encode())


def write_rival_statement(folder: Path, description: Json) -> None:
    record = description["record"]
    notes = "".join(f"\n{note}\n" for note in fresh_starts(record))
    parts = "".join(f"| {s['steps']:,} | {s['rate']:g} | {s['sigma']:.6g} |\n" for s in description["spends"])
    is_weak = description["epsilon"] > WEAK_EPSILON
    weak = f"\n**At ε above {WEAK_EPSILON}, this promise protects little.**\n" if is_weak else ""
    text = f"""# Privacy statement

This folder was made by {description["method"]}, as part of a comparison.
It holds none of the custodian's images or file names.

| | |
|---|---|
| release, as the custodian's ledger names it | {record["id"]} |
| date of the release | {record["date"]} |
| made with vpntk version | {record["version"]} |
| this release | ε = {description["epsilon"]:g} at δ = {description["delta"]:g} |
| unit and adjacency | {description["unit"]}, {description["adjacency"]} |
| the ledger's total at that date | {stated_total(record)} |
{notes}
Had the data differed in any one {description["unit"]}, the chance of any outcome would have changed by at most a
factor e^ε, plus δ. This does not cover facts about a whole class, the class names, or other releases from the same
people. With the unit `image`, a person with several images is protected less, and ε can grow faster than their number.
With the adjacency `replace`, the number of units is no secret.
{weak}
The bound is independent of the data. It composes these Gaussian steps, whose samples and noise came from a secret key
that was never stored. Steps that read every unit may have been fewer, with the same sum of 1/σ².

| steps | the chance that a step reads a unit | σ, as noise over sensitivity |
|---|---|---|
{parts}
Classes:

    {json.dumps(description["classes"], ensure_ascii=False)}
"""
    write_bytes(folder / STATEMENT, text.encode())


def _terms(guarantee: Guarantee, total: float) -> str:
    return (
        f"Each method has ε = {guarantee.epsilon:g} at δ = {guarantee.delta:g} for one {guarantee.unit}, under "
        f"{guarantee.adjacency} adjacency. Together they amount to ε = {total:.4g}."
    )


def _cells(name: str, row: Json) -> list[str]:
    low, high = row["interval"]
    own = f"{100 * row['predict_accuracy']:.1f}" if "predict_accuracy" in row else ""
    gpu = f" (GPU {row['peak_gpu_memory_mb']:,.0f})" if row["peak_gpu_memory_mb"] else ""
    judge = _JUDGES.get(row["classifier"], f"{row['classifier']}, from scratch")
    scores = [f"{100 * row['accuracy']:.1f}", f"{100 * low:.1f} to {100 * high:.1f}", own]
    return [name, judge, *scores, f"{row['seconds']:,.1f}", f"{row['peak_memory_mb']:,.0f}{gpu}"]


def _page(public: Path, names: list[str], terms: str, classes: Sequence[str], table: list[list[str]] | None) -> bytes:
    previews = {name: public / name / "synthetic" / PREVIEW for name in names}
    sheets = {name: base64.b64encode(file.read_bytes()).decode() for name, file in previews.items() if file.exists()}
    pages = Environment(
        loader=PackageLoader("vpntk_dist.commands.compare", ""), autoescape=True, undefined=StrictUndefined
    )
    facts = {"terms": terms, "classes": classes[:PREVIEW_CLASSES], "columns": _COLUMNS, "table": table}
    return pages.get_template("comparison.html").render(sheets=sheets, **facts).encode()
