from pathlib import Path

from vpntk_dist.api import Command, Result
from vpntk_dist.api._shared import NEW_FOLDER
from vpntk_dist.api.predict import TeacherOptions
from vpntk_dist.common.options import option


class ExportSettings(TeacherOptions, Command):
    """Write a release's classifier as a program that PyTorch loads without vpntk."""

    function = "vpntk_dist.teacher.exporting:export"
    out: str | Path = option("DIR", NEW_FOLDER, kw_only=False)


class ExportResult(Result):
    #: The file for `torch.export.load`.
    classifier: str
    classes: list[str]
    #: It takes float32 images [n, 3, size, size] in [0, 1].
    size: int


PLUGIN = ExportSettings
