"""`evaluate`: train a judge on a synthetic set, and score it on real images."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.evaluate_settings import EvaluateResult, EvaluateSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json
from vpntk_dist.engine.drawing import features_file
from vpntk_dist.engine.drawing.set_formats import FOLDERS
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.evaluation import fidelity
from vpntk_dist.evaluation.image_sets import at_most, compare_readings, drawn_places, opened
from vpntk_dist.evaluation.judges import LARGEST_SIDE, Judge, Predictions
from vpntk_dist.evaluation.metrics import score
from vpntk_dist.evaluation.overlap import Overlap, find_overlap
from vpntk_dist.release.recipe import NO_EXTRACTOR
from vpntk_dist.release.release import parse_description
from vpntk_shards import Reading, ShardSet, decode_square

logger = logging.getLogger("vpntk")
LABEL = "PRIVATE: these scores were measured on real data, and are outside the guarantee."
#: What is told of as many real images.
_COMPARED = ("train_images", "accuracy", "balanced_accuracy", "auroc", "recall", "intervals")


@command(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> EvaluateResult:
    """Train on `synthetic` by a fixed recipe, and score once on `test`. Classes are matched by name.

    Either may be shards or class folders. Real training shards in place of `synthetic` give real data's score.
    """
    with ExitStack() as stack:
        return EvaluateResult(Evaluation(settings, Ranks.join(), stack).of_synthetic())


class Evaluation:
    """One judge and one test set. Every rank makes the same calls, and no judge is trained twice."""

    def __init__(self, settings: EvaluateSettings, ranks: Ranks, stack: ExitStack) -> None:
        """Temporary shards last until `stack` is closed."""
        self.settings = settings
        self.ranks = ranks
        self._stack = stack
        folder = Path(settings.synthetic)
        is_features = (folder / features_file.DESCRIPTION).exists()
        self.made = None if is_features else self._opened(settings.synthetic)
        release = ranks.each(lambda: _release_behind(folder, self.made))
        self.recipe = parse_description(release, folder)[0] if release else None
        reading = self.made.manifest.reading if self.made and not release else Reading.from_json(release.get("reading"))
        self.test = self._opened(settings.test, "test", reading)
        self.train = self._opened(settings.train, reading=reading) if settings.train else None
        compare_readings(reading, self.test)
        self.size = settings.size or (self.recipe.size if self.recipe else _side(self.made))
        self.judge = self._judge()

    def of_synthetic(self) -> Json:
        result = self.scores(self.predictions) | {"train_images": self.count, "own_extractor": self._is_own_extractor}
        if self._is_own_extractor:
            logger.warning(
                "The judge starts from the release's own extractor, to whose features the samples were fitted. "
                "Another pretrained network may score lower."
            )
        if self.train and self.judge.extractor:
            real = self.of_real(self.count)
            result["as_many_real"] = {key: real[key] for key in _COMPARED}
        if self.made:
            result["fidelity"] = self.ranks.main(self._fidelity)
        return result

    def of_real(self, count: int | None = None) -> Json:
        """The scores when the real training images, or `count` of them, take the synthetic set's place."""
        assert self.train is not None
        if count is None or count >= self.train.manifest.count:
            return self._of_all_real
        return self.scores(self.judge.trained_on(self._at_most(self.train, count))) | {"train_images": count}

    @cached_property
    def predictions(self) -> Predictions:
        """Of the judge that is trained on the synthetic set."""
        if self.made:
            return self.judge.trained_on(self._at_most(self.made, self.settings.judge_images))
        return self.judge.trained_on_features(self._feature_set)

    @property
    def count(self) -> int:
        """How many samples the judge is trained on."""
        count = self.made.manifest.count if self.made else len(self._feature_set.labels)
        return min(count, self.settings.judge_images or count)

    def measures(self, found: Predictions) -> Json:
        """On all test images, and with `train` also without those that overlap with it."""

        def measure() -> Json:
            result = score(found.scores, found.labels, found.classes)
            if self._overlap is None:
                return result
            apart = ~self._overlap.shared[found.places]
            is_mixed = 0 < apart.sum() < len(apart)
            rest = score(found.scores[apart], found.labels[apart], found.classes) if is_mixed else None
            return result | {"overlap": self._overlap.counts | {"without": rest}, "copies": self._overlap.copies}

        return self.ranks.main(measure)

    def scores(self, found: Predictions) -> Json:
        return self.measures(found) | self.about_judge | {"private": LABEL}

    @property
    def about_judge(self) -> Json:
        judge = self.judge
        extractor = judge.extractor and judge.extractor.name
        return {"classifier": judge.name, "trained": _how_trained(judge), "extractor": extractor, "size": judge.size}

    @cached_property
    def _of_all_real(self) -> Json:
        assert self.train is not None
        return self.scores(self.judge.trained_on(self.train)) | {"train_images": self.train.manifest.count}

    @cached_property
    def _overlap(self) -> Overlap | None:
        return find_overlap(self.train, self.test) if self.train else None

    @cached_property
    def _feature_set(self) -> features_file.FeatureSet:
        made = self.ranks.each(lambda: features_file.FeatureSet.load(Path(self.settings.synthetic)))
        if self.settings.judge_images is None:
            return made
        rows = drawn_places(len(made.labels), self.settings.judge_images, "subset", self.settings.seed)
        return replace(made, features=made.features[rows], labels=made.labels[rows])

    @property
    def _is_own_extractor(self) -> bool:
        own = {spec.sha256 for spec in self.recipe.extractors} if self.recipe else set()
        return self.judge.extractor is not None and self.judge.extractor.sha256 in own

    def _judge(self) -> Judge:
        settings = self.settings
        if self.made:
            name = settings.classifier or "cnn"
            return Judge.of_images(
                name, self.test, self.size, self.ranks, settings.extractor, settings.seed, settings.cache
            )
        assert self.recipe is not None
        self.ranks.main(self._check_for_features)
        return Judge(
            "linear", self.test, self.size, self.ranks, self.recipe.extractor, settings.extractor, cache=settings.cache
        )

    def _check_for_features(self) -> None:
        assert self.recipe is not None and self.recipe.extractor is not None
        folder = self.settings.synthetic
        if self.settings.classifier not in (None, "linear"):
            raise UserError(f"{folder} holds feature vectors, and a CNN needs images. Use --classifier linear.")
        if self.size != self.recipe.size:
            raise UserError(f"{folder} holds the features of images at {self.recipe.size} px. Leave --size out.")
        if self.settings.extractor == NO_EXTRACTOR:
            raise UserError(
                f"{folder} holds features of {self.recipe.extractor.name}, so the test images must pass through it "
                "too. Leave --extractor out."
            )

    def _fidelity(self) -> Json | None:
        assert self.made is not None
        named = self.settings.fidelity_extractor
        if not self.settings.fidelity or named == NO_EXTRACTOR:
            return None
        try:
            weights = find_weights(named or fidelity.EXTRACTOR)
        except UserError:
            if named is not None:
                raise
            logger.warning("%s is not available, so fidelity is skipped. See --fidelity-extractor.", fidelity.EXTRACTOR)
            return None
        return fidelity.of_sets(self.made, self.test, self.size, self.settings.fidelity, weights)

    def _opened(self, location: str | Path, split: str | None = None, reading: Reading | None = None) -> ShardSet:
        return self.ranks.each(lambda: self._stack.enter_context(opened(location, split, reading)))

    def _at_most(self, shards: ShardSet, count: int | None) -> ShardSet:
        subset = at_most(shards, count, self.judge.size, self.settings.seed)
        return self.ranks.each(lambda: self._stack.enter_context(subset))


def _how_trained(judge: Judge) -> str:
    if judge.extractor is None:
        return "from scratch"
    return "through a pretrained extractor" if judge.name == "linear" else "from pretrained weights"


def _release_behind(location: Path, shards: ShardSet | None) -> Json:
    """The description of the release that a set was made from. Empty for real images."""
    if shards is None:
        return read_json(location / features_file.DESCRIPTION, "feature set", ["release"])["release"]
    if (location / FOLDERS).exists():
        return read_json(location / FOLDERS, "synthetic folders").get("release") or {}
    return shards.manifest.extra.get("release") or {}


def _side(shards: ShardSet | None) -> int:
    """That of the first readable image."""
    assert shards is not None
    samples = (sample for block in range(len(shards.blocks)) for sample in shards.read(block))
    images = (decode_square(sample.data, LARGEST_SIDE) for sample in samples)
    return next((len(image) for image in images if image is not None), LARGEST_SIDE)
