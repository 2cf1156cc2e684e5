"""`predict`: images to a table of labels and probabilities. It spends no privacy."""

import csv
import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from vpntk_dist.commands import command
from vpntk_dist.commands.predict_settings import PredictResult, PredictSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.reader import decode_images
from vpntk_dist.methods.classifier.model import Classifier
from vpntk_dist.release.release import Release
from vpntk_shards import Reading, open_shards, read_images, write_file

logger = logging.getLogger("vpntk")
#: Pixels in a batch.
BATCH_PIXELS = 2**19
#: A spreadsheet runs a cell that begins with one of these as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass(frozen=True)
class _Image:
    name: str
    data: bytes | None
    #: Its class, where the source says.
    truth: str | None = None


@command(PredictSettings)
def predict(settings: PredictSettings) -> PredictResult:
    """Label images with a release's classifier. An unreadable file gets a row with its name alone."""
    out, ranks = Path(settings.out), Ranks.alone()
    if out.exists():
        raise UserError(f"{out} already exists, and nothing is ever overwritten. Give a new file as --out.")
    release = Release.load(settings.release)
    classifier = Classifier.from_release(release, settings.extractor, settings.balanced).to(ranks.device)
    classes, size = release.classes, release.recipe.size
    images, total = _open(str(settings.images), Reading.from_json(release.recipe.reading))
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["file", "label", *map(as_text, _columns(classes))])
    unreadable: list[str] = []
    pairs: Counter[tuple[str | None, str]] = Counter()
    with ranks.progress("predict", total, "image") as bar, torch.no_grad():
        while batch := list(islice(images, max(1, min(64, BATCH_PIXELS // size**2)))):
            pixels, readable = decode_images([image.data for image in batch], size, ranks.device)
            for image, is_readable, row in zip(batch, readable, classifier(pixels).softmax(1).tolist(), strict=True):
                if is_readable:
                    label = classes[row.index(max(row))]
                    pairs[image.truth, label] += 1
                    writer.writerow([as_text(image.name), as_text(label), *(f"{p:.6f}" for p in row)])
                else:
                    unreadable.append(image.name)
                    writer.writerow([as_text(image.name), *[""] * (1 + len(classes))])
            bar.update(len(batch))
    if not pairs:
        raise UserError(f"No image in {settings.images} can be read. Give image files; vpntk pack says why one fails.")
    if unreadable:
        logger.warning(
            "%d files were unreadable, such as %r. Their rows have no label.", len(unreadable), unreadable[0]
        )
    # Without the mark, Excel reads names that are not ASCII in the wrong encoding.
    text = table.getvalue()
    write_file(out, text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace"))
    return PredictResult(predictions=str(out), **_summary(pairs, classes), unreadable=unreadable)


def as_text(cell: str) -> str:
    """The user's text, with a leading apostrophe if a spreadsheet would run it. A number such as -1 is left alone."""
    return f"'{cell}" if cell.startswith(_FORMULA) and not cell[1:].replace(".", "", 1).isdigit() else cell


def _columns(classes: Sequence[str]) -> Sequence[str]:
    return [f"p({name})" for name in classes] if {"file", "label"} & set(classes) else classes


def _open(location: str, reading: Reading) -> tuple[Iterator[_Image], int]:
    """The images, and their number if it is known, or else 0."""
    if "://" not in location and not (
        (Path(location) / "manifest.json").exists() and any(Path(location).glob("*.tar"))
    ):
        return (_Image(name, data) for name, data in read_images(location, reading)), 0
    shards = open_shards(location)
    samples = (sample for block in range(len(shards.blocks)) for sample in shards.read(block))
    return (_Image(s.key, s.data, shards.manifest.classes[s.label]) for s in samples), shards.manifest.count


def _summary(pairs: Counter[tuple[str | None, str]], classes: Sequence[str]) -> Json:
    """`pairs` counts each true class with each label. Scores need true classes that the release knows."""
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
