"""What a set of shards holds, and what it shares with other images. Every answer is private."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .errors import ShardError
from .files import read_image_file
from .hashes import HASHES, Hashes, hash_person
from .images import content_hash
from .older import decoded_hashes
from .reading import ShardSet
from .store import Store
from .threads import in_threads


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
    return decoded_hashes(shards)


def person_hashes(shards: ShardSet) -> np.ndarray | None:
    """Each sample's person as a uint64 that all sets of one `--id-scope` agree on. 0 for an unreadable image."""
    if shards.manifest.persons is None or (hashes := shard_hashes(shards)).persons is None:
        return None
    persons = hashes.persons if hashes.loose_persons is None else hashes.loose_persons
    if scope := shards.manifest.id_scope:
        persons = persons ^ np.uint64(hash_person(f"of {scope}"))
    return persons * hashes.readable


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
    our_persons = person_hashes(test)
    their_persons = person_hashes(train)
    if our_persons is None or their_persons is None:
        return Overlap(by_content, None)
    return Overlap(by_content, np.isin(our_persons, their_persons) & ours.readable)


def most_copies(shards: ShardSet) -> int:
    """How often the most frequent picture occurs: 1 without copies."""
    return shards.manifest.most_copies or shard_hashes(shards).most_copies()


def has_readable_image(shards: ShardSet) -> bool:
    return bool(shards.manifest.readable or shard_hashes(shards).readable.any())


def unreadable_classes(shards: ShardSet) -> list[str]:
    """The classes that have files, of which none can be read. Blocks are read only until each class has shown one."""
    if shards.manifest.readable == shards.manifest.count:
        return []
    is_readable = iter(shard_hashes(shards).readable.tolist())
    labels: dict[bool, set[int]] = {True: set(), False: set()}
    for block in range(len(shards.blocks)):
        if len(labels[True]) == len(shards.manifest.classes):
            break
        for sample in shards.read(block):
            labels[next(is_readable)].add(sample.label)
    return [shards.manifest.classes[label] for label in sorted(labels[False] - labels[True])]
