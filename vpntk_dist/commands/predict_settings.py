"""The settings and the results of `predict` and `export`."""

from pathlib import Path

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import NEW_FOLDER
from vpntk_dist.common.options import Options, option


class ClassifierOptions(Options):
    release: str | Path = option("RELEASE", "what embed or merge wrote", kw_only=False, form="argument")
    extractor: str | None = option(
        "NAME", "where the release's extractor is, if its name is not enough", default=None, may_be_path=True
    )
    balanced: bool = option("", "treat the classes as equally common, which finds more of a rare one", default=False)


class PredictSettings(ClassifierOptions, Command):
    """Label images with a release's classifier, and write a table of the results."""

    function = "vpntk_dist.commands.predict:predict"
    on_all_ranks = True
    images: str | Path = option("IMAGES", "an image, a folder at any depth, or shards", kw_only=False, form="argument")
    out: str | Path = option("FILE.csv", "a new file: file, label and a probability for each class", kw_only=False)


class PredictResult(Result):
    """It describes the images that were given, and is as private as they are."""

    predictions: str
    #: How many images got a label.
    count: int
    #: By class, how many got that label.
    labels: dict[str, int]
    #: These files have a row with no label.
    unreadable: list[str]
    #: Only for shards, whose labels are known.
    accuracy: float | None
    recall: dict[str, float] | None


class ExportSettings(ClassifierOptions, Command):
    """Write a release's classifier in a form that loads without vpntk."""

    function = "vpntk_dist.commands.export:export"
    out: str | Path = option("DIR", NEW_FOLDER, kw_only=False)


class ExportResult(Result):
    #: The folder for timm or transformers, or else the file for `torch.export.load`.
    classifier: str
    classes: list[str]
    #: The side of the squares that it is shown.
    size: int
