"""From a trained prompt to a synthetic set of any size, in fixed memory, on any number of ranks.

A *block* is the rows that a prompt draws in one call. Its labels and noise follow from the seed and its number, so it
does not matter which rank draws it, or when. A *shard* is the rows that one rank writes in one go. The ranks take as
many shards at a time as there are ranks: they share out the blocks that those shards take their rows from, encode and
save each, and then write a shard each. What has been saved is never drawn again.

A joint prompt draws runs of one class. Its rows are mixed on their way from the saved blocks into the shards.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, groupby

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.launcher import local_ranks
from vpntk_dist.common.locks import holding
from vpntk_dist.common.monitor import Progress, phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import require_new
from vpntk_dist.engine.drawing.draft import Draft
from vpntk_dist.engine.drawing.labels import class_sizes, labels_in_runs, shuffled, spread_labels
from vpntk_dist.engine.drawing.set_formats import Sample, SetFormat
from vpntk_dist.engine.prompts import Prompt, SampleBlock
from vpntk_dist.engine.resampling import resize

logger = logging.getLogger("vpntk")
#: Labels are spread, and rows are mixed, this many at a time, so that memory does not grow with the count.
STRETCH = 2**20
SHARD_ROWS = 4096


def _spanned(rows: range, length: int) -> range:
    """Which runs of that length hold any of these rows."""
    return range(rows[0] // length, rows[-1] // length + 1)


class Sampler:
    """Draws any block of one set. Its rows are numbered as they are drawn, unless they are said to be stored."""

    def __init__(
        self,
        prompt: Prompt,
        proportions: Sequence[float],
        count: int,
        seed: int,
        effort: float,
        device: torch.device,
        size: int | None = None,
    ) -> None:
        """With `size`, larger images are reduced to that side."""
        self.prompt = prompt
        self.proportions = torch.tensor(proportions, dtype=torch.float64)
        self.count = count
        self.seed = seed
        self.effort = effort
        self.device = device
        self.size = size
        # All blocks have one size, so that a GPU compiles once. The last is padded, by as little as can be.
        blocks = -(-count // prompt.block_size(device))
        self.block_size = -(-count // blocks)
        self._stretch = lru_cache(maxsize=2)(self._labels_and_sources)

    def rows(self, block: int) -> range:
        return range(block * self.block_size, min(self.count, (block + 1) * self.block_size))

    def class_sizes(self) -> Tensor:
        lengths = (min(STRETCH, self.count - offset) for offset in range(0, self.count, STRETCH))
        return torch.stack([class_sizes(self.proportions, length) for length in lengths]).sum(0)

    def labels(self, rows: range) -> Tensor:
        return torch.cat([labels[part] for labels, _, part in self._parts(rows)])

    def sources(self, stored: range) -> Tensor:
        """The drawn rows that are stored at these places."""
        return torch.cat([sources[part] for _, sources, part in self._parts(stored)])

    def stored_labels(self, stored: range) -> Tensor:
        return torch.cat([labels[sources[part] % STRETCH] for labels, sources, part in self._parts(stored)])

    def destination(self, block: int) -> range:
        """The places among which a block's rows are stored."""
        if not self.prompt.joint:
            return self.rows(block)
        stretches = _spanned(self.rows(block), STRETCH)
        return range(stretches.start * STRETCH, min(self.count, stretches.stop * STRETCH))

    def draw(self, block: int, report: Callable[..., None]) -> Tensor:
        rows = self.rows(block)
        labels = self.labels(rows).to(self.device)
        labels = torch.cat([labels, labels[-1].expand(self.block_size - len(rows))])
        padded = range(rows.start, rows.start + self.block_size)
        noise = seeds.noise_rows(padded, self.prompt.noise_dim, self.device, "sample", self.seed)
        seed = seeds.derive("block", self.seed, block)
        with seeds.seeded(seed, self.device), torch.enable_grad():
            output = self.prompt.draw(SampleBlock(labels, noise, seed, self.effort, report, self.count))
        output = output.detach()[: len(rows)]
        return resize(output, self.size) if self.size else output

    def _parts(self, rows: range) -> Iterator[tuple[Tensor, Tensor, slice]]:
        """For each stretch that holds any of these rows: its labels, its sources, and where the rows lie in it."""
        for number in _spanned(rows, STRETCH):
            offset = number * STRETCH
            labels, sources = self._stretch(offset)
            yield labels, sources, slice(max(0, rows.start - offset), rows.stop - offset)

    def _labels_and_sources(self, offset: int) -> tuple[Tensor, Tensor]:
        count = min(STRETCH, self.count - offset)
        key = (self.seed, offset) if offset else (self.seed,)
        if self.prompt.joint:
            return labels_in_runs(self.proportions, count), offset + shuffled(count, "mix", *key)
        return spread_labels(self.proportions, count, *key), offset + torch.arange(count)


def write_set(sampler: Sampler, form: SetFormat, draft: Draft, ranks: Ranks) -> None:
    """Make what the draft lacks, and move it into place. Every rank calls this."""
    if not ranks.main(draft.folder.exists):
        ranks.main(lambda: form.require_room(draft.out))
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
        self.saved = ranks.main(lambda: draft.saved_blocks(lambda block: len(sampler.rows(block))))
        self.kept_rows = form.kept_rows(sampler.stored_labels(range(min(STRETCH, sampler.count))))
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
        self._on_disk(self.draft.check_shard, list(self.shards), self._has_one_writer)
        ranks.main(self._finish)

    @property
    def _has_one_writer(self) -> bool:
        return self.form.has_one_writer and self.ranks.size > local_ranks()

    def _rows(self, shard: int) -> range:
        return range(shard * SHARD_ROWS, min(self.sampler.count, (shard + 1) * SHARD_ROWS))

    def _rows_done(self) -> int:
        in_shards = sum(len(self._rows(shard)) for shard in self.written)
        in_blocks = chain.from_iterable(map(self.sampler.rows, self.saved))
        return in_shards + sum(row // SHARD_ROWS not in self.written for row in in_blocks)

    def _make(self, shards: list[int], progress: Progress) -> None:
        sampler = self.sampler
        sources = torch.cat([sampler.sources(self._rows(shard)) for shard in shards])
        blocks = set((sources // sampler.block_size).tolist())
        self._draw(sorted(blocks - self.saved), progress)
        self.saved |= blocks
        self._on_disk(self._write, shards, self._has_one_writer)
        self.written.update(shards)
        if len(self.written) == len(self.shards):  # The last blocks stay, in case a shard must be written again.
            return
        spent = [one for one in self.saved if self.written.issuperset(_spanned(sampler.destination(one), SHARD_ROWS))]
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
        size = self.sampler.block_size
        kept = []

        def saved() -> Iterator[bytes]:
            for block, sources in groupby(self.sampler.sources(rows).tolist(), lambda source: source // size):
                yield from self.draft.block(block, (source % size for source in sources))

        def samples() -> Iterator[Sample]:
            for row, data, label in zip(rows, saved(), self.sampler.stored_labels(rows).tolist(), strict=True):
                if row in self.kept_rows:
                    kept.append(Sample(data, label))
                yield Sample(data, label)

        tar, pieces = self.form.write(self.draft.set, shard, rows, samples())
        self.draft.save_shard(shard, tar, kept, pieces)

    def _finish(self) -> None:
        with phase("writing"):
            tars = []
            kept = []
            for written in map(self.draft.shard, self.shards):
                tars += [written.tar] if written.tar else []
                kept += written.kept
            self.form.finish(self.draft.set, tars, kept)
            self.draft.publish()
