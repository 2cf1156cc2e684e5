"""This user's private copy of every ledger, with an index of its pictures and persons, so that they find it again.

    ledgers/ID.json           the ledger, with the `path` at which it was last written
    pictures/ID-SHA256.u64    the distinct hashes of one set's pictures, or of its persons, ascending and little-endian

A ledger itself lists each set as the place of its `shards`, a `sketch`, which is the head of its pictures' index, and
the SHA-256 of the index of its `persons`. A set that has no sound index gets one from its shards. Where those are gone
too, the sketch gives an estimate.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec
import numpy as np
from filelock import FileLock
from platformdirs import user_state_path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_bytes, write_json
from vpntk_shards import ShardError, ShardSet, open_shards, person_hashes, shard_hashes

#: Hashes in a sketch. A shorter one is the whole set.
_SKETCH = 256
#: Hashes that are looked up at once.
_CHUNK = 2**20
_HASH = np.dtype("<u8")
_COPY_KEYS = ("id", "path", "unit", "adjacency", "delta", "budget", "budget_changes", "charges")
_in_use = ContextVar("register", default=True)


class Pictures(NamedTuple):
    """A set's distinct hashes, ascending: of its pictures in the source and in its shards, and of its persons."""

    shards: str
    content: np.ndarray
    stored: np.ndarray
    persons: np.ndarray

    @staticmethod
    def of(shards: ShardSet) -> "Pictures":
        hashes = shard_hashes(shards)
        persons = person_hashes(shards)
        persons = np.empty(0, _HASH) if persons is None else distinct(persons)
        return Pictures(shards.location, distinct(hashes.content), distinct(hashes.stored), persons)

    def entry(self) -> Json:
        persons = checksum(self.persons) if len(self.persons) else None
        return {"shards": self.shards, "sketch": _sketch(self.content), "persons": persons}


class Overlap(NamedTuple):
    """How many pictures or persons two sets have in common, and what share of the smaller set that is."""

    common: int = 0
    share: float = 0.0
    #: Only a sketch is left of one set, and it says nothing of the other.
    is_unknown: bool = False


class _Entry(TypedDict):
    shards: str
    sketch: list[str]


@contextmanager
def public_data() -> Iterator[None]:
    """For made-up and public images, which need no lasting ledger, no default budget and no check for leaks."""
    token = _in_use.set(False)
    try:
        yield
    finally:
        _in_use.reset(token)


def is_in_use() -> bool:
    return _in_use.get()


@contextmanager
def locked() -> Iterator[None]:
    """While one command finds or changes a ledger, no other does. It may be taken again by whoever holds it."""
    with ExitStack() as held:
        if _in_use.get():
            try:
                for place in (folder(), _pictures_folder()):
                    place.mkdir(0o700, parents=True, exist_ok=True)
                    tempfile.TemporaryFile(dir=place).close()
                held.enter_context(FileLock(folder().with_name("register.lock"), is_singleton=True))
            except OSError as error:
                raise UserError(
                    f"The register of ledgers in {folder().parent} cannot be written ({error.strerror}), and no budget "
                    "can be kept without it. Make it writable, or set XDG_STATE_HOME to a lasting folder with a copy."
                ) from None
        yield


def folder() -> Path:
    return user_state_path("vpntk") / "ledgers"


def file_of(ledger_id: str) -> Path:
    return folder() / f"{ledger_id}.json"


def ids() -> list[str]:
    return sorted(file.stem for file in folder().glob("[!.]*.json")) if _in_use.get() else []


def copy(ledger_id: str | None) -> Json | None:
    """None if the register has no copy of that ledger, or a damaged one."""
    if ledger_id is None or not _in_use.get():
        return None
    try:
        ledger = read_json(file_of(ledger_id), "ledger", _COPY_KEYS)
        msgspec.convert(ledger.get("images", []), list[_Entry])
        msgspec.convert(ledger["charges"], list[Json])
    except (UserError, OSError, msgspec.ValidationError):
        return None
    return ledger


def copies() -> list[Json]:
    return [ledger for ledger in map(copy, ids()) if ledger is not None]


def keep(path: Path, ledger: Json) -> None:
    if _in_use.get():
        write_json(file_of(ledger["id"]), "ledger", ledger | {"path": str(path)})


def keep_pictures(ledger_id: str, pictures: Pictures) -> None:
    for hashes in (pictures.content, pictures.stored, pictures.persons) if _in_use.get() else ():
        file = _index_file(ledger_id, checksum(hashes))
        if len(hashes) and _read_index(file) is None:
            write_bytes(file, hashes.tobytes())


def overlap(ledger: Json, hashes: np.ndarray) -> Overlap:
    """The most pictures, given as distinct and ascending hashes, that are in any one set that a ledger has counted."""
    indexes = indexes_of(ledger)
    found = [_exact(index, hashes) for index in indexes]
    sketches = [_sketch(index) for index in indexes]
    for entry in ledger.get("images", ()):
        if entry["sketch"] not in sketches:
            pictures = _indexed_again(ledger, entry)
            found.append(_exact(pictures.content, hashes) if pictures else _estimated(entry, hashes))
    return largest(found)


def person_overlap(ledger: Json, hashes: np.ndarray) -> Overlap:
    """The same for persons. Earlier versions did not index them, so their sets do not say whether they have any."""
    indexes = indexes_of(ledger)
    for entry in ledger.get("images", ()):
        named = entry.get("persons", "unknown")
        is_missing = named is not None and _read_index(_index_file(ledger["id"], named)) is None
        if is_missing and (pictures := _indexed_again(ledger, entry)):
            indexes.append(pictures.persons)
    return largest([_exact(index, hashes) for index in indexes])


def largest(overlaps: list[Overlap]) -> Overlap:
    return Overlap(*(max(column) for column in zip(Overlap(), *overlaps, strict=True)))


def indexes_of(ledger: Json) -> list[np.ndarray]:
    """The sound ones. No picture has a person's hash, so the two kinds need not be told apart."""
    files = _pictures_folder().glob(f"{ledger.get('id')}-*.u64") if _in_use.get() else ()
    return [index for index in map(_read_index, files) if index is not None]


def checksum(hashes: np.ndarray) -> str:
    return hashlib.sha256(hashes.data).hexdigest()


def distinct(hashes: np.ndarray) -> np.ndarray:
    """Ascending, each once, and without the 0 of unreadable images."""
    ordered = np.sort(hashes.astype(_HASH, copy=False))
    return ordered[np.diff(ordered, prepend=np.zeros(1, _HASH)) > 0]


def _exact(index: np.ndarray, hashes: np.ndarray) -> Overlap:
    fewer, more = sorted((index, hashes), key=len)
    common = 0
    for start in range(0, len(fewer), _CHUNK):
        sought = fewer[start : start + _CHUNK]
        common += int((more.take(more.searchsorted(sought), mode="clip") == sought).sum())
    return Overlap(common, common / max(1, len(fewer)))


def _estimated(entry: Json, hashes: np.ndarray) -> Overlap:
    """A sketch knows of its set up to its last hash."""
    head = np.array([int(value, 16) for value in entry["sketch"]], _HASH)
    if len(head) < _SKETCH:
        return _exact(head, hashes)
    below = hashes[: hashes.searchsorted(head[-1], "right")]
    if not len(below):
        return Overlap(is_unknown=True)
    found = _exact(head, below)
    return Overlap(round(found.common * len(hashes) / len(below)), found.share)


def _indexed_again(ledger: Json, entry: Json) -> Pictures | None:
    """From the shards that an entry names, if they are local and still hold that set."""
    try:
        pictures = Pictures.of(open_shards(entry["shards"])) if Path(entry["shards"]).is_dir() else None
    except (ShardError, OSError):
        return None
    if pictures is None or _sketch(pictures.content) != entry["sketch"]:
        return None
    with suppress(OSError):  # `inspect` needs no register that can be written.
        keep_pictures(ledger["id"], pictures)
    return pictures


def _sketch(hashes: np.ndarray) -> list[str]:
    return [f"{value:016x}" for value in hashes[:_SKETCH].tolist()]


def _pictures_folder() -> Path:
    return folder().with_name("pictures")


def _index_file(ledger_id: str, sha256: str) -> Path:
    return _pictures_folder() / f"{ledger_id}-{sha256}.u64"


def _read_index(file: Path) -> np.ndarray | None:
    """None if it is missing, or does not match the checksum in its name."""
    with suppress(OSError, ValueError):
        index = np.memmap(file, _HASH, "r")
        return index if file.stem.endswith(checksum(index)) else None
    return None
