"""One round of the private pass: every unit exactly once, into float64 sums, with one all-reduce."""

import math
import secrets
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.common.errors import SharedError
from vpntk_dist.common.monitor import phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.releasing.reader import Batch, Reader
from vpntk_dist.engine.releasing.scratch import free_bytes, read_checked, write_checked
from vpntk_dist.release.recipe import ViewSpec
from vpntk_shards import share_blocks

#: How often a rank saves its partial sums.
SAVE_SECONDS = 20.0


@dataclass(frozen=True)
class RoundSums:
    """Exact, and so private."""

    #: By view, on the CPU, with each view's scale included.
    sums: Tensors
    unreadable: int


class Tally:
    """The sums and the evidence of what went into them, in one flat tensor, so that they travel together."""

    def __init__(self, feature_map: FeatureMap, specs: Sequence[ViewSpec], blocks: int) -> None:
        shapes = {spec.name: (feature_map.groups(spec), feature_map.views[spec.name].dim) for spec in specs}
        sizes = [blocks, 1, 1, *map(math.prod, shapes.values())]
        self.flat = torch.zeros(sum(sizes), dtype=torch.float64, device=feature_map.compute.device)
        self.visits, self.seen, self.usable, *sums = self.flat.split(sizes)
        self.sums = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), sums, strict=True)}

    def add(self, sums: Tensors, batch: Batch) -> None:
        for name, total in self.sums.items():
            total += sums[name]
        self.seen += batch.count
        self.usable += batch.usable.sum()

    def visit(self, blocks: Sequence[int]) -> None:
        places = torch.tensor(blocks).to(self.flat.device, non_blocking=True)
        self.visits.index_add_(0, places, self.visits.new_ones(len(blocks)))


def unit_weights(batch: Batch, unit: str) -> Tensor:
    """1 for an image, or 1/n for each of a person's n images, rounded down so that a person's weights never pass 1."""
    if unit == "image":
        return batch.usable.float()
    images = batch.person_images.clamp_min(1)
    weights = 1 / images.float()
    return torch.where(weights.double() * images > 1, weights.nextafter(weights * 0), weights) * batch.usable


def own_blocks(reader: Reader, ranks: Ranks) -> Sequence[int]:
    """A rank has the same blocks in every round, so that it finds their rows in its own memory."""
    if (blocks := reader.cache.own_blocks) is None:
        blocks = share_blocks(reader.shards, ranks.size)[ranks.rank]
        reader.cache.own(blocks, [reader.shards.blocks[block].count for block in blocks])
    return blocks


def sum_round(reader: Reader, round: int, unit: str, ranks: Ranks, partials: Path | None = None) -> RoundSums:
    """Sum one round's views over all ranks.

    With `partials`, progress is saved in that folder and resumed from it, by any number of ranks. The caller gives
    each manifest, configuration and earlier noise a folder of its own.
    """
    shards = reader.shards
    specs = reader.feature_map.recipe.views_of(round)
    tally = Tally(reader.feature_map, specs, len(shards.blocks))
    blocks = own_blocks(reader, ranks)
    earlier = None
    if partials is not None:
        earlier = _merged(partials, tally) if ranks.is_main else None
        visited = [] if earlier is None else earlier[: len(tally.visits)].nonzero()[:, 0].tolist()
        if done := set(ranks.broadcast(visited)):
            blocks = [block for block in blocks if block not in done]
    ranks.each(lambda: _accumulate(reader, round, blocks, unit, tally, ranks, partials))
    if earlier is not None:
        tally.flat += earlier
    ranks.sum(tally.flat)
    if not (tally.visits == 1).all() or tally.seen.item() != shards.manifest.count:
        raise SharedError("Not every image was read exactly once, so nothing is released. Pack the shards again.")
    sums = {spec.name: tally.sums[spec.name].cpu() * spec.scale for spec in specs}
    return RoundSums(sums, int(tally.seen - tally.usable))


def _accumulate(
    reader: Reader, round: int, blocks: Sequence[int], unit: str, tally: Tally, ranks: Ranks, partials: Path | None
) -> None:
    feature_map = reader.feature_map
    specs = feature_map.recipe.views_of(round)
    names = signal_names(specs)
    runs: Iterable[tuple[Sequence[int], Iterable[Batch]]]
    if round:
        runs = reader.recall(blocks, names, feature_map.is_unbatched(specs))
    else:
        runs = (([block], batches) for block, batches in reader.read(blocks, names))
    file = f"{secrets.token_hex(8)}.safetensors"
    saved = time.monotonic()
    # Ranks have equal shares, so rank 0's pace stands for all of them.
    left = reader.shards.manifest.count * len(blocks) // max(1, len(own_blocks(reader, ranks)))
    with ranks.progress(f"embed, round {round + 1}", left, "image", images=1) as progress:
        for run, batches in runs:
            for batch in batches:
                tally.add(feature_map.wide_sums(specs, batch.signals, batch.labels, unit_weights(batch, unit)), batch)
                progress.update(min(batch.count * ranks.size, left - progress.done))
            tally.visit(run)
            if partials is not None and time.monotonic() - saved >= SAVE_SECONDS:
                _save(partials / file, tally, reader.cache.reserve)
                saved = time.monotonic()


def _save(file: Path, tally: Tally, reserve: int) -> None:
    """Partial sums only save time, so a full disk goes without them."""
    with phase("writing"), suppress(OSError):
        if free_bytes(file) - tally.flat.nbytes >= reserve // 2:
            write_checked(file, {"tally": tally.flat})


def _merged(partials: Path, like: Tally) -> Tensor | None:
    """The total of the saved tallies. One that is damaged, or shares a block with those before it, is left out."""
    total = None
    blocks = len(like.visits)
    for tensors in filter(None, map(read_checked, sorted(partials.glob("*.safetensors")))):
        saved = tensors["tally"].to(like.flat.device)
        if total is None:
            total = saved
        elif not (saved[:blocks] * total[:blocks]).any():
            total += saved
    return total
