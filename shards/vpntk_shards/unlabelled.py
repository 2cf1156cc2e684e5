"""Image files without labels, read as `pack` reads them."""

from collections.abc import Iterator
from pathlib import Path

from .errors import ShardError
from .files import list_folder, read_image_file
from .images import Reading, convert
from .threads import in_threads


def read_images(location: str | Path, reading: Reading | None = None) -> Iterator[tuple[str, bytes | None]]:
    """Each image of a folder, or one file: its relative name, and the bytes that `pack` would store for it.

    The bytes are for `decode_square`, and are None for an unreadable file. `Manifest.reading` gives the `reading`
    with which a set was packed.
    """
    path = Path(location).expanduser()
    if not path.exists():
        raise ShardError(f"{location} does not exist. Give an image, or a folder of images.")
    root, names = (path, list_folder(path).images) if path.is_dir() else (path.parent, [path.name])
    if not names:
        raise ShardError(f"{location} holds no image files. Check the path.")

    def read(name: str) -> tuple[str, bytes | None]:
        return name, convert(name, read_image_file(root / name), reading or Reading()).data or None

    return in_threads(read, names)
