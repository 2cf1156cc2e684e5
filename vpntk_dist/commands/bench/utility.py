"""`bench utility`: the accuracy that releases of five public data sets give, in one table.

Every score has a file of its own, so that runs of parts add up to one table.
"""

import shutil
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from vpntk_dist.commands.bench.settings import SETS, BenchSettings
from vpntk_dist.commands.evaluate import evaluate
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, FROM_SCRATCH
from vpntk_dist.commands.grids import tables
from vpntk_dist.commands.grids.cell import Cell
from vpntk_dist.commands.grids.cost import COST, measured, read_cost
from vpntk_dist.commands.grids.runner import run_cells
from vpntk_dist.commands.pack import pack
from vpntk_dist.commands.run.chain import Chain
from vpntk_dist.commands.run.inputs import Inputs
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.evaluation.fidelity import fidelity
from vpntk_dist.evaluation.pretrained import USUAL_MODELS, Pretrained
from vpntk_dist.privacy.register import public_data
from vpntk_shards import ShardSet, open_shards

#: Each set's source below --data, and its task. A source with `{split}` has a folder for each split.
_SOURCES = {
    "fashion": ("fashion.npz", None),
    "gender": ("celeba", "gender"),
    "hair": ("celeba", "hair"),
    "eurosat": ("eurosat/{split}", None),
    "pneumonia": ("pneumoniamnist.npz", None),
}
_GREY = ("fashion", "pneumonia")
_SPLITS = ("train", "test")
_FIDELITY_IMAGES = 500
#: What the pretrained judges and recall start from, for synthetic and real images alike.
_MODEL = USUAL_MODELS[0]
_JUDGES = (*FROM_SCRATCH, *FROM_PRETRAINED)
#: The measures of a release's own classifier. `dinov2` is that of the preset `features`.
_OF_RELEASE = ("predict", "dinov2")
_SCORE = "utility score"
#: The factor and the decimals with which a measure is shown, unless it is an accuracy.
_FORMS = {"recall": (1, 2), "seconds": (1, 0)}
_NOTE = (
    "Accuracy in percent on real test images, at δ = 1e-5: the mean ± deviation, with the number of runs in brackets. "
    f"`linear`, `finetune` and recall use {_MODEL}, and `dinov2` is `predict` with --preset features. "
    "Recall is the share of real images that lie near synthetic ones. Seconds are the CPU's, in embed, fit and sample."
)


@dataclass(frozen=True)
class _Folder:
    """That of one release. These sets are public, so no side of it is."""

    private: Path
    ledger: Path | None = None

    def place(self, made: str) -> Path:
        return self.private / made

    def is_due(self, made: str, options: Json) -> bool:
        return not self.place(made).exists()


@dataclass(frozen=True)
class _Measuring(Cell):
    settings: BenchSettings
    #: The set, the ε and the adjacency. Real data, which is scored in place of synthetic, has no ε.
    row: Json
    measures: tuple[str, ...]

    def is_done(self) -> bool:
        return not self._due()

    def make(self) -> None:
        self.chain.folder.private.mkdir(parents=True, exist_ok=True)
        if self.row["epsilon"]:
            work = self.chain.synthesise if set(self._due()) - set(_OF_RELEASE) else self.chain.release
            with public_data(), measured(self.chain.place(COST), self.chain.ranks.device):
                work(self.shards.location)

    def finish(self) -> None:
        if self.output.exists() and not self._file("seconds").exists():
            self._save("seconds", read_cost(self.chain.place(COST))["cpu_seconds"])
        for measure in self._due():
            self._save(measure, self.predict_accuracy() if measure in _OF_RELEASE else self._of_images(measure))
        if self.output.exists():  # It is large, and `sample` makes it again from the model.
            shutil.copy(self.output / "preview.png", self.chain.folder.private)
            shutil.rmtree(self.output)

    def _of_images(self, measure: str) -> float | None:
        cache = self.chain.steps.embed.cache
        images = open_shards(self.output) if self.row["epsilon"] else self.shards
        if measure == "recall":
            found = fidelity(
                images, self.test, _FIDELITY_IMAGES, Pretrained(find_weights(_MODEL), Ranks.alone(), cache)
            )
            return found["recall"] if found else None
        options: Json = {"classifier": measure, "size": self.settings.size, "fidelity": 0, "cache": cache}
        if measure in FROM_PRETRAINED:
            options |= {"extractor": _MODEL, "judge_images": min(self.settings.judge_images, self.settings.count)}
        return evaluate(images.location, test=self.test.location, **options).accuracy

    def _due(self) -> list[str]:
        return [name for name in self.measures if name in self.settings.measures and not self._file(name).exists()]

    def _file(self, measure: str) -> Path:
        return self.chain.place(f"{measure}.score")

    def _save(self, measure: str, value: float | None) -> None:
        write_json(self._file(measure), _SCORE, {**self.row, "measure": measure, "value": value})


def utility(settings: BenchSettings) -> Json:
    """Measure what is asked for and not yet in `out`. The table also shows what earlier calls measured."""
    _check(settings)
    data = Path(settings.data or "")
    out = Path(settings.out) / "utility"
    absent = [name for name in settings.sets if not _is_present(data, name)]
    if len(absent) == len(settings.sets):
        names = dict.fromkeys(_SOURCES[name][0].format(split="{train,test}") for name in absent)
        raise UserError(f"{data} holds none of {', '.join(names)}. Give the folder of the data sets with --data.")
    judged = min(settings.judge_images, settings.count)
    unusual = "" if settings.judge_images == BenchSettings.judge_images else f"-{judged}"
    folder = out / f"{settings.preset}-{settings.size}px-{settings.count}{unusual}"
    title = (
        f"Preset {settings.preset} at {settings.size} px: {settings.count:,} images, {judged:,} for linear and finetune"
    )
    sets = {
        name: [_shards(data, name, split, out) for split in _SPLITS] for name in settings.sets if name not in absent
    }

    def cell(name: str, place: str, row: Json, measures: tuple[str, ...], options: Json) -> _Measuring:
        shards, test = sets[name]
        # A ledger holds one adjacency, and those of the same images' real releases stay untouched.
        ledger = out / "ledgers" / f"{name}-{row['adjacency']}.json"
        terms = {
            "ledger": ledger,
            "fresh_ledger": "a benchmark on public data",
            "unit": "image",
            "classes_are_public": True,
        }
        steps = Steps.of({**terms, "cache": settings.cache or out / "cache", "count": settings.count, **options})
        inputs = Inputs(shards.location, test.location, None, out)
        chain = Chain(inputs, steps, _Folder(folder / name / place), Ranks.alone())
        return _Measuring(place, chain, shards, test, settings, {"set": name, **row}, measures)

    real: Json = {"epsilon": None, "adjacency": None}
    cells = [cell(name, "real", real, _JUDGES if "real" in settings.measures else (), {"epsilon": 1}) for name in sets]
    # By repeat first, so that an interrupted run has a figure in as many rows as it can.
    for repeat, adjacency, epsilon, name in product(
        range(settings.repeats), settings.adjacency, settings.epsilon, sets
    ):
        row = {"epsilon": epsilon, "adjacency": adjacency}
        place = f"{adjacency}-{epsilon!r}-{repeat}"
        ours = {"preset": settings.preset, "embed.size": settings.size, "fit.seed": repeat, "sample.seed": repeat}
        cells.append(cell(name, place, row, ("predict", *_JUDGES, "recall"), row | ours))
        cells.append(cell(name, f"{place}-dinov2", row, ("dinov2",), row | {"preset": "features"}))

    def report() -> list[Json]:
        rows = _rows(folder, absent)
        tables.write_table(folder / "table.md", title, _NOTE, list(map(_line, rows)))
        return rows

    run_cells(cells, report)
    return {"rows": report(), "absent": absent, "table": str(folder / "table.md")}


def _check(settings: BenchSettings) -> None:
    if Ranks.join().size > 1:
        raise UserError("bench utility runs in one process. Start it without torchrun, once for each of its --sets.")
    if load_prompt(load_preset(settings.preset).prompt).output != "images":
        raise UserError(f"bench utility scores images, and --preset {settings.preset} makes none. Leave it out.")
    if set(settings.measures) & {*FROM_PRETRAINED, "recall"}:
        find_weights(_MODEL)


def _is_present(data: Path, name: str) -> bool:
    places = (f"{name}-{{split}}", _SOURCES[name][0])
    return any(all((data / place.format(split=split)).exists() for split in _SPLITS) for place in places)


def _shards(data: Path, name: str, split: str, out: Path) -> ShardSet:
    """`data/NAME-SPLIT` if the set is already packed there."""
    source, task = _SOURCES[name]
    if not (packed := data / f"{name}-{split}").exists() and not (packed := out / "shards" / packed.name).exists():
        chosen = None if "{split}" in source else split
        pack(data / source.format(split=split), packed, task=task, split=chosen, grey=name in _GREY)
    return open_shards(packed)


def _rows(folder: Path, absent: list[str]) -> list[Json]:
    """A row for each set, ε and adjacency, with each measure's value in every run."""
    rows: dict[tuple[int, bool, float, bool], Json] = {}
    for file in sorted(folder.glob("*/*/*.score")):
        score = read_json(file, _SCORE, ["set", "epsilon", "adjacency", "measure", "value"])
        place = (SETS.index(score["set"]), not score["epsilon"], score["epsilon"] or 0, score["adjacency"] != "replace")
        row = rows.setdefault(place, {key: score[key] for key in ("set", "epsilon", "adjacency")})
        if score["value"] is not None:
            row.setdefault(score["measure"], []).append(score["value"])
    for name in set(absent) - {row["set"] for row in rows.values()}:
        rows[SETS.index(name), False, 0, False] = {"set": name, "absent": True}
    return [rows[place] for place in sorted(rows)]


def _line(row: Json) -> Json:
    epsilon = "absent" if row.get("absent") else row["epsilon"] or "real data"
    line = {"data": row["set"], "ε": epsilon, "adjacency": row.get("adjacency")}
    for measure in (*_OF_RELEASE, *_JUDGES, *_FORMS):
        if values := row.get(measure):
            line[measure] = f"{tables.spread(values, *_FORMS.get(measure, ()))} ({len(values)})"
    return line
