"""`sample`: from a trained prompt to a synthetic set."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vpntk_dist.api import command
from vpntk_dist.api.sample import SampleResult, SampleSettings
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import new_folder, require_new, write_bytes, write_json
from vpntk_dist.embedding.release import parse_description
from vpntk_dist.privacy.statement import write_statement
from vpntk_dist.synthesis.draws import CHUNK, noise_rows
from vpntk_dist.synthesis.features_file import FeatureSet
from vpntk_dist.synthesis.model import Model
from vpntk_dist.synthesis.prompts import FeaturePrompt, Prompt
from vpntk_shards import write_folders, write_shards

FOLDERS = "folders.json"
PREVIEW, PREVIEW_CLASSES, PREVIEW_COLUMNS = "preview.png", 32, 12


@command(SampleSettings)
def sample(settings: SampleSettings) -> SampleResult:
    """Write synthetic samples, with the classes in their noisy proportions. It spends no privacy.

    With the same seed they repeat, on any number of ranks. Only a latent prompt needs its generator again.
    """
    ranks, out, count, seed, format = Ranks.join(), Path(settings.out), settings.count, settings.seed, settings.format
    ranks.main(lambda: require_new(out))
    source = ranks.each(lambda: Model.load(settings.model))
    prompt = source.prompt.to(ranks.device)
    if isinstance(prompt, FeaturePrompt) and format == "folders":
        raise UserError("This model yields feature vectors, which have no class folders. Leave --format out.")
    ranks.each(lambda: prompt.attach(settings.generator, ranks.device))
    ranks.agree([source.description, count, seed])
    labels = spread_labels(torch.tensor(source.description["proportions"], dtype=torch.float64), count, seed)
    chunks = generate(prompt, labels, seed, ranks)

    def write() -> None:
        try:
            if ranks.is_main:
                _write(source, chunks, labels, out, format)
        finally:  # Every rank takes part in every round, also when rank 0 cannot write.
            for _ in chunks if ranks.size > 1 else ():
                pass

    ranks.each(write)
    return SampleResult(synthetic=str(out), output=prompt.output, count=count)


def spread_labels(proportions: Tensor, count: int, seed: int) -> Tensor:
    """Shuffled labels in these proportions, with every class present if the count allows."""
    classes = len(proportions)
    least = int(count >= classes)
    edges = (proportions.cumsum(0) / proportions.sum() * (count - least * classes)).round().long()
    labels = torch.repeat_interleave(edges.diff(prepend=edges.new_zeros(1)) + least)
    return labels[torch.randperm(count, generator=torch.Generator().manual_seed(seeds.derive("labels", seed)))]


def generate(prompt: Prompt, labels: Tensor, seed: int, ranks: Ranks) -> Iterator[Tensor]:
    """The samples in order, as CPU tensors: features [n, d], or uint8 images [n, size, size, 3]. Ranks take turns."""
    rows = min(16 * CHUNK, prompt.micro_batch(ranks.device))
    pieces = [range(start, min(start + rows, len(labels))) for start in range(0, len(labels), rows)]

    def make(piece: range) -> Tensor:
        noise = noise_rows(piece, prompt.noise_dim, ranks.device, "sample", seed)
        with torch.no_grad():
            output = prompt(labels[piece.start : piece.stop].to(ranks.device), noise)
        if prompt.output == "images":
            output = output.clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1).contiguous()
        return output.cpu()

    with ranks.progress("sample", len(labels), "sample") as bar:
        for first in range(0, len(pieces), ranks.size):
            for share in ranks.gather([make(piece) for piece in pieces[first + ranks.rank :][:1]]):
                for chunk in share:
                    bar.update(len(chunk))
                    yield chunk


def _write(model: Model, chunks: Iterator[Tensor], labels: Tensor, out: Path, format: str) -> None:
    release = model.description["release"]
    _, _, classes = parse_description(release, out)
    shown: list[list[np.ndarray]] = [[] for _ in classes[:PREVIEW_CLASSES]]

    def images() -> Iterator[tuple[np.ndarray, int]]:
        for image, label in zip((image for chunk in chunks for image in chunk.numpy()), labels.tolist(), strict=True):
            if label < len(shown) and len(shown[label]) < PREVIEW_COLUMNS:
                shown[label].append(image.copy())
            yield image, label

    with new_folder(out) as folder:
        if isinstance(model.prompt, FeaturePrompt):
            FeatureSet(torch.cat(list(chunks)), labels, model.prompt.centre.cpu(), release).save(folder)
        else:
            if format == "shards":
                write_shards(images(), folder, classes, extra={"release": release})
            else:
                write_folders(images(), folder, classes)
                write_json(
                    folder / FOLDERS,
                    "synthetic folders",
                    {"classes": classes, "count": len(labels), "release": release},
                )
            sheet(shown, release["size"]).save(folder / PREVIEW)
        write_statement(folder, release, model.prompt.output, model.description.get("holds_public_images", False))


def sheet(rows: list[list[np.ndarray]], size: int) -> Image.Image:
    """Rows of images on white. Small images are enlarged to about 64 px without smoothing."""
    side = size * max(1, 64 // size)
    canvas = Image.new("RGB", (max(1, *map(len, rows)) * (side + 2), len(rows) * (side + 2)), "white")
    for top, row in enumerate(rows):
        for left, pixels in enumerate(row):
            image = Image.fromarray(pixels).resize((side, side), Image.Resampling.NEAREST)
            canvas.paste(image, (left * (side + 2) + 1, top * (side + 2) + 1))
    return canvas
