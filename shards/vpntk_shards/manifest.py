"""`manifest.json`: what a set of shards holds, down to the checksum of each block."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from .errors import ShardError
from .hashes import HASHES, Hashes
from .images import Reading
from .limits import BLOCK_SAMPLES, MAX_BLOCK_BYTES, checked_classes

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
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
    # For each sample, how many images its person has in the whole set. Empty without persons.
    person_images: tuple[_Positive, ...] = ()


@dataclass(frozen=True, slots=True)
class Shard:
    name: Annotated[str, msgspec.Meta(pattern=r"^[^/\\]+\.tar$")]
    size: int
    blocks: tuple[Block, ...]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: _Positive = FORMAT_VERSION
    classes: tuple[str, ...]
    count: int
    classes_declared: bool = False
    persons: int | None = None
    ledger: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    # The folder or URL of the tars, where they do not lie beside the manifest.
    tars: str | None = None
    # How the images were read: see `reading`. The range and the bands are already applied.
    grey: bool = False
    range: tuple[float, ...] | None = None
    bands: tuple[int, ...] | None = None
    # What `pack` and `index` found. Other writers leave these out, and `contents.py` works them out.
    readable: int | None = None
    most_copies: int | None = None
    sketch: tuple[str, ...] = ()
    hashes_sha256: str | None = None
    shards: tuple[Shard, ...] = ()

    def blocks(self) -> Iterator[Block]:
        return chain.from_iterable(shard.blocks for shard in self.shards)

    @property
    def reading(self) -> Reading:
        """The public options by which other files must be read, to look like these images."""
        return Reading(self.range, self.bands, self.grey)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the classes, the samples, their blocks and their weights. Moving the set does not change it."""
        digest = hashlib.sha256(msgspec.json.encode(self.classes))
        for block in self.blocks():
            digest.update(msgspec.json.encode(block))
        return digest.hexdigest()

    def with_persons(self, persons: Sequence[str]) -> "Manifest":
        """Record for each sample, in stored order, how many images its person has. The names are not stored."""
        images = Counter(persons)
        counts = (images[person] for person in persons)
        shards = tuple(
            replace(shard, blocks=tuple(replace(b, person_images=tuple(islice(counts, b.count))) for b in shard.blocks))
            for shard in self.shards
        )
        return replace(self, persons=len(images), shards=shards)

    def with_hashes(self, hashes: Hashes, folder: Path) -> "Manifest":
        """Write the hashes into a folder, and record their checksum and their summary."""
        data = hashes.encode()
        (folder / HASHES).write_bytes(data)
        return replace(
            self,
            hashes_sha256=hashlib.sha256(data).hexdigest(),
            readable=int(hashes.readable.sum()),
            most_copies=hashes.most_copies(),
            sketch=hashes.sketch(),
        )

    def save(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.json.encode(self) + b"\n")


@dataclass(frozen=True)
class _Version:
    format_version: int = FORMAT_VERSION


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
            if len(block.person_images) != (0 if manifest.persons is None else block.count):
                yield f"the persons of {shard.name} do not match its samples"
            digests.add(block.sha256)
            end += block.size
        if end != shard.size:
            yield f"the blocks of {shard.name} do not cover it"
    if (count := sum(block.count for block in manifest.blocks())) != manifest.count:
        yield f"its count is {manifest.count}, but its shards hold {count} images"
    # The weights 1/n of one person's images add up to 1, so all weights add up to the number of persons.
    images = Counter(chain.from_iterable(block.person_images for block in manifest.blocks()))
    if any(images[n] % n for n in images) or sum(images[n] // n for n in images) != (manifest.persons or 0):
        yield "the images per person do not add up to its count of persons"
