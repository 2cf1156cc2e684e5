"""What a set of shards holds, and what it shares with other images. Every answer is private.

`pack` and `index` record what these functions need. Other shards are decoded once, and the hashes kept in the
user's cache.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from platformdirs import user_cache_path
from tqdm import tqdm

from .atomic import write_file
from .errors import ShardError
from .files import read_image_file
from .hashes import HASHES, Hashes
from .images import content_hash, decode_square
from .reading import ShardSet
from .store import Store
from .threads import in_threads

# Fewer images are decoded in a few seconds, and leave no trace in the cache.
_WORTH_CACHING = 5_000


@dataclass(frozen=True)
class Overlap:
    """For each sample of the test set, in stored order, whether the training set has its picture or its person."""

    by_content: np.ndarray
    # None unless both sets recorded their persons.
    by_person: np.ndarray | None

    @property
    def either(self) -> np.ndarray:
        return self.by_content if self.by_person is None else self.by_content | self.by_person


def shard_hashes(shards: ShardSet) -> Hashes:
    """The hashes of every sample."""
    if shards.manifest.hashes_sha256 is not None:
        with suppress(ShardError):
            data = Store(shards.location).call(HASHES, lambda filesystem, path: filesystem.cat_file(path))
            if hashlib.sha256(data).hexdigest() == shards.manifest.hashes_sha256:
                return Hashes.parse(data)
    cached = user_cache_path("vpntk") / "hashes" / f"{shards.manifest.fingerprint}.safetensors"
    with suppress(OSError, safetensors.SafetensorError):
        return Hashes.parse(cached.read_bytes())
    content = _decoded_hashes(shards)
    if len(content) >= _WORTH_CACHING:
        with suppress(OSError):
            write_file(cached, safetensors.numpy.save({"content": content, "stored": content}), mode=0o600)
    return Hashes(content, content)


def file_hashes(files: Iterable[str | Path]) -> np.ndarray:
    """The content hash of each image file, as uint64, for `Hashes.holds`. An unreadable file gives 0."""

    def hashed(file: str | Path) -> int:
        return content_hash(read_image_file(Path(file)))

    return np.fromiter(in_threads(hashed, files), np.uint64)


def overlap(test: ShardSet, train: ShardSet) -> Overlap:
    """Which samples of `test` are copies of training images, or show a person of the training set."""
    ours = shard_hashes(test)
    theirs = shard_hashes(train)
    by_content = theirs.holds(ours.content) | theirs.holds(ours.stored)
    if ours.persons is None or theirs.persons is None:
        return Overlap(by_content, None)
    return Overlap(by_content, np.isin(ours.persons, theirs.persons))


def sketch(shards: ShardSet) -> tuple[str, ...]:
    """The 256 lowest content hashes, ascending, in hexadecimal. Order, labels and reading options do not matter."""
    return shards.manifest.sketch or shard_hashes(shards).sketch()


def most_copies(shards: ShardSet) -> int:
    """How often the most frequent picture occurs: 1 without copies."""
    return shards.manifest.most_copies or shard_hashes(shards).most_copies()


def has_readable_image(shards: ShardSet) -> bool:
    """Answered by the manifest, or else by decoding up to the first readable image."""
    if shards.manifest.readable is not None:
        return shards.manifest.readable > 0
    samples = (sample for block in range(len(shards.blocks)) for sample in shards.read(block))
    return any(decode_square(sample.data, 8) is not None for sample in samples)


def _decoded_hashes(shards: ShardSet) -> np.ndarray:
    def hashed(block: int) -> np.ndarray:
        return np.array([content_hash(sample.data) for sample in shards.read(block)], np.uint64)

    count = len(shards.blocks)
    blocks = tqdm(in_threads(hashed, range(count)), total=count, desc="hash", unit="block", disable=None)
    return np.concatenate([np.empty(0, np.uint64), *blocks])
