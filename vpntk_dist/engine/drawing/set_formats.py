"""The files of a synthetic set: tars of images, a folder for each class, or one file of feature vectors."""

import io
import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.machine import cores_per_rank
from vpntk_dist.common.storage import Json, sync, write_json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.drawing import features_file
from vpntk_dist.engine.drawing.card import CARD, FOLDERS, METADATA, Custodian, make_card, tar_members
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.prompts import FeaturePrompt
from vpntk_dist.privacy.statement import STATEMENT, write_statement
from vpntk_dist.release.release import parse_description
from vpntk_shards import folder_name, write_manifest
from vpntk_shards.images import encode_png
from vpntk_shards.manifest import Shard
from vpntk_shards.tars import write_tar

logger = logging.getLogger("vpntk")
PREVIEW = "preview.png"
PREVIEW_CLASSES = 32
PREVIEW_COLUMNS = 12
#: In a sheet, small images are enlarged to about this side, and each has this much white around it.
SHEET_SIDE = 64
SHEET_MARGIN = 1
#: What a tar spends on one image's headers, padding and label.
TAR_BYTES = 2048
#: Says something of a set, from its first images as uint8 [n, 3, size, size].
Measure = Callable[[Tensor], Json]
MEASURED_IMAGES = 256
#: The most bytes that common file systems allow in a name.
LONGEST_NAME = 255
#: The files that lie beside a set's class folders.
_BESIDE_FOLDERS = (CARD, FOLDERS, METADATA, PREVIEW, STATEMENT)


class Sample(NamedTuple):
    #: A PNG, or a vector of fp32.
    data: bytes
    label: int


class Piece(NamedTuple):
    """Some bytes of one of the set's files."""

    file: str
    start: int
    length: int


#: A shard's entry in a manifest, if there is one, and where its bytes lie.
Placed = tuple[Shard | None, list[Piece]]


class SetFormat:
    """Every rank encodes samples and writes shards, in any order. Rank 0 then finishes the set."""

    has_one_writer: ClassVar[bool] = False

    def __init__(self, model: Model, count: int, size: int | None, measures: dict[str, Measure]) -> None:
        self.model = model
        self.count = count
        self.measures = measures
        self.custodian = Custodian()
        self.release = model.description["release"]
        self.recipe, _, self.classes = parse_description(self.release, Path("the model"))
        self.size = size or self.recipe.size
        #: How the set was made, for its description.
        self.origin: Json = {
            "release": self.release,
            "size": self.size,
            "proportions": model.description["proportions"],
        }
        self.check()

    def check(self) -> None:
        """Refuse what cannot be written."""

    def sample_bytes(self) -> int:
        """About what one sample takes on disk."""
        raise NotImplementedError

    def encode(self, output: Tensor) -> list[bytes]:
        raise NotImplementedError

    def kept_rows(self, labels: Tensor) -> set[int]:
        """The few rows whose samples `finish` is to be given, in order. `labels` are those of the first rows."""
        return set()

    def write(self, folder: Path, shard: int, rows: range, samples: Iterable[Sample]) -> Placed:
        """Put one shard on the disk, over any earlier attempt."""
        raise NotImplementedError

    def describe(self, folder: Path, tars: Sequence[Shard], kept: Sequence[Sample]) -> None:
        raise NotImplementedError

    def finish(self, folder: Path, tars: Sequence[Shard], kept: Sequence[Sample]) -> None:
        """After a kill, this is called again on what it had written."""
        self.describe(folder, tars, kept)
        write_statement(folder, self.release, self.model.prompt.output, self.model.holds_public_images)

    def require_room(self, out: Path) -> None:
        """Refuse a count that the disk of `out` cannot hold. Rows that are mixed lie on it twice for a while."""
        count = self.count
        needed = count * self.sample_bytes() * (2 if self.model.prompt.joint else 1)
        free = shutil.disk_usage(next(path for path in (out.resolve(), *out.resolve().parents) if path.exists())).free
        if needed > free:
            raise UserError(
                f"{count:,} samples take about {needed / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} GB free. "
                "Lower --count."
            )


class _Images(SetFormat):
    def sample_bytes(self) -> int:
        """A PNG has about half the pixels' bytes."""
        return TAR_BYTES + self.recipe.channels * self.size**2 // 2

    def encode(self, output: Tensor) -> list[bytes]:
        pixels = output.float().clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1).contiguous().cpu()
        if self.recipe.channels == 1:
            pixels = pixels.float().mean(3, keepdim=True).round().byte()
        with ThreadPoolExecutor(cores_per_rank()) as threads:
            return list(threads.map(encode_png, pixels.numpy()))

    def kept_rows(self, labels: Tensor) -> set[int]:
        shown = labels.unique()[:PREVIEW_CLASSES]
        previewed = {row for label in shown for row in (labels == label).nonzero()[:PREVIEW_COLUMNS, 0].tolist()}
        return previewed.union(range(MEASURED_IMAGES)) if self.measures else previewed

    def describe(self, folder: Path, tars: Sequence[Shard], kept: Sequence[Sample]) -> None:
        shown = sorted({sample.label for sample in kept})[:PREVIEW_CLASSES]
        rows = [[_decoded(data) for data, label in kept if label == own][:PREVIEW_COLUMNS] for own in shown]
        sheet(rows, self.size).save(folder / PREVIEW)
        for name, measure in self.measures.items():
            first = np.stack([_decoded(sample.data) for sample in kept[:MEASURED_IMAGES]])
            self.origin[name] = measure(torch.from_numpy(first).permute(0, 3, 1, 2))


def _decoded(png: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


class _Tars(_Images):
    def write(self, folder: Path, shard: int, rows: range, samples: Iterable[Sample]) -> Placed:
        columns = tar_members(self.classes)
        members = ({"png": data, "cls": b"%d" % label, **columns[label]} for data, label in samples)
        tar = write_tar(folder, shard, rows.start, members)
        return tar, [Piece(tar.name, block.offset, block.size) for block in tar.blocks]

    def describe(self, folder: Path, tars: Sequence[Shard], kept: Sequence[Sample]) -> None:
        super().describe(folder, tars, kept)
        write_manifest(tars, folder, self.classes, extra=self.origin, grey=self.recipe.channels == 1)
        make_card(folder, self.custodian)


class _Folders(_Images):
    def check(self) -> None:
        taken = {file.casefold() for file in _BESIDE_FOLDERS}
        for name in self.classes:
            if len(folder_name(name).encode()) > LONGEST_NAME or name.casefold() in taken:
                raise UserError(
                    f"The class {name!r} cannot be a folder: its name is too long, or is that of one of the set's "
                    "files. Use --format shards."
                )

    def write(self, folder: Path, shard: int, rows: range, samples: Iterable[Sample]) -> Placed:
        """A class with no sample gets no folder, since torchvision refuses an empty one."""
        pieces = []
        for row, (data, label) in zip(rows, samples, strict=True):
            file = f"{folder_name(self.classes[label])}/{row:09d}.png"
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(data)
            pieces.append(Piece(file, 0, len(data)))
        files = [folder / piece.file for piece in pieces]
        for path in (*files, *{file.parent for file in files}):
            sync(path)
        return None, pieces

    def describe(self, folder: Path, tars: Sequence[Shard], kept: Sequence[Sample]) -> None:
        super().describe(folder, tars, kept)
        write_json(folder / FOLDERS, "synthetic folders", {"classes": self.classes, "count": self.count, **self.origin})
        make_card(folder, self.custodian)


class _Features(SetFormat):
    #: Network file systems do not promise that several nodes can write into one file.
    has_one_writer = True

    @property
    def centre(self) -> Tensor:
        assert isinstance(self.model.prompt, FeaturePrompt)
        return self.model.prompt.centre

    def sample_bytes(self) -> int:
        return features_file.LABEL_BYTES + features_file.NUMBER_BYTES * len(self.centre)

    def encode(self, output: Tensor) -> list[bytes]:
        return [row.tobytes() for row in output.float().cpu().numpy()]

    def write(self, folder: Path, shard: int, rows: range, samples: Iterable[Sample]) -> Placed:
        vectors, labels = zip(*samples, strict=True)
        spans = features_file.write_rows(folder, self.count, rows.start, vectors, labels)
        return None, [Piece(features_file.TENSORS, *span) for span in spans]

    def describe(self, folder: Path, tars: Sequence[Shard], kept: Sequence[Sample]) -> None:
        features_file.write_description(folder, self.count, self.centre, self.origin, self._extractor())

    def _extractor(self) -> Json | None:
        """How the extractor is fed. A model of format 1 does not say, so its weights are asked."""
        if "extractor" in self.model.description:
            return self.model.description["extractor"]
        try:
            extractor = FeatureMap(self.recipe, 1, Compute(torch.device("cpu"))).extractor
        except UserError:
            logger.warning("The extractor is not at hand, so features.json lacks its mean and deviation. Fit again.")
            return None
        return features_file.describe_extractor(extractor, self.release)


def set_format(model: Model, name: str, count: int, size: int | None = None, **measures: Measure) -> SetFormat:
    """`name` is that of `--format`. What each measure finds goes into an image set's description, under its name."""
    if isinstance(model.prompt, FeaturePrompt):
        return _Features(model, count, size, measures)
    return {"shards": _Tars, "folders": _Folders}[name](model, count, size, measures)


def require_room(model: Path, out: Path, count: int) -> None:
    """Refuse a count of this model's samples that the disk of `out` cannot hold."""
    set_format(Model.load(model), "shards", count).require_room(out)


def sheet(rows: list[list[np.ndarray]], size: int) -> Image.Image:
    """Rows of images on white. Small images are enlarged without smoothing."""
    side = size * max(1, SHEET_SIDE // size)
    cell = side + 2 * SHEET_MARGIN
    canvas = Image.new("RGB", (max(1, *map(len, rows)) * cell, len(rows) * cell), "white")
    for top, row in enumerate(rows):
        for left, pixels in enumerate(row):
            image = Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)
            canvas.paste(image, (left * cell + SHEET_MARGIN, top * cell + SHEET_MARGIN))
    return canvas
