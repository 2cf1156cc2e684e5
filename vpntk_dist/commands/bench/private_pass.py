"""The private pass beside the usual way to write it, and beside its own two halves alone."""

import io
import math
import mmap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from vpntk_dist.commands.bench.kernel import eager_ntk, rate
from vpntk_dist.common.machine import cores_per_rank
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.ntk import Ntk
from vpntk_dist.engine.releasing.decoding import decode_blocks, default_workers
from vpntk_dist.engine.releasing.private_pass import sum_round
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.weights import Weights
from vpntk_shards import ShardSet, pack, share_blocks

_DISTINCT = 256
_WIDTH = 178
_HEIGHT = 218
#: The batches that each of the usual loader's workers has under way, as PyTorch's default has it.
_PREFETCH = 2


def made_up_shards(folder: Path, count: int, seed: int = 0) -> Path:
    """JPEGs with the dimensions of CelebA's and about their bytes: smooth colours with a little grain."""
    rng = np.random.default_rng(seed)
    for name in "ab":
        (folder / "images" / name).mkdir(parents=True)
    for number in range(min(count, _DISTINCT)):
        smooth = Image.fromarray(rng.integers(24, 232, (14, 11, 3), np.uint8)).resize((_WIDTH, _HEIGHT))
        pixels = np.asarray(smooth) + rng.integers(-5, 6, (_HEIGHT, _WIDTH, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=75)
    for number in range(count):
        (folder / "images" / "ab"[number % 2] / f"{number}.jpg").hardlink_to(folder / f"{number % _DISTINCT}.jpg")
    pack(folder / "images", folder / "shards", classes=["a", "b"], keep_links=True)
    return folder / "shards"


def pass_rates(
    shards: ShardSet, feature_map: FeatureMap, weights: Weights, ranks: Ranks, rounds: int
) -> dict[str, float]:
    """Images a second over all ranks: medians of `rounds`, in which the four take turns, after one to warm up."""
    reader = Reader(shards, feature_map)
    size = feature_map.recipe.size
    device = ranks.device
    mine = share_blocks(shards, ranks.size)[ranks.rank]
    count = sum(shards.blocks[block].count for block in mine)
    # The usual way is slow, so it gets a quarter of the blocks. Its files are already in memory.
    usual = _Usual(shards, mine[: math.ceil(len(mine) / 4)], feature_map, weights)
    images = torch.rand(reader.batch_size, 3, size, size, device=device).contiguous(memory_format=torch.channels_last)

    def timed(work: Callable[[], object], items: int) -> float:
        ranks.gather(None)
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return sum(ranks.gather(items)) / max(ranks.gather(time.perf_counter() - start))

    def decode() -> None:
        for _ in decode_blocks(shards, mine, size, default_workers(device), device.type == "cuda"):
            pass

    @torch.no_grad()
    def extract() -> float:
        return rate(lambda: feature_map.extract(images, (POOLED,)), len(images), min(2.0, count / 128))

    measures = {
        "vpntk": lambda: timed(lambda: sum_round(reader, 0, "image", ranks), count),
        "usual": lambda: timed(usual.run, len(usual.samples)),
        "decode_alone": lambda: timed(decode, count),
        "extractor_alone": lambda: sum(ranks.gather(extract())),
    }
    samples = [{name: measure() for name, measure in measures.items()} for _ in range(rounds + 1)]
    return {name: float(np.median([sample[name] for sample in samples[1:]])) for name in measures}


@dataclass(frozen=True)
class _Loaded:
    """A batch in memory that the workers got by forking. A tensor would cross through /dev/shm, which may be small."""

    slots: ClassVar[Tensor]
    slot: int
    labels: list[int]

    def images(self) -> Tensor:
        return self.slots[self.slot, : len(self.labels)]

    def pin_memory(self) -> tuple[Tensor, list[int]]:
        """The loader calls this in its own thread."""
        return self.images().pin_memory(), self.labels


class _Usual(Dataset):
    """A PIL loader on all cores, the extractor as loaded in fp32, and the eager closed form."""

    def __init__(self, shards: ShardSet, blocks: Sequence[int], feature_map: FeatureMap, weights: Weights) -> None:
        import timm

        self.samples = [sample for block in blocks for sample in shards.read(block)]
        self.feature_map = feature_map
        self.device = feature_map.compute.device
        self.rows = 256 if self.device.type == "cuda" else 16
        self.workers = cores_per_rank()
        size = feature_map.recipe.size
        # A slot for each batch that is under way, and one for the batch in use.
        shape = (_PREFETCH * self.workers + 1, self.rows, 3, size, size)
        memory = mmap.mmap(-1, math.prod(shape) * torch.float32.itemsize)
        self.slots = torch.frombuffer(memory, dtype=torch.float32).view(shape)
        self.model = timm.create_model(f"local-dir:{weights.folder}", pretrained=True, num_classes=0)
        self.model.eval().to(self.device)
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.ToTensor(), normalise]
        self.transform = transforms.Compose(steps)

    def __len__(self) -> int:
        return math.ceil(len(self.samples) / self.rows)

    def __getitem__(self, batch: int) -> _Loaded:
        samples = self.samples[batch * self.rows : (batch + 1) * self.rows]
        loaded = _Loaded(batch % len(self.slots), [sample.label for sample in samples])
        images = [self.transform(Image.open(io.BytesIO(sample.data)).convert("RGB")) for sample in samples]
        torch.stack(images, out=loaded.images())
        return loaded

    @torch.no_grad()
    def run(self) -> Tensor:
        view = self.feature_map.views["ntk"]
        assert isinstance(view, Ntk)
        closed = eager_ntk(view.network.to(self.device), self.feature_map.classes)
        total = torch.zeros(self.feature_map.classes, view.dim, device=self.device)
        pinned = self.device.type == "cuda"
        _Loaded.slots = self.slots
        loader = DataLoader(
            self,
            None,
            num_workers=self.workers,
            pin_memory=pinned,
            prefetch_factor=_PREFETCH,
            multiprocessing_context="fork",
        )
        for loaded in loader:
            images, classes = loaded if pinned else (loaded.images(), loaded.labels)
            labels = torch.tensor(classes)
            features = view.scaled(self.model(images.to(self.device, non_blocking=True))) * view.width**0.5
            total += closed(
                features, labels.to(self.device), features.new_ones(len(labels)), int(labels.bincount().max())
            )
        return total
