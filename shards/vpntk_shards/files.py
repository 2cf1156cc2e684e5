"""Finding the images in a folder, and telling them from stray files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import ShardError
from .limits import check_file_size

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "webp", "bmp", "gif", "ppm", "pgm", "pbm", "jp2", "avif"}
)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")


@dataclass(frozen=True)
class Listing:
    """What lies under `root`, as sorted relative paths with forward slashes."""

    root: Path
    images: list[str]
    others: list[str]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def has_image_extension(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in IMAGE_EXTENSIONS


def list_folder(root: Path) -> Listing:
    """List a folder and all below it. Links are followed, and hidden folders are not entered."""
    listing = Listing(root, [], [])
    try:
        for name, is_image in _walk(root, "", (root.resolve(),)):
            (listing.images if is_image else listing.others).append(name)
    except OSError as error:
        raise ShardError(f"Cannot list {error.filename}: {error.strerror}. Give a folder that you can read.") from error
    listing.images.sort()
    listing.others.sort()
    return listing


def image_files(folder: str | Path) -> list[Path]:
    """The image files in a folder and all below it, sorted. Hidden files and other stray files are skipped."""
    listing = list_folder(Path(folder).expanduser())
    return [listing.root / name for name in listing.images]


def read_image_file(path: Path) -> bytes:
    """The bytes of a file. One that cannot be read gives none, and so counts as an unreadable image."""
    try:
        check_file_size(path, path.stat().st_size)
        return path.read_bytes()
    except OSError:
        return b""


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, bool]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if is_hidden(entry.name):
                yield name, False
            elif not entry.is_dir():
                yield name, has_image_extension(entry.name) and entry.is_file()
            elif (target := Path(entry).resolve()) in ancestors:
                yield name, False
            else:
                yield from _walk(Path(entry), name + "/", (*ancestors, target))
