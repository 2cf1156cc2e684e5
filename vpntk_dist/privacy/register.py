"""This user's private copy of every ledger, with an index of its pictures, so that the same images find it again.

    ledgers/ID.json           the ledger, with the `path` at which it was last written
    pictures/ID-SHA256.u64    the distinct content hashes of one set that it has counted, ascending and little-endian

A ledger itself lists each set as the place of its `shards` and a `sketch`, which is the head of that index. A set that
has no sound index gets one from its shards. Where those are gone too, the sketch gives an estimate.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec
import numpy as np
from filelock import FileLock
from platformdirs import user_state_path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_bytes, write_json
from vpntk_shards import ShardError, ShardSet, open_shards, shard_hashes

logger = logging.getLogger("vpntk")
#: Two sets count as the same images if this share of the smaller one is also in the other.
SAME = 0.1
#: Hashes in a sketch. A shorter one is the whole set.
_SKETCH = 256
#: Hashes that are looked up at once.
_CHUNK = 2**20
_HASH = np.dtype("<u8")
_COPY_KEYS = ("id", "path", "unit", "adjacency", "delta", "budget", "budget_changes", "charges")
_in_use = ContextVar("register", default=True)


class Pictures(NamedTuple):
    """A set's distinct hashes, ascending: as its pictures were in the source, and as its shards store them."""

    shards: str
    content: np.ndarray
    stored: np.ndarray

    @staticmethod
    def of(shards: ShardSet) -> "Pictures":
        hashes = shard_hashes(shards)
        return Pictures(shards.location, distinct(hashes.content), distinct(hashes.stored))

    def entry(self) -> Json:
        return {"shards": self.shards, "sketch": _sketch(self.content)}


class Overlap(NamedTuple):
    """How many pictures two sets have in common, and what share of the smaller set that is."""

    pictures: int = 0
    share: float = 0.0


class _Entry(TypedDict):
    shards: str
    sketch: list[str]


@contextmanager
def public_data() -> Iterator[None]:
    """For made-up and public images, whose ledgers need not be remembered."""
    token = _in_use.set(False)
    try:
        yield
    finally:
        _in_use.reset(token)


@contextmanager
def locked() -> Iterator[None]:
    """While one command finds or changes a ledger, no other does. It may be taken again by whoever holds it."""
    with ExitStack() as held:
        if _in_use.get():
            with _writing():
                held.enter_context(FileLock(folder().with_name("register.lock"), is_singleton=True))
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
        with _writing():
            write_json(file_of(ledger["id"]), "ledger", ledger | {"path": str(path)})


def keep_pictures(ledger_id: str, pictures: Pictures) -> None:
    for hashes in (pictures.content, pictures.stored) if _in_use.get() else ():
        file = _index_file(ledger_id, hashes)
        if _read_index(ledger_id, file) is None:
            with _writing():
                write_bytes(file, hashes.tobytes())


def overlap(ledger: Json, hashes: np.ndarray) -> Overlap:
    """The most that distinct, ascending hashes have in common with any one set that a ledger has counted."""
    ledger_id = ledger.get("id", "")
    files = _pictures_folder().glob(f"{ledger_id}-*.u64") if _in_use.get() else ()
    indexes = [index for file in files if (index := _read_index(ledger_id, file)) is not None]
    found = [_exact(index, hashes) for index in indexes]
    sketches = [_sketch(index) for index in indexes]
    for entry in ledger.get("images", ()):
        if entry["sketch"] in sketches:
            continue
        if pictures := _pictures_at(entry):
            keep_pictures(ledger_id, pictures)
            found.append(_exact(pictures.content, hashes))
        else:
            found.append(_estimated(entry, hashes))
    return Overlap(*(max(column) for column in zip(Overlap(), *found, strict=True)))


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
        logger.warning(
            "Only a sketch is left of the images that were in %s, so it is unknown whether these are among them. "
            "If they are, name their ledger with --ledger.",
            entry["shards"],
        )
        return Overlap()
    common, share = _exact(head, below)
    return Overlap(round(common * len(hashes) / len(below)), share)


def _pictures_at(entry: Json) -> Pictures | None:
    """From the shards that an entry names, if they are local and still hold that set."""
    with suppress(ShardError, OSError):
        if Path(entry["shards"]).is_dir():
            pictures = Pictures.of(open_shards(entry["shards"]))
            return pictures if _sketch(pictures.content) == entry["sketch"] else None
    return None


def _sketch(hashes: np.ndarray) -> list[str]:
    return [f"{value:016x}" for value in hashes[:_SKETCH].tolist()]


def _pictures_folder() -> Path:
    return folder().with_name("pictures")


def _index_file(ledger_id: str, hashes: np.ndarray) -> Path:
    return _pictures_folder() / f"{ledger_id}-{hashlib.sha256(hashes.data).hexdigest()}.u64"


def _read_index(ledger_id: str, file: Path) -> np.ndarray | None:
    """None if it is missing, or does not match the checksum in its name."""
    with suppress(OSError, ValueError):
        index = np.memmap(file, _HASH, "r")
        return index if _index_file(ledger_id, index) == file else None
    return None


@contextmanager
def _writing() -> Iterator[None]:
    """A register that cannot be written stops no release."""
    try:
        for place in (folder(), _pictures_folder()):
            with suppress(OSError):  # The write itself then fails.
                place.mkdir(0o700, parents=True, exist_ok=True)
        yield
    except OSError:
        _warn_unwritable(folder())


@cache
def _warn_unwritable(place: Path) -> None:
    logger.warning(
        "%s cannot be written, so ledgers are not remembered. Set XDG_STATE_HOME to a lasting folder.", place
    )
