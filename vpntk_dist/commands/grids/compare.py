"""`compare`: several methods on one set of images, with one ledger and one judge."""

import base64
import importlib.util
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from vpntk_dist.commands import command
from vpntk_dist.commands.grids import tables
from vpntk_dist.commands.grids.cell import SCORE_FILE, Cell, packed, with_usual_count
from vpntk_dist.commands.grids.compare_folder import EMPTY, KIND, RECORD, MethodFolder
from vpntk_dist.commands.grids.compare_settings import CompareResult, CompareSettings
from vpntk_dist.commands.grids.cost import COST, measured, read_cost
from vpntk_dist.commands.grids.pages import published, together
from vpntk_dist.commands.grids.rival import RivalCell
from vpntk_dist.commands.grids.rival_rows import SIZE
from vpntk_dist.commands.grids.runner import admit, run_cells
from vpntk_dist.commands.run.chain import SCORES, SYNTHETIC, Chain
from vpntk_dist.commands.run.inputs import Inputs
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.run.rehearsal import makes_images
from vpntk_dist.commands.steps import COUNT
from vpntk_dist.common.errors import UserError, require_choice
from vpntk_dist.common.ranks import Ranks, apart
from vpntk_dist.common.registry import PRESETS, RIVALS
from vpntk_dist.common.storage import Json, read_json, write_bytes
from vpntk_dist.engine.drawing.set_formats import PREVIEW, PREVIEW_CLASSES
from vpntk_dist.evaluation.image_sets import pixel_batches
from vpntk_shards import source_state

#: What all methods in one folder have in common.
_TERMS = ("epsilon", "delta", "adjacency", "size", "extractor", "steps", "classifier", "seed")
#: The test images are read once at this small side, only to find damage.
_CHECKED_SIDE = 8
_SHOWN = ("accuracy", "balanced_accuracy", "classifier", "trained", "size", "predict_accuracy")


class Method(Cell):
    """It keeps its output, and its time and memory are measured."""

    def is_done(self) -> bool:
        return self.output.exists() and super().is_done()

    def make(self) -> None:
        MethodFolder(self.chain.inputs.out, self.name).begin()
        self.chain.place(SCORES).unlink(missing_ok=True)
        with measured(self.chain.place(COST), self.chain.ranks.device):
            super().make()


class OurMethod(Method):
    def scores(self) -> Json:
        return super().scores() | {"predict_accuracy": self.predict_accuracy()}


class RivalMethod(Method, RivalCell):
    pass


@command(CompareSettings)
def compare(settings: CompareSettings) -> CompareResult:
    """Run each method at the same ε, δ, unit and adjacency, and score it on the same test images.

    Each method is a release of its own, so several need a `budget`. The same call goes on where it stopped, and one
    with more methods adds them. `out/public` is safe to hand over, and `out/private` has the scores.
    """
    chains = {name: _chain(settings, name) for name in settings.methods}
    for chain in chains.values():
        chain.check()
    # Under torchrun only rank 0 is here, so the steps must not wait for the others.
    with apart(), claimed(Path(settings.out), RECORD, KIND, EMPTY, Ranks.alone()):
        images = packed(chains[settings.methods[0]])
        kinds = {name: RivalMethod if name in RIVALS.names() else OurMethod for name in chains}
        return _compare(settings, [kinds[name](name, chain, *images) for name, chain in chains.items()])


def _chain(settings: CompareSettings, name: str) -> Chain:
    ranks = Ranks.alone()
    if name not in PRESETS.withdrawn:
        require_choice("--methods", name, [*PRESETS.names(), *RIVALS.names()])
    if name in RIVALS.names():
        if (extra := RIVALS.load(name).extra) and importlib.util.find_spec(extra) is None:
            raise UserError(f"{name} needs {extra}. Install vpntk[{extra}], or leave it out of --methods.")
        steps = settings.of_steps(preset="images")
    elif makes_images(settings.of_steps(preset=name)):
        steps = settings.of_steps(preset=name, size=settings.size or SIZE)
        steps = steps if settings.count else with_usual_count(steps, ranks.device)
    else:
        steps = settings.of_steps(preset=name, classifier="linear")
    out = Path(settings.out)
    return Chain(
        Inputs(settings.source, settings.test, settings.test_labels, out), steps, MethodFolder(out, name), ranks
    )


def _compare(settings: CompareSettings, cells: list[Method]) -> CompareResult:
    first = cells[0]
    folder = MethodFolder(Path(settings.out))
    public = folder.out / "public"
    guarantee = first.chain.steps.embed.guarantee()
    terms = {name: getattr(settings, name) for name in _TERMS} | {
        "unit": guarantee.unit,
        "count": settings.count or COUNT,
    }
    folder.require_terms(
        terms | {"state": source_state(first.shards.location), "test": source_state(first.test.location)}
    )
    for _ in pixel_batches(first.test, _CHECKED_SIDE):  # A damaged test set must not be found after the charge.
        pass
    unpaid = admit(cells)
    ledger = first.ledger()
    preview = ledger.preview(guarantee, settings.budget, [spend for cell in unpaid for spend in cell.spends])
    after = preview["epsilon_after" if unpaid else "epsilon_spent"]
    charges = {cell.name: (guarantee, cell.spends) for cell in cells} | published(public)
    totals = {"epsilon_total": together(charges.values())["epsilon"], "delta": settings.delta, "epsilon_after": after}
    totals |= {"ledger": str(ledger.path), "ledger_delta": preview["ledger_delta"]}
    if settings.dry_run:
        paid = {cell.name: {"paid": cell not in unpaid} for cell in cells}
        return CompareResult(methods=paid, epsilon_spent=preview["epsilon_spent"], **totals)
    run_cells(cells, lambda: _report(folder, first))
    rows = _report(folder, first)
    places = {"public": str(public), "report": str(folder.private / "report.html")}
    return CompareResult(methods=rows, epsilon_spent=ledger.totals()["epsilon_spent"], **totals, **places)


def _report(folder: MethodFolder, cell: Cell) -> Json:
    """Write the table and both pages, for every method that the folder has. Returns their rows."""
    public = folder.out / "public"
    methods = [MethodFolder(folder.out, name) for name in folder.methods()]
    rows = {own.method: _row(own) for own in methods if own.place(SCORES).exists()}
    lines = [_line(name, row) for name, row in rows.items()]
    guarantee = cell.chain.steps.embed.guarantee()
    total = together(published(public).values())["epsilon"]
    terms = (
        f"Each method has ε = {guarantee.epsilon:g} at δ = {guarantee.delta:g} for one {guarantee.unit}, under "
        f"{guarantee.adjacency} adjacency. Together they amount to ε = {total:.4g}."
    )
    tables.write_table(folder.private / "table.md", "Comparison of methods", terms, lines)
    previews = {own.method: own.place(SYNTHETIC) / PREVIEW for own in methods}
    sheets = {name: base64.b64encode(file.read_bytes()).decode() for name, file in previews.items() if file.exists()}
    pages = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    page = pages.get_template("comparison.html")
    facts = {"terms": terms, "classes": cell.shards.manifest.classes[:PREVIEW_CLASSES], "sheets": sheets}
    write_bytes(folder.private / "report.html", page.render(table=lines, **facts).encode())
    write_bytes(public / "samples.html", page.render(table=None, **facts).encode())
    return rows


def _row(folder: MethodFolder) -> Json:
    scores = read_json(folder.place(SCORES), SCORE_FILE, ["accuracy"])
    row = {name: scores[name] for name in _SHOWN if scores.get(name) is not None}
    return row | {"interval": scores["intervals"]["accuracy"]} | read_cost(folder.place(COST))


def _line(name: str, row: Json) -> Json:
    gpu = f" (GPU {row['peak_gpu_memory_mb']:,.0f})" if row["peak_gpu_memory_mb"] else ""
    return {
        "method": name,
        "judge": tables.judge_of(row),
        "accuracy, %": tables.spread([row["accuracy"]]),
        "95% interval": " to ".join(tables.spread([end]) for end in row["interval"]),
        "its own classifier, %": tables.spread([row["predict_accuracy"]]) if "predict_accuracy" in row else "",
        "seconds": f"{row['seconds']:,.1f}",
        "peak memory, MB": f"{row['peak_memory_mb']:,.0f}{gpu}",
    }
