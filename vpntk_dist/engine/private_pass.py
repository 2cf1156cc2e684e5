"""One round of the private pass: every unit exactly once, into float64 sums, with one all-reduce."""

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.common.errors import SharedError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.reader import Batch, Reader
from vpntk_dist.release.recipe import ViewSpec
from vpntk_shards import plan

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


def unit_weights(batch: Batch, unit: str) -> Tensor:
    """1 for an image, or 1/n for each of a person's n images, rounded down so that a person's weights never pass 1."""
    if unit == "image":
        return batch.usable.float()
    images = batch.person_images.clamp_min(1)
    weights = 1 / images.float()
    return torch.where(weights.double() * images > 1, weights.nextafter(weights * 0), weights) * batch.usable


def sum_round(reader: Reader, round: int, unit: str, ranks: Ranks, partials: Path | None = None) -> RoundSums:
    """Sum one round's views over all ranks.

    With `partials`, progress is saved in that folder and resumed from it, by any number of ranks. The caller gives
    each manifest, configuration and earlier noise a folder of its own.
    """
    shards, feature_map = reader.shards, reader.feature_map
    specs = feature_map.recipe.views_of(round)
    tally, earlier = Tally(feature_map, specs, len(shards.blocks)), None
    done: list[int] = []
    if partials is not None:
        earlier = ranks.each(lambda: _merged(partials, tally) if ranks.is_main else None)
        done = ranks.gather([] if earlier is None else earlier[: len(tally.visits)].nonzero()[:, 0].tolist())[0]
    mine = plan(shards, ranks.size, set(done))[ranks.rank]
    ranks.each(lambda: _accumulate(reader, specs, mine, unit, tally, ranks, partials))
    if earlier is not None:
        tally.flat += earlier
    ranks.sum(tally.flat)
    if not (tally.visits == 1).all() or tally.seen.item() != shards.manifest.count:
        raise SharedError("Not every image was read exactly once, so nothing is released. Pack the shards again.")
    sums = {spec.name: tally.sums[spec.name].cpu() * spec.scale for spec in specs}
    return RoundSums(sums, int(tally.seen - tally.usable))


def _accumulate(
    reader: Reader,
    specs: Sequence[ViewSpec],
    blocks: Sequence[int],
    unit: str,
    tally: Tally,
    ranks: Ranks,
    partials: Path | None,
) -> None:
    name, saved = f"{secrets.token_hex(8)}.safetensors", time.monotonic()
    with ranks.progress("embed", sum(reader.shards.blocks[block].count for block in blocks), "image") as bar:
        bar.leave = False
        for block, batches in reader.read(blocks, signal_names(specs)):
            for batch in batches:
                sums = reader.feature_map.sums(specs, batch.signals, batch.labels, unit_weights(batch, unit))
                for view, total in tally.sums.items():
                    total += sums[view]
                tally.seen += batch.count
                tally.usable += batch.usable.sum()
                bar.update(batch.count)
            tally.visits[block] += 1
            if partials is not None and time.monotonic() - saved >= SAVE_SECONDS:
                partials.mkdir(0o700, exist_ok=True)
                write_tensors(partials / name, {"tally": tally.flat})
                saved = time.monotonic()


def _merged(partials: Path, like: Tally) -> Tensor | None:
    """The total of the saved tallies. One that shares a block with those before it is left out."""
    total, blocks = None, len(like.visits)
    for file in sorted(partials.glob("[!.]*.safetensors")):
        saved = read_tensors(file)["tally"].to(like.flat.device)
        if total is None:
            total = saved
        elif not (saved[:blocks] * total[:blocks]).any():
            total += saved
    return total
