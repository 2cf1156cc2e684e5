"""Opening a set of shards, sharing its blocks out among ranks, and reading them."""

import hashlib
import heapq
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from .errors import ShardError
from .limits import check_file_size
from .manifest import MANIFEST, PERSON_IMAGES, PERSON_IMAGES_TYPE, RESTORE, Block, Manifest, parse_manifest
from .store import Store
from .tars import Sample
from .threads import ALONE
from .webdatasets import Labels, check_copies, parse_block, scan_tar


class ShardSet:
    """Shards with a checked manifest. It can be pickled, and used after a fork.

    `location` and `is_local` describe the manifest's folder. Indexed tars may lie elsewhere.
    """

    def __init__(self, location: str, manifest: Manifest) -> None:
        self.location = location
        self.is_local = Store(location).is_local
        self.manifest = manifest
        self.blocks: Sequence[Block] = tuple(manifest.blocks())
        self._tars = Store(manifest.tars or location)
        self._tar_of_block = [shard.name for shard in manifest.shards for _ in shard.blocks]
        self._first_of_block = [0, *accumulate(block.count for block in self.blocks)]
        self._labels = Labels(manifest.classes, manifest.label_column)

    def read(self, block_index: int) -> list[Sample]:
        """All samples of one block, or ShardError. Nothing is parsed before the whole block has passed its checksum."""
        block_index = range(len(self.blocks))[block_index]
        block = self.blocks[block_index]
        name = self._tar_of_block[block_index]
        where = self._tars.url(name)

        def fetch(filesystem: Any, path: str) -> bytes:
            data = filesystem.cat_file(path, start=block.offset, end=block.offset + block.size)
            if len(data) > block.size:
                raise ShardError(f"The server of {where} ignores range requests. Use another, or copy the shards here.")
            if hashlib.sha256(data).hexdigest() != block.sha256:
                raise ShardError(f"{where} is damaged: the block at byte {block.offset} fails its checksum. {RESTORE}")
            return data

        samples = parse_block(self._tars.call(name, fetch), self._labels, where)
        if passed_over := self.manifest.passed_over.get(name):
            samples = [sample for sample in samples if sample.key not in passed_over]
        if len(samples) != block.count:
            raise ShardError(
                f"The manifest is damaged: it counts {block.count} images at byte {block.offset} of {where}, "
                f"and there are {len(samples)}. {RESTORE}"
            )
        if self.manifest.persons is None:
            return samples
        counts = self.person_images(range(block_index, block_index + 1)).tolist()
        return [Sample(sample.key, sample.data, sample.label, n) for sample, n in zip(samples, counts, strict=True)]

    def person_images(self, blocks: range | None = None) -> np.ndarray:
        """For each sample of a run of blocks, or of all, how many images its person has. 1 without persons."""
        blocks = range(len(self.blocks)) if blocks is None else blocks
        if not self.manifest.person_checksums:
            listed = (self.blocks[at].person_images or (1,) * self.blocks[at].count for at in blocks)
            return np.array([count for counts in listed for count in counts], np.int64)
        store = Store(self.location)
        edges = [first * PERSON_IMAGES_TYPE.itemsize for first in self._first_of_block[blocks.start : blocks.stop + 1]]

        def fetch(filesystem: Any, path: str) -> bytes:
            data = filesystem.cat_file(path, start=edges[0], end=edges[-1]) if edges[0] < edges[-1] else b""
            for at, start, end in zip(blocks, edges, edges[1:], strict=False):
                if zlib.crc32(data[start - edges[0] : end - edges[0]]) != self.manifest.person_checksums[at]:
                    raise ShardError(f"{store.url(PERSON_IMAGES)} is damaged at byte {start}. {RESTORE}")
            return data

        return np.frombuffer(store.call(PERSON_IMAGES, fetch), PERSON_IMAGES_TYPE).astype(np.int64)


def open_shards(location: str | Path) -> ShardSet:
    """Open the shards in a local folder or at an fsspec URL, and check the manifest against the tars' sizes."""
    store = Store.at(location)
    if store.is_local and not Path(store.url(MANIFEST)).is_file():
        cause = f"has no {MANIFEST}" if Path(store.location).is_dir() else "is not a folder"
        raise ShardError(f"{location} {cause}. Give a folder of shards, as `vpntk pack` writes it.")

    def load(filesystem: Any, path: str) -> Manifest:
        check_file_size(store.url(MANIFEST), filesystem.size(path) or 0)
        return parse_manifest(filesystem.cat_file(path), store.url(MANIFEST))

    manifest = store.call(MANIFEST, load)
    if manifest.shards:
        _check_tars(Store(manifest.tars or store.location), manifest)
    else:
        manifest = _completed(store, manifest)
    if manifest.person_checksums and store.sizes([PERSON_IMAGES]) != [manifest.count * PERSON_IMAGES_TYPE.itemsize]:
        raise ShardError(f"{store.url(PERSON_IMAGES)} is cut or damaged. {RESTORE}")
    return ShardSet(store.location, manifest)


def share_blocks(shards: ShardSet, ranks: int, done: Collection[int] = ()) -> list[list[int]]:
    """The block indices of each rank, ascending. Each block that is not in `done` occurs exactly once.

    Blocks go, largest first, to the rank that has the fewest images, so no two ranks differ by more than one
    block's count. Every rank computes the same shares on its own. A rank may get no block.
    """
    if ranks < 1:
        raise ShardError(f"Sharing blocks needs at least one rank, not {ranks}.")
    counts = [block.count for block in shards.blocks]
    everything = set(range(len(counts)))
    finished = set(done)
    if unknown := finished - everything:
        raise ShardError(f"Block {min(unknown)} is marked done, but these shards have no such block. Start afresh.")
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for block in sorted(everything - finished, key=lambda block: (-counts[block], block)):
        load, rank = loads[0]
        shares[rank].append(block)
        heapq.heapreplace(loads, (load + counts[block], rank))
    return [sorted(share) for share in shares]


def _check_tars(store: Store, manifest: Manifest) -> None:
    names = [shard.name for shard in manifest.shards]
    for shard, size in zip(manifest.shards, store.sizes(names), strict=True):
        if size != shard.size:
            raise ShardError(
                f"{store.url(shard.name)} is cut or damaged: it has {size:,} bytes instead of {shard.size:,}. {RESTORE}"
            )
    if store.is_local and (unlisted := set(store.tar_names()).difference(names, manifest.other_tars)):
        raise ShardError(
            f"{store.url(min(unlisted))} is not in the manifest, so its images would not be read. "
            "Move it away, or pack or index the whole set again."
        )


def _completed(store: Store, manifest: Manifest) -> Manifest:
    """Fill in a hand-made manifest, which gives only the classes and the count."""
    if manifest.persons is not None:
        raise ShardError(
            f"{store.url(MANIFEST)} counts persons but lists no shards. Index the tars with their persons."
        )
    names = store.tar_names()
    if not names:
        raise ShardError(f"{store.location} holds no *.tar files. Put the tars beside the manifest, uncompressed.")
    labels = Labels(manifest.classes, manifest.label_column)
    shards = []
    homes: dict[object, str] = {}
    with ALONE.progress("scan", len(names), "tar") as progress:
        for name in names:
            shard, checksums = scan_tar(store, name, labels, lambda sample, _: zlib.crc32(sample.data))
            check_copies(homes, name, checksums, store.location)
            shards.append(shard)
            progress.update(1)
    manifest = replace(manifest, shards=tuple(shards), tars=None)
    if (count := sum(block.count for block in manifest.blocks())) != manifest.count:
        raise ShardError(
            f"{store.url(MANIFEST)} gives a count of {manifest.count}, but the tars hold {count} images. "
            "Restore the missing tars, or correct the count."
        )
    return manifest
