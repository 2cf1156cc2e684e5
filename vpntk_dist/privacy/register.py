"""This user's private copy of every ledger, so that the same images find their ledger again, whatever was deleted."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from platformdirs import user_state_path

from vpntk_dist.common.storage import Json, read_json, write_json

logger = logging.getLogger("vpntk")
#: Two sets count as the same images if this share of the smaller one is also in the other.
SAME = 0.1
#: A sketch is the lowest content hashes of a set, in hexadecimal. A shorter one than this is the whole set.
_SKETCH = 256
_in_use = ContextVar("register", default=True)


@contextmanager
def public_data() -> Iterator[None]:
    """For made-up and public images, whose ledgers need not be remembered."""
    token = _in_use.set(False)
    try:
        yield
    finally:
        _in_use.reset(token)


def folder() -> Path:
    return user_state_path("vpntk") / "ledgers"


def copy_of(ledger: Json) -> Path:
    return folder() / f"{ledger['id']}.json"


def keep(path: Path, ledger: Json) -> None:
    if _in_use.get():
        try:
            folder().mkdir(0o700, parents=True, exist_ok=True)
            write_json(copy_of(ledger), "ledger", ledger | {"path": str(path)})
        except OSError:
            _warn_once(folder())


def copies() -> list[Json]:
    """Each is a ledger's content, with the `path` at which it was last written."""
    files = sorted(folder().glob("[!.]*.json")) if _in_use.get() else []
    return [read_json(file, "ledger", ("id", "path", "charges")) for file in files]


def shared(ledger: Json, sketch: Sequence[str]) -> float:
    """An estimate of how much these images overlap with any set that a ledger has counted, from 0 to 1."""
    return max((_shared(images["sketch"], sketch) for images in ledger.get("images", ())), default=0.0)


def _shared(*sketches: Sequence[str]) -> float:
    # Only below the lowest cut are both sketches complete.
    cut = min((max(sketch) for sketch in sketches if len(sketch) >= _SKETCH), default="g")
    first, second = ({entry for entry in sketch if entry <= cut} for sketch in sketches)
    return len(first & second) / max(1, min(len(first), len(second)))


@cache
def _warn_once(place: Path) -> None:
    logger.warning(
        "%s cannot be written, so ledgers are not remembered. Set XDG_STATE_HOME to a lasting folder.", place
    )
