"""`predict`: images to a table of labels and probabilities. It spends no privacy.

Ranks take turns at the images, a block at a time, and rank 0 appends their rows to a file. None holds the table.
"""

import codecs
import csv
import io
import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple

import torch

from vpntk_dist.classifier.linear import open_classifier
from vpntk_dist.classifier.model import Classifier
from vpntk_dist.commands import command
from vpntk_dist.commands.predict_settings import PredictResult, PredictSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.releasing.reader import decode_images
from vpntk_dist.evaluation.image_sets import read_like
from vpntk_dist.release.release import Release
from vpntk_shards import ImageFiles, Reading, open_shards, write_file

logger = logging.getLogger("vpntk")
#: The most images in a batch, and the most pixels.
BATCH_IMAGES = 256
BATCH_PIXELS = 2**19
#: How many of a folder's files a rank takes in one turn.
TURN_FILES = 256
_COPY_BYTES = 2**20
#: A spreadsheet runs a cell that begins with one of these as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


class _Image(NamedTuple):
    name: str
    data: bytes
    #: Its class, where the source says.
    truth: str | None = None
    #: Why it cannot be read, where the source says.
    fault: str | None = None


@dataclass
class _Tally:
    #: Images by their true class and their label.
    pairs: Counter[tuple[str | None, str]] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)
    first_fault: str | None = None


@command(PredictSettings)
def predict(settings: PredictSettings) -> PredictResult:
    """Label images with a release's classifier. An unreadable or oversized file gets a row with its name alone."""
    ranks = Ranks.join()
    out = Path(settings.out)
    ranks.main(lambda: _require_new(out))
    release = ranks.each(lambda: Release.load(settings.release))
    classifier = open_classifier(release, settings.extractor, settings.balanced).to(ranks.device)
    reading = Reading.from_json(release.recipe.reading)
    turns, total = ranks.each(lambda: _open(str(settings.images), reading, ranks))
    ranks.agree([release.record, settings.balanced, total])
    with ExitStack() as stack:
        table = _Table(release.classes)
        ranks.main(lambda: table.begin(out, stack))
        progress = stack.enter_context(ranks.progress("predict", total, "image"))

        def take(part: tuple[bytes, _Tally]) -> None:
            rows, tally = part
            table.add(rows, tally)
            progress.update(tally.pairs.total() + len(tally.unreadable))

        ranks.funnel((_labelled(images, classifier, release.classes, reading.fit) for images in turns), take)
        return PredictResult(predictions=str(out), **ranks.main(lambda: table.finish(out, settings.images)))


def as_text(cell: str) -> str:
    """The user's text, with a leading apostrophe if a spreadsheet would run it. A number such as -1 is left alone."""
    return f"'{cell}" if cell.startswith(_FORMULA) and not cell[1:].replace(".", "", 1).isdigit() else cell


class _Table:
    """Rank 0's rows so far, in a nameless file on the output's disk."""

    _rows: IO[bytes]

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._tally = _Tally()
        self._is_ascii = True

    def begin(self, out: Path, stack: ExitStack) -> None:
        folder = next(parent for parent in out.resolve().parents if parent.exists())
        self._rows = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        clashes = {"file", "label"} & set(self._classes)
        columns = [f"p({name})" if clashes else as_text(name) for name in self._classes]
        self.add(_as_csv([["file", "label", *columns]]), _Tally())

    def add(self, rows: bytes, tally: _Tally) -> None:
        self._rows.write(rows)
        self._is_ascii &= rows.isascii()
        self._tally.pairs.update(tally.pairs)
        self._tally.unreadable += tally.unreadable
        self._tally.first_fault = self._tally.first_fault or tally.first_fault

    def finish(self, out: Path, source: object) -> Json:
        tally = self._tally
        example = f", such as {tally.unreadable[0]!r} ({tally.first_fault})" if tally.unreadable else ""
        if not tally.pairs:
            raise UserError(f"No image in {source} can be read{example}. Give image files that vpntk pack would take.")
        if tally.unreadable:
            logger.warning("%d files were unreadable%s. Their rows have no label.", len(tally.unreadable), example)
        # Without the mark, Excel reads names that are not ASCII in the wrong encoding.
        mark = b"" if self._is_ascii else codecs.BOM_UTF8
        self._rows.seek(0)
        write_file(out, chain([mark], iter(partial(self._rows.read, _COPY_BYTES), b"")))
        return _summary(tally.pairs, self._classes) | {"unreadable": tally.unreadable}


def _require_new(out: Path) -> None:
    if out.exists():
        raise UserError(f"{out} already exists, and nothing is ever overwritten. Give a new file as --out.")


def _open(location: str, reading: Reading, ranks: Ranks) -> tuple[Iterator[Iterable[_Image]], int]:
    """This rank's images, a turn at a time, and the number that all ranks have."""
    is_packed = (Path(location) / "manifest.json").exists() and any(Path(location).glob("*.tar"))
    if is_packed or "://" in location:
        shards = read_like(reading, open_shards(location))
        classes = shards.manifest.classes

        def block(number: int) -> list[_Image]:
            return [_Image(sample.key, sample.data, classes[sample.label]) for sample in shards.read(number)]

        return map(block, range(ranks.rank, len(shards.blocks), ranks.size)), shards.manifest.count
    folder = ImageFiles(location, reading)

    def files(start: int) -> Iterator[_Image]:
        found = folder.read(folder.names[start : start + TURN_FILES])
        return (_Image(name, image.data, fault=image.fault) for name, image in found)

    return map(files, range(ranks.rank * TURN_FILES, len(folder.names), ranks.size * TURN_FILES)), len(folder.names)


@torch.no_grad()
def _labelled(
    images: Iterable[_Image], classifier: Classifier, classes: Sequence[str], fit: str
) -> tuple[bytes, _Tally]:
    """The table's rows for these images."""
    size = classifier.shape.size
    images = iter(images)
    rows = []
    tally = _Tally()
    while batch := list(islice(images, max(1, min(BATCH_IMAGES, BATCH_PIXELS // size**2)))):
        files = [image.data for image in batch]
        pixels, readable = decode_images(files, size, classifier.heads.device, fit, classifier.shape.enlarging)
        for image, is_readable, scores in zip(batch, readable, classifier(pixels).softmax(1).tolist(), strict=True):
            if is_readable:
                label = classes[scores.index(max(scores))]
                tally.pairs[image.truth, label] += 1
                rows.append([as_text(image.name), as_text(label), *(f"{p:.6f}" for p in scores)])
            else:
                tally.unreadable.append(image.name)
                tally.first_fault = tally.first_fault or image.fault or "cut short or damaged"
                rows.append([as_text(image.name), *[""] * (1 + len(classes))])
    return _as_csv(rows), tally


def _as_csv(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode("utf-8", "backslashreplace")


def _summary(pairs: Counter[tuple[str | None, str]], classes: Sequence[str]) -> Json:
    """Scores need true classes that the release knows."""
    truths: Counter[str | None] = Counter()
    labels = dict.fromkeys(classes, 0)
    for (truth, label), count in pairs.items():
        truths[truth] += count
        labels[label] += count
    summary: Json = {"count": pairs.total(), "labels": labels}
    if set(truths) <= set(classes):
        summary["accuracy"] = sum(pairs[name, name] for name in classes) / pairs.total()
        summary["recall"] = {name: pairs[name, name] / truths[name] for name in classes if truths[name]}
    return summary
