"""From a trained prompt to a synthetic set of any size, in fixed memory, on any number of ranks.

A *block* is the rows that a prompt draws in one call. Its labels and noise follow from the seed and its number, so it
does not matter which rank draws it, or when. A *shard* is the rows that one rank writes in one go. The ranks take as
many shards at a time as there are ranks: they share out those shards' blocks, encode and save each, and then write a
shard each. What has been saved is never drawn again.
"""

import glob
import hashlib
import logging
import secrets
import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.locks import holding
from vpntk_dist.common.machine import local_ranks
from vpntk_dist.common.monitor import Progress, phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import require_new, sync, write_bytes
from vpntk_dist.engine.drawing.set_formats import Sample, SetFormat
from vpntk_dist.engine.prompts import Prompt, SampleBlock
from vpntk_shards.manifest import Shard

logger = logging.getLogger("vpntk")
#: Labels are spread and ordered this many at a time, so that memory does not grow with the count.
STRETCH = 2**20
SHARD_ROWS = 4096
#: A joint prompt matches the mean of each class in a block, and a mean of a few rows would distort them.
CLASS_RUN = 40
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def spread_labels(proportions: Tensor, count: int, *key: object) -> Tensor:
    """Shuffled labels in these proportions, with every class present if the count allows."""
    labels = torch.repeat_interleave(_class_sizes(proportions, count))
    return labels[torch.randperm(count, generator=torch.Generator().manual_seed(seeds.derive("labels", *key)))]


def labels_in_runs(proportions: Tensor, count: int) -> Tensor:
    """The same labels in runs of one class, of up to `CLASS_RUN`. Each class's runs come at even spaces."""
    sizes = _class_sizes(proportions, count)
    places = []
    for size in filter(None, sizes.tolist()):
        runs = -(-size // CLASS_RUN)
        places.append(((torch.arange(size) * runs // size).double() + 0.5) / runs)
    return torch.repeat_interleave(sizes)[torch.cat(places).argsort(stable=True)]


def _class_sizes(proportions: Tensor, count: int) -> Tensor:
    classes = len(proportions)
    least = int(count >= classes)
    edges = (proportions.cumsum(0) / proportions.sum() * (count - least * classes)).round().long()
    return edges.diff(prepend=edges.new_zeros(1)) + least


def _spanned(rows: range, length: int) -> range:
    """Which runs of that length hold any of these rows."""
    return range(rows[0] // length, rows[-1] // length + 1)


class Sampler:
    """Draws any block of one set."""

    def __init__(
        self, prompt: Prompt, proportions: Sequence[float], count: int, seed: int, effort: float, device: torch.device
    ) -> None:
        self.prompt = prompt
        self.proportions = torch.tensor(proportions, dtype=torch.float64)
        self.count = count
        self.seed = seed
        self.effort = effort
        self.device = device
        self.block_size = prompt.block_size(device)
        self._blocks = range(-(-count // self.block_size))
        self._stretch = lru_cache(maxsize=2)(self._labels_of_stretch)

    def rows(self, block: int) -> range:
        return range(self._start(block), self._start(block + 1))

    def blocks(self, rows: range) -> range:
        """Those that hold any of these rows."""
        first = bisect_right(self._blocks, rows[0], key=self._start) - 1
        return range(first, bisect_right(self._blocks, rows[-1], key=self._start))

    def labels(self, rows: range) -> Tensor:
        parts = []
        for number in _spanned(rows, STRETCH):
            offset = number * STRETCH
            parts.append(self._stretch(offset)[max(0, rows.start - offset) : rows.stop - offset])
        return torch.cat(parts)

    def draw(self, block: int, report: Callable[..., None]) -> Tensor:
        rows = self.rows(block)
        labels = self.labels(rows).to(self.device)
        noise = seeds.noise_rows(rows, self.prompt.noise_dim, self.device, "sample", self.seed)
        seed = seeds.derive("block", self.seed, block)
        with seeds.seeded(seed, self.device), torch.enable_grad():
            return self.prompt.draw(SampleBlock(labels, noise, seed, self.effort, report)).detach()

    def _start(self, block: int) -> int:
        if self.prompt.joint:
            return self.count * block // len(self._blocks)
        return min(self.count, block * self.block_size)

    def _labels_of_stretch(self, offset: int) -> Tensor:
        count = min(STRETCH, self.count - offset)
        if self.prompt.joint:
            return labels_in_runs(self.proportions, count)
        key = (self.seed, offset) if offset else (self.seed,)
        return spread_labels(self.proportions, count, *key)


@dataclass(frozen=True)
class Written:
    """What the end of the set needs to know of a finished shard."""

    tar: Shard | None
    kept: list[Sample]


class Draft:
    """The hidden folder of an unfinished set. `key` covers all that the samples depend on."""

    def __init__(self, out: Path, key: str) -> None:
        self.out = out.resolve()
        self._prefix = f".{self.out.name}.unfinished-"
        self.folder = self.out.with_name(self._prefix + key)
        self.set = self.folder / "set"
        self._blocks = self.folder / "blocks"
        self._shards = self.folder / "shards"

    def make(self) -> None:
        for folder in (self.set, self._blocks, self._shards):
            folder.mkdir(parents=True, exist_ok=True)
        for other in self._all() - {self.folder}:
            logger.warning("%s is unfinished work with other settings. It is removed once this set is done.", other)

    def is_shared(self, ranks: Ranks) -> bool:
        """Whether every rank sees rank 0's folder."""
        sign = self.folder / ranks.broadcast(secrets.token_hex(8))
        ranks.main(sign.touch)
        return all(ranks.gather(sign.exists()))

    def save_block(self, number: int, samples: list[bytes]) -> None:
        """A block can be small and quick, so it gets a checksum in place of a wait for the disk."""
        data = msgspec.msgpack.encode(samples)
        (self._blocks / str(number)).write_bytes(hashlib.sha256(data).digest() + data)

    def block(self, number: int) -> list[bytes]:
        path = self._blocks / str(number)
        stored = path.read_bytes()
        data = stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(data).digest() != stored[:_CHECKSUM_BYTES]:
            raise OSError(f"{path} is damaged, and the same command will draw it again")
        return msgspec.msgpack.decode(data)

    def saved_blocks(self) -> set[int]:
        return _readable(self._blocks, self.block)

    def drop_block(self, number: int) -> None:
        (self._blocks / str(number)).unlink(missing_ok=True)

    def save_shard(self, number: int, written: Written) -> None:
        write_bytes(self._shards / str(number), msgspec.msgpack.encode(written))

    def shard(self, number: int) -> Written:
        return msgspec.msgpack.decode((self._shards / str(number)).read_bytes(), type=Written)

    def saved_shards(self) -> set[int]:
        return _readable(self._shards, self.shard)

    def publish(self) -> None:
        for left_by_a_kill in self.set.glob(".*.partial"):
            left_by_a_kill.unlink()
        for path in (*self.set.iterdir(), self.set):
            sync(path)
        self.set.rename(self.out)
        shutil.rmtree(self._shards)
        sync(self.out.parent)

    def remove(self) -> None:
        for folder in self._all():
            shutil.rmtree(folder, ignore_errors=True)

    def _all(self) -> set[Path]:
        return set(self.out.parent.glob(f"{glob.escape(self._prefix)}*"))


def _readable(folder: Path, read: Callable[[int], object]) -> set[int]:
    numbers = set()
    for path in folder.glob("[0-9]*"):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            read(int(path.name))
            numbers.add(int(path.name))
    return numbers


def write_set(sampler: Sampler, form: SetFormat, draft: Draft, ranks: Ranks) -> None:
    """Make what the draft lacks, and move it into place. Every rank calls this."""
    if not ranks.main(draft.folder.exists):
        ranks.main(lambda: form.require_room(draft.out, sampler.count))
    ranks.main(draft.make)
    with holding(draft.folder / "lock", ranks, f"another sample that writes {draft.out}", wait=False):
        ranks.main(lambda: require_new(draft.out))
        with seeds.repeatable():
            _Writing(sampler, form, draft, ranks).run()
    ranks.main(draft.remove)


class _Writing:
    def __init__(self, sampler: Sampler, form: SetFormat, draft: Draft, ranks: Ranks) -> None:
        self.sampler = sampler
        self.form = form
        self.draft = draft
        self.ranks = ranks
        self.shards = _spanned(range(sampler.count), SHARD_ROWS)
        self.written = ranks.main(draft.saved_shards)
        self.saved = ranks.main(draft.saved_blocks)
        self.kept_rows = form.kept_rows(sampler.labels(range(min(STRETCH, sampler.count))))
        self.is_shared = draft.is_shared(ranks)
        if not self.is_shared and ranks.is_main:
            logger.warning("Not every rank sees the folder of --out, so rank 0 writes for all. A shared one is faster.")

    def run(self) -> None:
        ranks = self.ranks
        count = self.sampler.count
        done = self._rows_done()
        if done and ranks.is_main:
            logger.info("Resuming with %s of %s samples done.", f"{done:,}", f"{count:,}")
        due = [shard for shard in self.shards if shard not in self.written]
        with ranks.progress("sample", count, "sample", done, images=1) as progress:
            for first in range(0, len(due), ranks.size):
                self._make(due[first : first + ranks.size], progress)
        ranks.main(self._finish)

    def _rows(self, shard: int) -> range:
        return range(shard * SHARD_ROWS, min(self.sampler.count, (shard + 1) * SHARD_ROWS))

    def _rows_done(self) -> int:
        in_shards = sum(len(self._rows(shard)) for shard in self.written)
        in_blocks = chain.from_iterable(map(self.sampler.rows, self.saved))
        return in_shards + sum(row // SHARD_ROWS not in self.written for row in in_blocks)

    def _make(self, shards: list[int], progress: Progress) -> None:
        blocks = {block for shard in shards for block in self.sampler.blocks(self._rows(shard))}
        self._draw(sorted(blocks - self.saved), progress)
        self.saved |= blocks
        spans_nodes = self.ranks.size > local_ranks()
        self._on_disk(self._write, shards, one_writer=self.form.has_one_writer and spans_nodes)
        self.written.update(shards)
        spent = [block for block in blocks if self.written.issuperset(_spanned(self.sampler.rows(block), SHARD_ROWS))]
        self._on_disk(self.draft.drop_block, sorted(spent))
        self.saved.difference_update(spent)

    def _on_disk(self, work: Callable[[int], None], numbers: list[int], one_writer: bool = False) -> None:
        """Share out some work in the draft. Rank 0 comes last, since it draws first and ends the set."""
        ranks = self.ranks
        if one_writer or not self.is_shared:
            mine = numbers if ranks.is_main else []
        else:
            mine = numbers[ranks.size - 1 - ranks.rank :: ranks.size]
        with phase("writing"):
            ranks.each(lambda: list(map(work, mine)))

    def _draw(self, blocks: list[int], progress: Progress) -> None:
        """Ranks that share the folder do not wait for each other until all these blocks are saved."""
        mine = self._encoded(blocks, progress)
        if self.is_shared:
            self.ranks.each(lambda: list(map(self._save, mine)))
        else:
            self.ranks.funnel(mine, self._save)

    def _save(self, numbered: tuple[int, list[bytes]]) -> None:
        with phase("writing"):
            self.draft.save_block(*numbered)

    def _encoded(self, blocks: list[int], progress: Progress) -> Iterator[tuple[int, list[bytes]]]:
        """This rank's share of the blocks. Its own pace stands for that of all ranks."""
        mine = blocks[self.ranks.rank :: self.ranks.size]
        before = progress.done
        rows = sum(len(self.sampler.rows(block)) for block in blocks)

        def report(place: int, share: float, samples: Tensor | None = None, **figures: Tensor | float) -> None:
            progress.update(before + rows * (place + share) / len(mine) - progress.done, samples, **figures)

        for place, block in enumerate(mine):
            output = self.sampler.draw(block, partial(report, place))
            with phase("writing"):
                encoded = self.form.encode(output)
            report(place, 1, output if self.sampler.prompt.output == "images" else None)
            yield block, encoded

    def _write(self, shard: int) -> None:
        rows = self._rows(shard)
        labels = self.sampler.labels(rows).tolist()
        kept = []

        def samples() -> Iterator[Sample]:
            for block in self.sampler.blocks(rows):
                for row, data in zip(self.sampler.rows(block), self.draft.block(block), strict=True):
                    if row in rows:
                        sample = Sample(data, labels[row - rows.start])
                        if row in self.kept_rows:
                            kept.append(sample)
                        yield sample

        tar = self.form.write(self.draft.set, shard, rows, samples())
        self.draft.save_shard(shard, Written(tar, kept))

    def _finish(self) -> None:
        with phase("writing"):
            written = [self.draft.shard(shard) for shard in self.shards]
            tars = [shard.tar for shard in written if shard.tar]
            self.form.finish(self.draft.set, tars, [sample for shard in written for sample in shard.kept])
            self.draft.publish()
