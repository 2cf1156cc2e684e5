"""Image files without labels, read as `pack` reads them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from .errors import ShardError
from .files import list_folder, read_image_file
from .images import Converted, Reading, convert
from .limits import refuse_special_file
from .threads import in_threads


class ImageFiles:
    """The images of a folder at any depth, or one file."""

    def __init__(self, location: str | Path, reading: Reading | None = None) -> None:
        path = Path(location).expanduser()
        if not path.exists():
            raise ShardError(f"{location} does not exist. Give an image, or a folder of images.")
        refuse_special_file(path)
        self._root = path if path.is_dir() else path.parent
        self._reading = reading or Reading()
        #: Relative to the folder, and sorted.
        self.names = list_folder(path).images if path.is_dir() else [path.name]
        if not self.names:
            raise ShardError(f"{location} holds no image files. Check the path.")

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Converted]]:
        """What would stop `pack`, such as a file past a limit, is that one image's fault here."""
        return in_threads(self._read, names)

    def _read(self, name: str) -> tuple[str, Converted]:
        try:
            return name, convert(name, read_image_file(self._root / name), self._reading)
        except ShardError as error:
            return name, Converted(fault=str(error))


def read_images(location: str | Path, reading: Reading | None = None) -> Iterator[tuple[str, bytes | None]]:
    """Each image of a folder, or one file: its relative name, and the bytes that `pack` would store for it.

    The bytes are for `decode_square`, and are None for an unreadable file. `Manifest.reading` gives the `reading`
    with which a set was packed.
    """
    files = ImageFiles(location, reading)
    return ((name, image.data or None) for name, image in files.read(files.names))
