"""A file that links make reachable by several paths is one image."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from .base import Source, read_files


def without_links(source: Source) -> Source:
    """Keep one path to each file: the first that passes through no symbolic link, or else the first."""
    if source.root is None:
        return source
    root, names = source.root.resolve(), source.names
    chosen: dict[object, int] = {}
    for row, name in enumerate(names):
        file = _identity(root / name)
        first = chosen.setdefault(file, row)
        if first != row and _is_direct(root / name) and not _is_direct(root / names[first]):
            chosen[file] = row
    if len(chosen) == len(names):
        return source
    rows = sorted(chosen.values())
    kept = [names[row] for row in rows]
    labels = [source.labels[row] for row in rows]
    linked = [names[row] for row in sorted(set(range(len(names))).difference(rows))]
    linked_folders = {folder.name for name in linked for folder in Path(name).parents if (root / folder).is_symlink()}
    # A link to a class folder is no further class.
    aliases = {label for label in set(source.labels) - set(labels) if label in linked_folders}
    return replace(
        source,
        names=kept,
        labels=labels,
        persons=source.persons and [source.persons[row] for row in rows],
        images=partial(read_files, root, kept),
        classes=[name for name in source.classes if name not in aliases],
        linked=linked,
    )


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return path
    # Some network file systems number no inodes.
    return status.st_dev << 64 | status.st_ino if status.st_ino else path.resolve()


def _is_direct(path: Path) -> bool:
    return path.resolve() == path
