"""From a trained prompt to samples, and from samples to the files of a synthetic set."""

import logging
import shutil
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, new_folder, write_json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.draws import CHUNK, noise_rows
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.features_file import describe_extractor, write_features
from vpntk_dist.engine.model import Model
from vpntk_dist.engine.prompts import FeaturePrompt, Prompt
from vpntk_dist.privacy.statement import write_statement
from vpntk_dist.release.recipe import Recipe
from vpntk_dist.release.release import parse_description
from vpntk_shards import write_folders, write_shards

logger = logging.getLogger("vpntk")
#: Labels are spread and shuffled this many at a time, so that memory does not grow with the count.
_STRETCH = 2**20
FOLDERS = "folders.json"
PREVIEW, PREVIEW_CLASSES, PREVIEW_COLUMNS = "preview.png", 32, 12


def require_room(model: Path, out: Path, count: int) -> None:
    """Refuse a count of this model's samples that the disk of `out` cannot hold."""
    require_room_for(Model.load(model), out, count)


def require_room_for(model: Model, out: Path, count: int) -> None:
    release = model.description["release"]
    if isinstance(model.prompt, FeaturePrompt):
        each = 8 + 4 * len(model.prompt.centre)
    else:  # A tar's headers and padding, and a PNG of about half the pixels' bytes.
        each = 2048 + release.get("channels", 3) * release["size"] ** 2 // 2
    free = shutil.disk_usage(next(path for path in (out.resolve(), *out.resolve().parents) if path.exists())).free
    if count * each > free:
        raise UserError(
            f"{count:,} samples take about {count * each / 1e9:,.1f} GB, and the disk has {free / 1e9:,.1f} GB free. "
            "Lower --count."
        )


def spread_labels(proportions: Tensor, count: int, *key: object) -> Tensor:
    """Shuffled labels in these proportions, with every class present if the count allows."""
    classes = len(proportions)
    least = int(count >= classes)
    edges = (proportions.cumsum(0) / proportions.sum() * (count - least * classes)).round().long()
    labels = torch.repeat_interleave(edges.diff(prepend=edges.new_zeros(1)) + least)
    return labels[torch.randperm(count, generator=torch.Generator().manual_seed(seeds.derive("labels", *key)))]


def generate(
    prompt: Prompt, proportions: Tensor, count: int, seed: int, ranks: Ranks
) -> Iterator[tuple[Tensor, Tensor]]:
    """The samples and their labels in order, on the CPU: features [n, d], or uint8 images [n, size, size, 1 or 3].

    Ranks take turns.
    """
    rows = min(16 * CHUNK, prompt.micro_batch(ranks.device))

    def make(start: int, labels: Tensor) -> tuple[Tensor, Tensor]:
        noise = noise_rows(range(start, start + len(labels)), prompt.noise_dim, ranks.device, "sample", seed)
        with torch.no_grad():
            output = prompt(labels.to(ranks.device), noise)
        if prompt.output == "images":
            output = output.clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1).contiguous()
        return output.cpu(), labels.clone()

    with ranks.progress("sample", count, "sample") as bar:
        for offset in range(0, count, _STRETCH):
            labels = spread_labels(proportions, min(_STRETCH, count - offset), seed, *[offset] * bool(offset))
            for first in range(0, len(labels), rows * ranks.size):
                start = first + rows * ranks.rank
                mine = [make(offset + start, labels[start : start + rows])] if start < len(labels) else []
                for chunk in chain.from_iterable(ranks.gather(mine)):
                    bar.update(len(chunk[1]))
                    yield chunk


def write_samples(model: Model, chunks: Iterator[tuple[Tensor, Tensor]], count: int, out: Path, format: str) -> None:
    release = model.description["release"]
    recipe, _, classes = parse_description(release, out)
    shown: list[list[np.ndarray]] = [[] for _ in classes[:PREVIEW_CLASSES]]

    def images() -> Iterator[tuple[np.ndarray, int]]:
        for pixels, labels in chunks:
            if recipe.channels == 1:
                pixels = pixels.float().mean(3, keepdim=True).round().byte()
            for image, label in zip(pixels.numpy(), labels.tolist(), strict=True):
                if label < len(shown) and len(shown[label]) < PREVIEW_COLUMNS:
                    shown[label].append(np.repeat(image, 3 // image.shape[2], 2))
                yield image, label

    with new_folder(out) as folder:
        if isinstance(model.prompt, FeaturePrompt):
            write_features(folder, chunks, count, model.prompt.centre.cpu(), release, _extractor(model, recipe))
        else:
            if format == "shards":
                write_shards(images(), folder, classes, extra={"release": release}, grey=recipe.channels == 1)
            else:
                write_folders(images(), folder, classes)
                write_json(
                    folder / FOLDERS, "synthetic folders", {"classes": classes, "count": count, "release": release}
                )
            sheet(shown, release["size"]).save(folder / PREVIEW)
        write_statement(folder, release, model.prompt.output, _holds_public_images(model))


def _holds_public_images(model: Model) -> bool:
    """A model of format 1 does not say where its bank came from, so any painter with one may."""
    unsaid = model.description["prompt"] == "painter" and model.prompt.config["bank"] > 0
    return bool(model.description.get("holds_public_images", unsaid))


def _extractor(model: Model, recipe: Recipe) -> Json | None:
    """How the extractor is fed. A model of format 1 does not say, so its weights are asked."""
    if "extractor" in model.description:
        return model.description["extractor"]
    try:
        return describe_extractor(
            FeatureMap(recipe, 1, Compute(torch.device("cpu"))).extractor, model.description["release"]
        )
    except UserError:
        logger.warning("The extractor is not at hand, so features.json lacks its mean and deviation. Fit again.")
        return None


def sheet(rows: list[list[np.ndarray]], size: int) -> Image.Image:
    """Rows of images on white. Small images are enlarged to about 64 px without smoothing."""
    side = size * max(1, 64 // size)
    canvas = Image.new("RGB", (max(1, *map(len, rows)) * (side + 2), len(rows) * (side + 2)), "white")
    for top, row in enumerate(rows):
        for left, pixels in enumerate(row):
            image = Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)
            canvas.paste(image, (left * (side + 2) + 1, top * (side + 2) + 1))
    return canvas
