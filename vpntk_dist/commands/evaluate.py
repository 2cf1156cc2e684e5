"""`evaluate`: train a judge on a synthetic set, and score it on real images."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.commands import command
from vpntk_dist.commands.dry_run import timed
from vpntk_dist.commands.evaluate_settings import FROM_SCRATCH, EvaluateOptions, EvaluateResult, EvaluateSettings
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json
from vpntk_dist.engine.drawing import features_file
from vpntk_dist.engine.weights import Weights
from vpntk_dist.evaluation.fidelity import fidelity
from vpntk_dist.evaluation.image_sets import batch_size, drawn_places, opened
from vpntk_dist.evaluation.judges import (
    LARGEST_SIDE,
    FeatureJudge,
    Judge,
    Predictions,
    side_from_scratch,
    start_training,
    timm_model,
)
from vpntk_dist.evaluation.metrics import score
from vpntk_dist.evaluation.overlap import Overlap, find_overlap
from vpntk_dist.evaluation.pretrained import USUAL_MODELS, Pretrained, find_judge, was_seen
from vpntk_dist.release.recipe import NO_EXTRACTOR, ExtractorSpec
from vpntk_dist.release.release import parse_description
from vpntk_shards import Reading, ShardSet, decode_square

logger = logging.getLogger("vpntk")
LABEL = "PRIVATE: these scores were measured on real data, and are outside the guarantee."
_NO_MODEL = f"The model hub supplied no model that the release never saw, such as {USUAL_MODELS[0]}"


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
        self._models: dict[str, Pretrained] = {}
        folder = Path(settings.synthetic)
        is_features = (folder / features_file.DESCRIPTION).exists()
        self.made = None if is_features else self._opened(settings.synthetic)
        release = ranks.each(lambda: _release_behind(folder, self.made))
        self.recipe = parse_description(release, folder)[0] if release else None
        self.seen = self.recipe.extractors if self.recipe else []
        reading = self.made.manifest.reading if self.made and not release else Reading.from_json(release.get("reading"))
        self.test = self._opened(settings.test, "test", reading)
        self.train = self._opened(settings.train, reading=reading) if settings.train else None
        self.judge = self._image_judge() if self.made else self._feature_judge()

    def of_synthetic(self) -> Json:
        judge = self.judge
        result = self.scores(self.predictions) | {"train_images": self.count, "own_extractor": self._is_own_extractor}
        if self.train and self.about_judge["extractor"]:
            result["as_many_real"] = self.of_real(self.count)
        if self.made is None:
            return result
        if self.settings.classifier is None and judge.name != "cnn":
            second = self._from_scratch("cnn")
            result["from_scratch"] = self.measures(second.trained_on(self.made, self._chosen)) | second.describe()
        return result | {"fidelity": self._fidelity(self.made)}

    def of_real(self, count: int | None = None) -> Json:
        """The scores when the real training images, or `count` of them, take the synthetic set's place."""
        assert self.train is not None
        only = self._places(self.train.manifest.count, count)
        if only is None:
            return self._of_all_real
        return self.scores(self.judge.trained_on(self.train, only)) | {"train_images": count}

    @cached_property
    def predictions(self) -> Predictions:
        """Of the judge that is trained on the synthetic set."""
        if isinstance(self.judge, FeatureJudge):
            return self.judge.trained_on_features(self._feature_set, self._chosen)
        assert self.made is not None
        return self.judge.trained_on(self.made, self._chosen)

    @property
    def count(self) -> int:
        """How many samples the judge is trained on."""
        return min(self._samples, self.settings.judge_images or self._samples)

    def measures(self, found: Predictions) -> Json:
        """Test images that overlap with `train` would flatter the scores, so they are left out unless all do."""

        def measure() -> Json:
            if self._overlap is None:
                return score(found.scores, found.labels, found.classes)
            apart = ~self._overlap.shared[found.places]
            kept = apart if apart.any() else ~apart
            result = score(found.scores[kept], found.labels[kept], found.classes)
            overlap = self._overlap.counts | {"without": None if kept.all() else result}
            return result | {"overlap": overlap, "copies": self._overlap.copies}

        return self.ranks.main(measure)

    def scores(self, found: Predictions) -> Json:
        return self.measures(found) | self.about_judge | {"private": LABEL}

    @property
    def about_judge(self) -> Json:
        return self.judge.describe()

    @property
    def _samples(self) -> int:
        return self.made.manifest.count if self.made else len(self._feature_set.labels)

    @property
    def _chosen(self) -> Tensor | None:
        return self._places(self._samples, self.settings.judge_images)

    def _places(self, among: int, count: int | None) -> Tensor | None:
        """None stands for all."""
        return None if count is None or count >= among else drawn_places(among, count, "subset", self.settings.seed)

    @cached_property
    def _of_all_real(self) -> Json:
        assert self.train is not None
        return self.scores(self.judge.trained_on(self.train)) | {"train_images": self.train.manifest.count}

    @cached_property
    def _overlap(self) -> Overlap | None:
        return find_overlap(self.train, self.test) if self.train else None

    @cached_property
    def _feature_set(self) -> features_file.FeatureSet:
        return self.ranks.each(lambda: features_file.FeatureSet.load(Path(self.settings.synthetic)))

    @property
    def _is_own_extractor(self) -> bool:
        """Feature vectors have no other space."""
        if isinstance(self.judge, FeatureJudge):
            return True
        return self.judge.pretrained is not None and was_seen(self.judge.pretrained.weights, self.seen)

    def _image_judge(self) -> Judge:
        settings = self.settings
        name, weights = self.ranks.each(lambda: choose_judge(settings, self.seen))
        self.ranks.agree([name, weights and weights.sha256])
        if weights is None:
            if settings.classifier is None and settings.extractor is None:
                logger.warning("%s, so the only judge is a cnn from scratch. --extractor takes a folder.", _NO_MODEL)
            return self._from_scratch(name)
        if was_seen(weights, self.seen):
            logger.warning("The judge is the release's own extractor, to whose features the samples were fitted.")
        model = self._model(weights)
        return Judge(name, self.test, model.side, self.ranks, model, settings.seed)

    def _from_scratch(self, name: str) -> Judge:
        assert self.made is not None
        size = self.made.manifest.extra.get("size", self.recipe.size) if self.recipe else _side(self.made)
        side = side_from_scratch(name, self.settings.size or size)
        return Judge(name, self.test, side, self.ranks, seed=self.settings.seed)

    def _feature_judge(self) -> FeatureJudge:
        settings = self.settings
        folder = settings.synthetic
        assert self.recipe is not None and self.recipe.extractor is not None
        if settings.classifier not in (None, "linear"):
            raise UserError(f"{folder} holds feature vectors, and a CNN needs images. Use --classifier linear.")
        if settings.size not in (None, self.recipe.size):
            raise UserError(f"{folder} holds the features of images at {self.recipe.size} px. Leave --size out.")
        if settings.extractor == NO_EXTRACTOR:
            raise UserError(
                f"{folder} holds features of {self.recipe.extractor.name}, so the test images must pass through it "
                "too. Leave --extractor out."
            )
        return FeatureJudge(self.test, self.recipe, self.ranks, settings.extractor, settings.cache)

    def _fidelity(self, made: ShardSet) -> Json | None:
        named = self.settings.fidelity_extractor
        if not self.settings.fidelity or named == NO_EXTRACTOR:
            return None
        weights = self.ranks.each(lambda: find_judge(named, self.seen))
        self.ranks.agree(weights and weights.sha256)
        if weights is None:
            logger.warning("%s, so fidelity is not measured. --fidelity-extractor takes a folder.", _NO_MODEL)
            return None
        return fidelity(made, self.test, self.settings.fidelity, self._model(weights))

    def _model(self, weights: Weights) -> Pretrained:
        """The judge and the fidelity measures share their features, if they share their model."""
        model = self.ranks.each(lambda: Pretrained(weights, self.ranks, self.settings.cache))
        return self._models.setdefault(str(weights.folder), model)

    def _opened(self, location: str | Path, split: str | None = None, reading: Reading | None = None) -> ShardSet:
        return self.ranks.each(lambda: self._stack.enter_context(opened(location, split, reading)))


def choose_judge(options: EvaluateOptions, seen: Sequence[ExtractorSpec]) -> tuple[str, Weights | None]:
    """The judge of a set of images, and the model that it starts from."""
    name = options.classifier
    if name in FROM_SCRATCH:
        return name, None
    if name == "finetune" and options.extractor == NO_EXTRACTOR:
        raise UserError("--classifier finetune starts from a pretrained model. Leave --extractor none out.")
    weights = find_judge(options.extractor, seen)
    if name and weights is None and options.extractor is None:
        raise UserError(f"{_NO_MODEL}. Give a model's folder as --extractor, or use --classifier cnn.")
    return name or ("linear" if weights else "cnn"), weights


def check_judge(options: EvaluateOptions, seen: Sequence[ExtractorSpec] = ()) -> None:
    """Load every model that judging images with these options cannot do without."""
    models = []
    if options.classifier or options.extractor:
        name, weights = choose_judge(options, seen)
        if weights and name == "finetune":
            timm_model(weights, classes=2)
        models.append(weights)
    if options.fidelity and options.fidelity_extractor:
        models.append(find_judge(options.fidelity_extractor, seen))
    for weights in filter(None, models):
        model = Pretrained(weights, Ranks.alone())
        model.pooled(torch.zeros(1, model.side, model.side, 3))


def judge_seconds(
    options: EvaluateOptions,
    seen: Sequence[ExtractorSpec],
    size: int,
    train_images: int,
    test_images: int,
    device: torch.device,
) -> float:
    """About how long one rank takes to train the judge once and to score it, from a little work on blank images."""
    name, weights = choose_judge(options, seen)
    model = Pretrained(weights, Ranks(0, 1, device)) if weights else None
    seconds = 0.0
    if model:
        batch = torch.zeros(batch_size(device), model.side, model.side, 3)
        images = test_images + train_images * (name == "linear")
        seconds = _seconds(partial(model.pooled, batch)) * images / len(batch)
    if name == "linear" and options.classifier:
        return seconds
    if name == "linear":
        name = "cnn"
        model = None
    blanks = _Blanks(train_images, model.side if model else side_from_scratch(name, size))
    with seeds.seeded(0, device):
        training = start_training(name, model, blanks, 2, 0, device)
        return seconds + _seconds(lambda: next(training.steps)) * training.length


class _Blanks:
    """Stands for a spool of so many images."""

    def __init__(self, count: int, side: int) -> None:
        self.labels = torch.zeros(count, dtype=torch.long)
        self._side = side

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> Tensor:
        return torch.zeros(len(rows), self._side, self._side, 3, dtype=torch.uint8)


def _seconds(work: Callable[[], object]) -> float:
    """The second time, since the first loads and tunes."""
    timed(work)
    return timed(work)


def _release_behind(location: Path, shards: ShardSet | None) -> Json:
    """The description of the release that a set was made from. Empty for real images."""
    if shards is None:
        return read_json(location / features_file.DESCRIPTION, "feature set", ["release"])["release"]
    return shards.manifest.extra.get("release") or {}


def _side(shards: ShardSet) -> int:
    """That of the first readable image."""
    samples = (sample for block in range(len(shards.blocks)) for sample in shards.read(block))
    images = (decode_square(sample.data, LARGEST_SIDE, shards.manifest.fit) for sample in samples)
    return next((len(image) for image in images if image is not None), LARGEST_SIDE)
