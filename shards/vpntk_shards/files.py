"""Finding the images in a folder, and telling them from stray files."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import ShardError
from .limits import check_file_size
from .names import split_named_in

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "tif", "tiff", "webp", "bmp", "gif", "ppm", "pgm", "pbm", "jp2", "avif"}
)
DICOM_EXTENSIONS = frozenset({"dcm", "dicom", "dic", "ima"})
TABLE_EXTENSIONS = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet", ".json", ".csv.gz", ".tsv.gz", ".jsonl.gz")
# `pack` writes this beside its shards. It shows many people, and must never be taken for one image.
CONTACT_SHEET = "contact-sheet.png"
# `sample --format folders` writes this.
SYNTHETIC_FOLDERS = "folders.json"
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found")
_DICOM_PREAMBLE = 128
_DICOM_MARK = b"DICM"
# Group 2 or 8, and an element below 256.
_DICOM_FIRST_TAG = re.compile(rb"[\x02\x08]\0.\0", re.DOTALL)


@dataclass(frozen=True)
class Listing:
    """What lies under `root`, as sorted relative paths with forward slashes."""

    root: Path
    images: list[str]
    others: list[str]

    def tables(self) -> list[str]:
        """The files that may be tables, the nearest to the top first, and those of held-out splits last."""
        if SYNTHETIC_FOLDERS in self.others:  # Its table only repeats the folders' names, for other tools.
            return []
        names = dict.fromkeys(name for name in self.others if name.lower().endswith(TABLE_EXTENSIONS))
        tables = [
            name
            for name in names
            if not is_hidden(Path(name).name)
            and Path(name).name != "manifest.json"
            and not (name.endswith(".gz") and name.removesuffix(".gz") in names)
        ]
        return sorted(tables, key=lambda name: (split_named_in(name) in ("valid", "test"), name.count("/")))


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS


def has_image_extension(name: str) -> bool:
    _, dot, extension = name.rpartition(".")
    return bool(dot) and extension.lower() in IMAGE_EXTENSIONS


def without_extension(name: str) -> str:
    """Only the extension of an image is taken off: DICOM files are often named like `1.2.840.7`."""
    stem, dot, extension = name.rpartition(".")
    return stem if dot and (extension.lower() in IMAGE_EXTENSIONS or extension.lower() in DICOM_EXTENSIONS) else name


def stem_of(path: str) -> str:
    return without_extension(path.rpartition("/")[2])


def unzipped(table: Path) -> Path:
    """A table's path without `.gz`, for its stem and its suffix."""
    return table.with_suffix("") if table.suffix.lower() == ".gz" else table


def is_dicom(start: bytes) -> bool:
    """By the mark after the preamble or, in an old file without one, by the first tag."""
    return start.startswith(_DICOM_MARK, _DICOM_PREAMBLE) or _DICOM_FIRST_TAG.match(start) is not None


def list_folder(root: Path) -> Listing:
    """List a folder and all below it. Links are followed, and hidden folders are not entered."""
    listing = Listing(root, [], [])
    try:
        for name, is_image in _walk(root, "", (root.resolve(),)):
            (listing.images if is_image else listing.others).append(name)
    except OSError as error:
        raise ShardError(f"Cannot list {error.filename}: {error.strerror}. Give a folder that you can read.") from error
    # A DICOM file with its conversion beside it would count twice.
    converted = {without_extension(name) for name in listing.images if has_image_extension(name)}
    originals = {
        name for name in listing.images if not has_image_extension(name) and without_extension(name) in converted
    }
    listing.others.extend(originals)
    listing.images[:] = sorted(name for name in listing.images if name not in originals)
    listing.others.sort()
    return listing


def image_files(folder: str | Path) -> list[Path]:
    """The image files in a folder and all below it, sorted. Hidden files and other stray files are skipped."""
    listing = list_folder(Path(folder).expanduser())
    return [listing.root / name for name in listing.images]


def read_image_file(path: str | Path) -> bytes:
    """The bytes of a file. One that cannot be read gives none, and so counts as an unreadable image."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each image costs as much as the read)
            check_file_size(path, os.fstat(file.fileno()).st_size)
            return file.readall()
    except OSError:
        return b""


def _is_image(entry: os.DirEntry[str]) -> bool:
    """Scanners also write DICOM files without an extension, or with a number for one."""
    if without_extension(entry.name) != entry.name:
        return entry.name != CONTACT_SHEET
    _, dot, extension = entry.name.rpartition(".")
    if (dot and extension.isalpha() and extension.lower() != "img") or entry.name.upper() == "DICOMDIR":
        return False
    try:
        with Path(entry).open("rb") as file:
            return is_dicom(file.read(_DICOM_PREAMBLE + len(_DICOM_MARK)))
    except OSError:
        return False


def _walk(folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, bool]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if is_hidden(entry.name):
                yield name, False
            elif not entry.is_dir():
                yield name, entry.is_file() and _is_image(entry)
            elif (target := Path(entry).resolve()) in ancestors:
                yield name, False
            else:
                yield from _walk(Path(entry), name + "/", (*ancestors, target))
