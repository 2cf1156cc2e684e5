"""Whether a source has changed since it was packed, without reading its images."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .files import TABLE_EXTENSIONS, is_hidden, list_folder
from .manifest import MANIFEST
from .reading import open_shards
from .webdatasets import COMPRESSED, named_tars

_SOURCE_FILES = (*TABLE_EXTENSIONS, ".txt", ".npz", ".tar", *COMPRESSED)
# These may hold the images themselves.
_LARGE = (".parquet", ".npz", ".tar", *COMPRESSED)


def source_state(
    source: str | Path, options: Mapping[str, Any] | None = None, *, ignore: Iterable[str | Path] = ()
) -> str:
    """A private digest that changes when an image, a label or a person of the source does.

    Images count by relative name, size and time of change, tables by their bytes, and packed shards by their
    fingerprint.

    Args:
        source: What `pack` takes, or packed shards.
        options: `pack`'s keywords. The files that `labels` and `persons` name are included.
        ignore: Folders inside the source that are no part of it, such as an output.
    """
    path = Path(source).expanduser()
    if "://" in str(source) or (path / MANIFEST).is_file():
        return open_shards(source).manifest.fingerprint
    options = options or {}
    files = {"": path}
    if not path.exists() and (named := named_tars(path)):
        files = {name: Path(named[0], name) for name in named[1]}
    elif path.is_dir():
        listing = list_folder(path.resolve())
        tables = [name for name in listing.others if name.lower().endswith(_SOURCE_FILES)]
        # JSON is read unasked only where columns are named, and there is no other table.
        may_read_json = options.get("labels") is None and (options.get("label_column") or options.get("by"))
        if not may_read_json or not all(name.lower().endswith(".json") for name in listing.tables()):
            tables = [name for name in tables if not name.lower().endswith(".json")]
        outside = tuple(f"{Path(folder).expanduser().resolve()}/" for folder in ignore)
        files = {
            name: listing.root / name
            for name in listing.images + tables
            if not is_hidden(name.rpartition("/")[2]) and not f"{listing.root}/{name}".startswith(outside)
        }
    digest = hashlib.sha256()
    for name, file in files.items():
        is_table = file.name.lower().endswith(_SOURCE_FILES) and not file.name.lower().endswith(_LARGE)
        digest.update(os.fsencode(f"{name}\0{_state(file, is_table)}\0"))
    for option in ("labels", "persons"):
        if (given := options.get(option)) is not None:
            digest.update(f"{option}\0{_state(Path(given).expanduser(), True)}\0".encode())
    return digest.hexdigest()


def stamp(root: Path, names: Iterable[str]) -> int:
    """A number that changes with the name, the size or the time of change of any of these files."""
    digest = hashlib.sha256()
    for name in names:
        digest.update(os.fsencode(f"{name}\0{_size_and_time(f'{root}/{name}')}\0"))
    return int.from_bytes(digest.digest())


def _state(file: Path, by_bytes: bool) -> str:
    try:
        if by_bytes and file.is_file():
            with file.open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return "absent"
    return _size_and_time(file)


def _size_and_time(file: str | Path) -> str:
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path for each image would cost more than the call)
    except OSError:
        return "absent"
    return f"{status.st_size} {status.st_mtime_ns}"
