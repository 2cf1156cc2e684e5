"""Files and folders that appear whole or not at all, and versioned JSON."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vpntk_dist.common.errors import UserError
from vpntk_shards import atomic

write_bytes = atomic.write_file
Json = dict[str, Any]
FORMAT_VERSION = 2
_CHECKSUMS = "checksums"
#: Among the checksums, that of the JSON itself.
_SELF = "description"
#: From format 2 on, these kinds always have checksums.
_CHECKED = ("release", "model", "feature set")


def digest(value: object) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def write_json(path: Path, kind: str, value: Json, covers: Collection[str] = ()) -> None:
    """With `covers`, the names of files beside it, it gets a checksum of each of those and one of itself."""
    stamped = {"kind": kind, "format_version": FORMAT_VERSION, **value}
    if covers:
        checksums = {name: _sha256(path.with_name(name)) for name in covers}
        stamped[_CHECKSUMS] = checksums | {_SELF: digest(json.loads(json.dumps(stamped)))}
    write_bytes(path, json.dumps(stamped, indent=1, ensure_ascii=False, allow_nan=False).encode() + b"\n")


def read_json(path: Path, kind: str, keys: Collection[str] = ()) -> Json:
    """Read what `write_json` wrote, and refuse another kind of file, a newer format, missing keys or damage."""
    if not path.is_file():
        raise UserError(f"There is no {kind} here: {path} does not exist or is not a file. Check the path.")
    try:
        value = json.loads(path.read_bytes())
        version = int(value["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or is not a {kind} ({error!r}). Restore it from a copy.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, newer than this vpntk reads. Upgrade vpntk.")
    if value.get("kind") != kind or not set(keys) <= set(value):
        raise UserError(f"{path} is damaged or is not a {kind}. Check the path, or restore it from a copy.")
    checksums = value.pop(_CHECKSUMS, None)
    if checksums is not None or (version > 1 and kind in _CHECKED):
        _verify(path, value, checksums if isinstance(checksums, dict) else {})
    return value


def _verify(path: Path, value: Json, checksums: Json) -> None:
    damaged = [path] if checksums.pop(_SELF, None) != digest(value) else []
    files = {path.parent / Path(name).name: checksum for name, checksum in checksums.items()}
    damaged += [file for file, checksum in files.items() if not file.is_file() or _sha256(file) != checksum]
    if damaged:
        raise UserError(f"{damaged[0]} is missing, damaged or edited: it fails its checksum. Restore it from a copy.")


def _sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_new(out: Path) -> None:
    """Refuse an output whose place a finished file or folder could not take. An empty folder will do."""
    if atomic.is_mount_point(out.resolve()):
        raise UserError(
            f"{out} is a mount point, and a finished folder cannot take its place. "
            f"Give a new folder inside it as --out, such as {out / 'out'}."
        )
    _require_unused(out)
    require_writable(out.resolve().parent, f"{out} cannot be made", "--out")


def require_empty(out: Path) -> None:
    """The same for a folder that is filled where it stands, and so may be a new volume, which holds `lost+found`."""
    _require_unused(out, but=["lost+found"])
    require_writable(out, f"{out} cannot be filled", "--out")


def _require_unused(out: Path, but: Collection[str] = ()) -> None:
    if out.exists() and (not out.is_dir() or any(path.name not in but for path in out.iterdir())):
        raise UserError(f"{out} already exists, and nothing is ever overwritten. Use it as it is, or give a new --out.")


def require_writable(folder: Path, failure: str = "Nothing can be written", flag: str = "folder") -> None:
    """Refuse a folder that cannot be written to, or made."""
    nearest = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{failure}, because {nearest} is not a writable folder. Choose another {flag}.")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `out` if the block ends well."""
    require_new(out)
    with atomic.new_folder(out) as draft:
        yield draft
