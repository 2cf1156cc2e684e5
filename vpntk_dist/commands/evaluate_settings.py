"""The settings and the result of `evaluate`."""

from pathlib import Path
from typing import Any

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import MAX_SIZE, Cached, Seeded
from vpntk_dist.common.options import option

#: The judges that need no pretrained weights, and those that start from some. All but `linear` need images.
FROM_SCRATCH = ("cnn", "resnet")
FROM_PRETRAINED = ("linear", "finetune")


class EvaluateOptions(Cached, Seeded):
    classifier: str | None = option(
        "",
        "the judge that is trained (default: linear, and for images also cnn; cnn alone without a pretrained model)",
        default=None,
        choices=(*FROM_PRETRAINED, *FROM_SCRATCH),
    )
    size: int | None = option(
        "PX", "the side for judges from scratch (default: the synthetic set's)", default=None, low=1, high=MAX_SIZE
    )
    extractor: str | None = option(
        "NAME",
        "for linear and finetune, or none (default: ResNet-50 unless the release saw it; a feature set's own)",
        default=None,
        may_be_path=True,
    )
    judge_images: int | None = option(
        "N", "train the judge on at most this many samples, drawn at random (default: all)", default=None, low=1
    )
    fidelity: int = option(
        "N", "images for the Fréchet distance, precision and recall; 0 skips them", default=500, low=0
    )
    fidelity_extractor: str | None = option(
        "NAME", "their space (default: ResNet-50 unless the release saw it)", default=None, may_be_path=True
    )


class EvaluateSettings(EvaluateOptions, Command):
    """Train on a synthetic set, and score on real images."""

    function = "vpntk_dist.commands.evaluate:evaluate"
    on_all_ranks = True
    synthetic: str | Path = option(
        "SYNTHETIC", "what sample wrote, or real shards for real data's score", kw_only=False, form="argument"
    )
    test: str | Path = option("SHARDS", "real test images")
    train: str | Path | None = option(
        "SHARDS",
        "the real training images: to find test images that overlap, and to train a pretrained judge on as many",
        default=None,
    )


class EvaluateResult(Result):
    """Private: measured on real data."""

    accuracy: float
    balanced_accuracy: float
    auroc: float | None
    recall: dict[str, float | None]
    #: 95% intervals, as [low, high] under the names of the four measures above.
    intervals: dict[str, Any]
    classifier: str
    size: int
    train_images: int
    test_images: int
    #: Whether the judge starts from the release's own extractor, which favours the samples.
    own_extractor: bool
    #: With `train` and a pretrained judge: the measures above, when it is trained on as many real images.
    as_many_real: dict[str, Any] | None
    #: Beside the default judge: the measures above for `cnn`.
    from_scratch: dict[str, Any] | None
    fidelity: dict[str, float] | None
    #: With `train`: how many test images overlap with it. They are not scored, unless all do.
    overlap: dict[str, Any] | None
    #: With `train`: how often its images repeat.
    copies: dict[str, float] | None
