"""`manifest.json`: what a set of shards holds, down to the checksum of each block."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from .errors import ShardError
from .hashes import HASHES, Hashes
from .images import Reading
from .limits import BLOCK_SAMPLES, MAX_BLOCK_BYTES, MAX_FILE_BYTES, checked_classes

# The newest that can be read. A set is written in the lowest version that has all it needs.
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
PERSON_IMAGES = "person-images.bin"
PERSON_IMAGES_TYPE = np.dtype("<u4")
# In a larger set, the images per person leave the manifest for a file that is read block by block.
MOST_LISTED_IMAGES = 2**20
RESTORE = "Restore it from a good copy, or pack the images again."

_T = TypeVar("_T")
_Positive = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True, slots=True)
class Block:
    """A range of one tar's bytes that holds whole samples: the unit of checking, retrying and sharing out."""

    offset: int
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_BYTES)]
    count: Annotated[int, msgspec.Meta(ge=0, le=BLOCK_SAMPLES)]
    sha256: str
    # For each sample, how many images its person has in the whole set. Empty without persons, and in a
    # set with `person_checksums`.
    person_images: tuple[_Positive, ...] = ()


@dataclass(frozen=True, slots=True)
class Shard:
    name: Annotated[str, msgspec.Meta(pattern=r"^([^./\\]+/)?[^/\\]+\.tar$")]
    size: int
    blocks: tuple[Block, ...]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: _Positive = 1
    classes: tuple[str, ...]
    count: int
    classes_declared: bool = False
    persons: int | None = None
    # Whose ids the persons have, where they are not those of the user's other sets.
    id_scope: str | None = None
    ledger: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    # The folder or URL of the tars, where they do not lie beside the manifest.
    tars: str | None = None
    # The tars in that folder that were left out, such as those of other splits.
    other_tars: tuple[str, ...] = ()
    # For each indexed tar, the keys of the samples that are no part of the set, such as copies.
    passed_over: dict[str, frozenset[str]] = field(default_factory=dict)
    # The field of `KEY.json` that holds the label, where one was named.
    label_column: str | None = None
    # How the images were read: see `reading`. All but `fit` is already applied.
    grey: bool = False
    range: tuple[float, ...] | None = None
    bands: tuple[int, ...] | None = None
    fit: str = "crop"
    # What `pack` and `index` found. Other writers leave these out, and `contents.py` works them out.
    readable: int | None = None
    most_copies: int | None = None
    # Whether the user asked for them, with `--keep copies`.
    copies_declared: bool = False
    hashes_sha256: str | None = None
    # For each block, the CRC-32 of its part of `PERSON_IMAGES`. Empty where the blocks list the images per person.
    person_checksums: tuple[int, ...] = ()
    shards: tuple[Shard, ...] = ()

    def blocks(self) -> Iterator[Block]:
        return chain.from_iterable(shard.blocks for shard in self.shards)

    @property
    def reading(self) -> Reading:
        """The public options by which other files must be read, to look like these images."""
        return Reading(self.range, self.bands, self.grey, self.fit)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the classes, the samples, their blocks and their weights. Moving the set does not change it."""
        digest = hashlib.sha256(msgspec.json.encode(self.classes))
        for block in self.blocks():
            digest.update(msgspec.json.encode(block))
        if self.person_checksums or self.label_column:
            digest.update(msgspec.json.encode((self.person_checksums, self.label_column)))
        if self.passed_over:
            digest.update(msgspec.json.encode(self.passed_over, order="deterministic"))
        return digest.hexdigest()

    def with_hashes(self, hashes: Hashes, folder: Path) -> "Manifest":
        """Write the hashes into a folder. Record their checksum, their summary, and the weights of the persons."""
        data = hashes.encode()
        (folder / HASHES).write_bytes(data)
        manifest = replace(self, readable=int(hashes.readable.sum()), hashes_sha256=hashlib.sha256(data).hexdigest())
        if hashes.persons is None:
            return manifest
        _, owners, images = np.unique(hashes.persons, return_inverse=True, return_counts=True)
        return replace(manifest, persons=len(images)).with_person_images(images[owners], folder)

    def with_person_images(self, person_images: np.ndarray, folder: Path) -> "Manifest":
        """Record for each sample, in stored order, how many images its person has."""
        person_images = np.asarray(person_images, PERSON_IMAGES_TYPE)
        ends = np.cumsum([block.count for block in self.blocks()])
        parts = iter(np.split(person_images, ends[:-1]))
        if len(person_images) > MOST_LISTED_IMAGES:
            (folder / PERSON_IMAGES).write_bytes(person_images.data)
            return replace(self, person_checksums=tuple(zlib.crc32(part.data) for part in parts))

        def listed(shard: Shard) -> Shard:
            blocks = (replace(block, person_images=tuple(next(parts).tolist())) for block in shard.blocks)
            return replace(shard, blocks=tuple(blocks))

        return replace(self, shards=tuple(map(listed, self.shards)))

    def save(self, folder: Path) -> None:
        needs = {
            1: True,
            2: self.other_tars or self.label_column or self.person_checksums,
            3: self.fit == "auto" or self.id_scope or self.passed_over or any("/" in its.name for its in self.shards),
        }
        stamped = replace(self, format_version=max(version for version, is_needed in needs.items() if is_needed))
        data = msgspec.json.encode(stamped, order="deterministic") + b"\n"
        if len(data) > MAX_FILE_BYTES:
            raise ShardError(
                f"The manifest would be too large to open, with {len(self.shards):,} tars. "
                "Use fewer and larger tars, or make several sets and merge their releases."
            )
        (folder / MANIFEST).write_bytes(data)


@dataclass(frozen=True)
class _Version:
    format_version: int = 1


def parse_manifest(data: bytes, where: str) -> Manifest:
    """Decode and check a manifest. A hand-made one comes back without shards."""
    version = _decode(data, _Version, where).format_version
    if version > FORMAT_VERSION:
        raise ShardError(f"{where} has format version {version}, and this vpntk reads {FORMAT_VERSION}. Upgrade vpntk.")
    manifest = _decode(data, Manifest, where)
    checked_classes(manifest.classes)
    if manifest.shards and (fault := next(_faults(manifest), None)):
        raise ShardError(f"{where} is damaged: {fault}. {RESTORE}")
    return manifest


def _decode(data: bytes, kind: type[_T], where: str) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ShardError(f"{where} is not a manifest of shards: {error}. {RESTORE}") from error


def _faults(manifest: Manifest) -> Iterator[str]:
    names: set[str] = set()
    digests: set[str] = set()
    lists_persons = manifest.persons is not None and not manifest.person_checksums
    for shard in manifest.shards:
        if shard.name in names:
            yield f"it lists {shard.name} twice"
        names.add(shard.name)
        end = 0
        for block in shard.blocks:
            if block.offset != end:
                yield f"the blocks of {shard.name} overlap or leave a gap"
            if block.count and block.sha256 in digests:
                yield f"it lists the samples of {shard.name} twice"
            if len(block.person_images) != (block.count if lists_persons else 0):
                yield f"the persons of {shard.name} do not match its samples"
            digests.add(block.sha256)
            end += block.size
        if end != shard.size:
            yield f"the blocks of {shard.name} do not cover it"
    if (count := sum(block.count for block in manifest.blocks())) != manifest.count:
        yield f"its count is {manifest.count}, but its shards hold {count} images"
    if manifest.person_checksums:
        if manifest.persons is None or len(manifest.person_checksums) != sum(1 for _ in manifest.blocks()):
            yield "the checksums of its persons do not match its blocks"
        return
    # The weights 1/n of one person's images add up to 1, so all weights add up to the number of persons.
    images = Counter(chain.from_iterable(block.person_images for block in manifest.blocks()))
    if any(images[n] % n for n in images) or sum(images[n] // n for n in images) != (manifest.persons or 0):
        yield "the images per person do not add up to its count of persons"
