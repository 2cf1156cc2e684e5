"""Hashes of pictures and of persons, by which two sets can be compared. They are as private as the images."""

import hashlib
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

HASHES = "hashes.safetensors"
UNREADABLE = 0


def hash_pixels(values: np.ndarray) -> int:
    """64 bits for a picture's values `[h, w, bands]`. Grey and its RGB form agree, as do all types of integer."""
    if values.shape[2] == 3 and is_grey(values[len(values) // 2]) and is_grey(values):  # One row mostly decides.
        values = values[..., :1]
    if values.dtype != np.uint8:
        values = values.astype("<f4" if values.dtype.kind == "f" else "<i4")
    digest = hashlib.sha256(repr(values.shape).encode())
    digest.update(np.ascontiguousarray(values).data)
    return int.from_bytes(digest.digest()[:8]) or 1


def is_grey(values: np.ndarray) -> bool:
    return all(np.array_equal(values[..., 0], values[..., band]) for band in range(1, values.shape[-1]))


def hash_person(key: str) -> int:
    return int.from_bytes(hashlib.sha256(b"person " + key.encode(errors="surrogateescape")).digest()[:8])


@dataclass(frozen=True)
class Hashes:
    """One uint64 for each sample, in stored order: block after block, as `ShardSet.read` gives them."""

    # The picture in the source, whatever its format and however it was read. 0 for an unreadable one.
    content: np.ndarray
    # The picture in the shard. It differs from `content` where `pack` changed the values.
    stored: np.ndarray
    # None without persons, and for shards that did not record them.
    persons: np.ndarray | None = None
    # The same ids in the one spelling that packings share, where `--person-ids exact` has kept others.
    loose_persons: np.ndarray | None = None

    @property
    def readable(self) -> np.ndarray:
        return self.content != UNREADABLE

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        """For each of these content hashes, whether this set has that picture."""
        hashes = np.asarray(hashes, np.uint64)
        return (np.isin(hashes, self.content) | np.isin(hashes, self.stored)) & (hashes != UNREADABLE)

    def most_copies(self) -> int:
        """How often the most frequent picture occurs: 1 without copies."""
        return int(np.unique(self.content[self.readable], return_counts=True)[1].max(initial=0))

    def only(self, rows: np.ndarray) -> "Hashes":
        return Hashes(**{name: value[rows] for name, value in vars(self).items() if value is not None})

    def encode(self) -> bytes:
        return safetensors.numpy.save({name: value for name, value in vars(self).items() if value is not None})

    @classmethod
    def parse(cls, data: bytes) -> "Hashes":
        return cls(**safetensors.numpy.load(data))
