"""Limits on the input. They lie well above real use, and bound the memory that one file can take."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from .errors import ShardError
from .names import folder_name

MAX_PIXELS = 80_000_000
MAX_VALUES = 4 * MAX_PIXELS
MAX_FILE_BYTES = 256 * 2**20
MAX_CLASSES = 10_000
MAX_TARS = 1_000_000
MAX_TAR_HEADER_BYTES = 2**20
# What file systems allow a folder.
MAX_NAME_BYTES = 255

# A block ends with the sample that brings it to either of these.
BLOCK_SAMPLES = 256
BLOCK_BYTES = 32 * 2**20
MAX_BLOCK_BYTES = BLOCK_BYTES + 2 * MAX_FILE_BYTES


def check_file_size(name: object, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise ShardError(f"{name} has {size:,} bytes, and the limit is {limit // 2**20} MiB. Shrink or remove it.")


def refuse_special_file(path: str | Path) -> None:
    """Opening a named pipe would wait for ever."""
    path = Path(path)
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ShardError(f"{path} is a pipe or a device, not a file. Save what it gives as a file, or remove it.")


def check_pixels(name: object, width: int, height: int, bands: int = 1) -> None:
    if width * height > MAX_PIXELS:
        raise ShardError(f"{name} has {width}×{height} pixels, and the limit is {MAX_PIXELS:,}. Shrink or tile it.")
    if width * height * bands > MAX_VALUES:
        raise ShardError(
            f"{name} has {bands:,} bands of {width}×{height} pixels, and the limit is {MAX_VALUES:,} values. Tile it."
        )


def check_shard_size(images: int) -> None:
    if images < 1:
        raise ShardError(f"The shard size must be at least 1 image, not {images}.")


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise ShardError(
            f"There are {count:,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels name classes and not single images, or merge classes."
        )


def check_folder_names(classes: Sequence[str]) -> None:
    for name in classes:
        if len(folder_name(name).encode()) > MAX_NAME_BYTES:
            raise ShardError(f"The class name {name[:40]!r}… is too long to be a synthetic set's folder. Shorten it.")


def checked_classes(classes: Sequence[str]) -> tuple[str, ...]:
    """Return the names as a tuple, if they can be the classes of a manifest."""
    if isinstance(classes, str) or len(classes) == 0:
        raise ShardError(f"The classes must be a list of at least one name, not {classes!r}.")
    check_class_count(len(classes))
    for name, times in Counter(classes).items():
        if not isinstance(name, str) or not name.strip():
            raise ShardError(f"{name!r} is not a class name. Give each class a text that is not empty.")
        if any("\ud800" <= letter <= "\udfff" for letter in name):
            raise ShardError(f"The class name {name!r} is not valid UTF-8. Rename it.")
        if times > 1:
            raise ShardError(f"The class {name!r} is listed {times} times. List each class once.")
    return tuple(map(str, classes))
