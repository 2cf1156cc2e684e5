"""`bench utility`: the accuracy that releases of five public data sets give, in one table.

Every score has a file of its own, so that a run goes on where it stopped, and runs of parts add up to one table.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands.bench.settings import BenchSettings
from vpntk_dist.commands.bench.utility_table import SCORE, read_rows, write_table
from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.evaluate import evaluate
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, FROM_SCRATCH
from vpntk_dist.commands.fit import fit
from vpntk_dist.commands.pack import pack
from vpntk_dist.commands.predict import predict
from vpntk_dist.commands.sample import sample
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.evaluation import fidelity
from vpntk_dist.evaluation.judges import OTHER_PRETRAINED, unseen_model
from vpntk_dist.privacy.register import public_data
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards

logger = logging.getLogger("vpntk")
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
#: The release that the measure `dinov2` scores.
_DINOV2 = {"preset": "features", "extractor": fidelity.EXTRACTOR}
_FIDELITY_IMAGES = 500
_JUDGES = (*FROM_SCRATCH, *FROM_PRETRAINED)


def models(preset: str) -> dict[str, str]:
    """The pretrained model that each measure needs."""
    return {
        "dinov2": fidelity.EXTRACTOR,
        "recall": fidelity.EXTRACTOR,
        "linear": OTHER_PRETRAINED,
        "finetune": unseen_model(load_preset(preset).extractors.values()),
    }


def utility(settings: BenchSettings) -> Json:
    """Measure what is asked for and not yet in `out`. The table also shows what earlier calls measured."""
    _check(settings)
    data = Path(settings.data or "")
    out = Path(settings.out) / "utility"
    present = [name for name in settings.sets if _is_present(data, name)]
    if not present:
        names = dict.fromkeys(_SOURCES[name][0].format(split="{train,test}") for name in settings.sets)
        raise UserError(f"{data} holds none of {', '.join(names)}. Give the folder of the data sets with --data.")
    folder = out / f"{settings.preset}-{settings.size}px-{settings.count}"
    folder.mkdir(parents=True, exist_ok=True)
    judged = _recorded_judge_images(folder, settings)
    sets = [
        _Set(name, _shards(data, name, "train", out), _shards(data, name, "test", out), folder, settings)
        for name in present
    ]
    absent = [name for name in settings.sets if name not in present]
    title = f"Preset {settings.preset} at {settings.size} px, {settings.count:,} synthetic images"
    title += f", and {judged:,} images for `linear` and `finetune`" if judged else ""
    # By repeat first, so that an interrupted run has a figure in as many rows as it can.
    for repeat, adjacency, epsilon, one in product(range(settings.repeats), settings.adjacency, settings.epsilon, sets):
        one.score_real()
        one.score_release(epsilon, adjacency, repeat)
        write_table(folder / "table.md", title, read_rows(folder, absent), models(settings.preset))
    return {"rows": read_rows(folder, absent), "absent": absent, "table": str(folder / "table.md")}


def _check(settings: BenchSettings) -> None:
    if Ranks.join().size > 1:
        raise UserError("bench utility runs in one process. Start it without torchrun, once for each of its --sets.")
    if load_prompt(load_preset(settings.preset).prompt).output != "images":
        raise UserError(f"bench utility scores images, and --preset {settings.preset} makes none. Leave it out.")
    needed = models(settings.preset)
    for measure in sorted(needed.keys() & set(settings.measures)):
        try:
            find_weights(needed[measure])
        except UserError:
            raise UserError(
                f"The model hub did not supply {needed[measure]}. Leave {measure} out of --measures."
            ) from None


def _judge_images(settings: BenchSettings) -> int:
    return min(settings.judge_images, settings.count)


def _recorded_judge_images(folder: Path, settings: BenchSettings) -> int | None:
    """One table has one such number, since its rows are compared with each other."""
    file = folder / "judges.json"
    is_asked = bool(set(FROM_PRETRAINED) & set(settings.measures))
    if is_asked and not file.exists():
        write_json(file, "judges", {"images": _judge_images(settings)})
    recorded = read_json(file, "judges", ["images"])["images"] if file.exists() else None
    if is_asked and recorded != _judge_images(settings):
        raise UserError(f"{folder} was measured with --judge-images {recorded}. Repeat that, or give another --out.")
    return recorded


def _is_present(data: Path, name: str) -> bool:
    places = (f"{name}-{{split}}", _SOURCES[name][0])
    return any(all((data / place.format(split=split)).exists() for split in _SPLITS) for place in places)


def _shards(data: Path, name: str, split: str, out: Path) -> Path:
    """`data/NAME-SPLIT` if the set is already packed there."""
    source, task = _SOURCES[name]
    if (packed := data / f"{name}-{split}").exists() or (packed := out / "shards" / packed.name).exists():
        return packed
    chosen = None if "{split}" in source else split
    pack(data / source.format(split=split), packed, task=task, split=chosen, grey=name in _GREY)
    return packed


@dataclass(frozen=True)
class _Set:
    name: str
    train: Path
    test: Path
    folder: Path
    settings: BenchSettings

    def score_real(self) -> None:
        if "real" in self.settings.measures:
            for measure in self._due(self.folder / self.name / "real", _JUDGES):
                row = {"epsilon": None, "adjacency": None}
                self._save(self.folder / self.name / "real", row, measure, self._judged(self.train, measure))

    def score_release(self, epsilon: float, adjacency: str, repeat: int) -> None:
        run = self.folder / self.name / f"{adjacency}-{epsilon!r}-{repeat}"
        row = {"epsilon": epsilon, "adjacency": adjacency}
        release, model, synthetic = (run / step for step in ("release", "model", "synthetic"))
        ours = row | {"preset": self.settings.preset, "size": self.settings.size}
        for measure in self._due(run, ("predict", "dinov2", *_JUDGES, "recall")):
            logger.info("%s, ε = %g, %s, release %d: %s", self.name, epsilon, adjacency, repeat + 1, measure)
            if measure == "dinov2":
                self._embed(run / "release-dinov2", row | _DINOV2)
                self._save(run, row, measure, self._predicted(run / "release-dinov2"))
                continue
            self._embed(release, ours)
            if measure == "predict":
                self._save(run, row, measure, self._predicted(release))
                continue
            _timed(model, lambda: fit(release, model, seed=repeat))
            _timed(synthetic, lambda: sample(model, synthetic, count=self.settings.count, seed=repeat))
            score = self._recall(synthetic) if measure == "recall" else self._judged(synthetic, measure)
            self._save(run, row, measure, score)
            self._save(run, row, "seconds", sum(map(_seconds, (release, model, synthetic))))
        if synthetic.exists():  # It is large, and `sample` makes it again from the model.
            shutil.copy(synthetic / "preview.png", run)
            shutil.rmtree(synthetic)

    def _embed(self, release: Path, options: Json) -> None:
        # A ledger holds one adjacency. These sets are public, so the benchmark keeps ledgers of its own.
        ledger = self.folder.parent / "ledgers" / f"{self.name}-{options['adjacency']}.json"
        terms: Json = {
            "ledger": ledger,
            "fresh_ledger": "a benchmark on public data",
            "unit": "image",
            "classes_are_public": True,
        }
        with public_data():
            _timed(release, lambda: embed(self.train, release, cache=self._cache, **terms, **options))

    def _predicted(self, release: Path) -> float | None:
        """None for a preset whose release has no classifier."""
        if not has_classifier(Release.load(release).recipe):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            return predict(release, self.test, out=Path(scratch) / "labels.csv")["accuracy"]

    def _judged(self, images: Path, classifier: str) -> float:
        options: Json = {"classifier": classifier, "size": self.settings.size, "fidelity": 0}
        if classifier in FROM_PRETRAINED:
            options["extractor"] = models(self.settings.preset)[classifier]
            options["judge_images"] = _judge_images(self.settings)
        return evaluate(images, test=self.test, cache=self._cache, **options).accuracy

    @property
    def _cache(self) -> str | Path:
        return self.settings.cache or self.folder.parent / "cache"

    def _recall(self, synthetic: Path) -> float | None:
        weights = find_weights(fidelity.EXTRACTOR)
        found = fidelity.of_sets(
            open_shards(synthetic), open_shards(self.test), self.settings.size, _FIDELITY_IMAGES, weights
        )
        return found["recall"] if found else None

    def _due(self, run: Path, measures: tuple[str, ...]) -> list[str]:
        return [name for name in measures if name in self.settings.measures and not (run / f"{name}.score").exists()]

    def _save(self, run: Path, row: Json, measure: str, value: float | None) -> None:
        run.mkdir(parents=True, exist_ok=True)
        write_json(run / f"{measure}.score", SCORE, {"set": self.name, **row, "measure": measure, "value": value})


def _timed(made: Path, work: Callable[[], Any]) -> None:
    """Make what does not exist yet, and note the CPU seconds, with those of worker processes."""
    if not made.exists():
        start = sum(os.times()[:4])
        work()
        write_json(made.with_suffix(".time"), "timing", {"seconds": sum(os.times()[:4]) - start})


def _seconds(made: Path) -> float:
    return read_json(made.with_suffix(".time"), "timing", ["seconds"])["seconds"]
