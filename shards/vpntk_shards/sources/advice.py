"""What to tell the user about a source: files that cannot be read, labels that were not used, doubtful classes.

Nothing here changes how an image is read. Each piece of advice is one step after which `pack` gets further.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import ShardError
from ..files import DICOM_EXTENSIONS, IMAGE_EXTENSIONS, TABLE_EXTENSIONS, Listing, is_hidden, stem_of
from ..names import tidied
from .base import Options


class _Foreign(NamedTuple):
    what: str
    step: str
    extensions: str


_FOREIGN = (
    _Foreign("HEIC photographs", "Convert them to JPEG, as with `magick mogrify -format jpg`.", "heic heif hif"),
    _Foreign("raw photographs", "Export them as JPEG.", "cr2 cr3 nef arw dng orf rw2 raf"),
    _Foreign(
        "volumes (NIfTI and the like)",
        "Save the slices that you want as PNG, and make each volume one person with --person-pattern.",
        "nii nrrd nhdr mha mhd mgz mnc img mrc",
    ),
    _Foreign("whole slides or microscope stacks", "Save tiles of them as PNG.", "svs ndpi mrxs scn czi nd2 lif vsi"),
    _Foreign("videos", "Save the frames that you want as PNG, as with `ffmpeg -i`.", "mp4 avi mov mkv wmv webm mpg"),
    _Foreign("arrays", "Save each image as PNG or TIFF.", "npy npz h5 hdf5 mat fits pt pkl tfrecord tfrec arrow mdb"),
    _Foreign("pictures of another format", "Convert them to PNG.", "pdf svg eps psd jxl exr tga pcx pnm j2k"),
    _Foreign("archives or compressed files", "Unpack them, and pack the result.", "zip 7z rar tar tgz gz bz2 xz zst"),
)
_PHOTOGRAPHS = tuple(f".{extension}" for kind in _FOREIGN[:2] for extension in kind.extensions.split())
_FOREIGN_BY_EXTENSION = {extension: kind for kind in _FOREIGN for extension in kind.extensions.split()}
_KNOWN = frozenset({*_FOREIGN_BY_EXTENSION, *IMAGE_EXTENSIONS, *DICOM_EXTENSIONS})
# What labelling tools write beside each image: YOLO's text, Pascal VOC's XML, LabelMe's JSON.
_ANNOTATIONS = (".txt", ".xml", ".json")
_WRITE_A_TABLE = "write a CSV with the columns file and label from them, and give it with --labels"
# A file that lists images, as CVAT's XML and Caffe's lists do, names one near its start. Only a few are opened.
_LISTS = (".txt", ".xml", ".lst", ".yaml", ".yml", ".manifest", ".ndjson")
_IMAGE_NAME = re.compile(rf"\w\.(?:{'|'.join(sorted(IMAGE_EXTENSIONS | DICOM_EXTENSIONS))})\b".encode(), re.IGNORECASE)
_MOST_OPENED = 10
_START_BYTES = 2**16
# Files that are known to hold no image of their own. Those of any other kind may, if they are not few beside the rest.
_ACCOUNTED_FOR = (*_ANNOTATIONS, *_LISTS, *TABLE_EXTENSIONS, ".md", ".html", ".db", ".ini", ".log", ".py", ".hdr")
_NOT_FEW = 0.1
_LEAST_UNKNOWN = 2

# With more classes than this, fewer images than this in the median class mean that the labels are no classes.
_MANY_CLASSES = 10
_FEW_IMAGES = 5
# More distinct numbers than this are a measurement.
_MANY_NUMBERS = 20


def on_foreign_files(names: Iterable[str]) -> list[str]:
    """A sentence for each kind of file that holds images in a form that is not read."""
    found: dict[_Foreign, list[str]] = {}
    for name in names:
        last = name.rpartition("/")[2].lower()
        extensions = (last.removesuffix(".gz").rpartition(".")[2], last.rpartition(".")[2])
        kind = next(filter(None, map(_FOREIGN_BY_EXTENSION.get, extensions)), None)
        if kind is not None and "." in last and not is_hidden(last) and not last.endswith(TABLE_EXTENSIONS):
            found.setdefault(kind, []).append(name)
    return [
        f"Not read, as they are {kind.what}: {len(its):,} of the files, such as {its[0]!r}. {kind.step}"
        for kind, its in found.items()
    ]


def refuse_unread_photographs(skipped: Iterable[str], images: Iterable[str]) -> None:
    """HEIC and raw photographs are what a camera makes of its subject, unless their conversions lie beside them."""
    photographs = [name for name in skipped if name.lower().endswith(_PHOTOGRAPHS)]
    converted = set(map(stem_of, images)) if photographs else set()
    if unread := on_foreign_files(name for name in photographs if PurePosixPath(name).stem not in converted):
        raise ShardError(f"{' '.join(unread)} Or leave them out with --exclude.")


def on_unknown_files(skipped: Iterable[str], images: int) -> list[str]:
    """A sentence on the commonest kind of file of which nothing is known, if there are many beside the images."""
    found: dict[str, list[str]] = {}
    for name in skipped:
        extension = PurePosixPath(name).suffix.lower()
        is_known = extension[1:] in _KNOWN or extension in _ACCOUNTED_FOR or any(map(is_hidden, name.split("/")))
        # Beside images, a file without an extension is as a rule a licence or a DICOM file that was converted.
        if not is_known and (extension[1:2].isalpha() or not images):
            found.setdefault(extension, []).append(name)
    its = max(found.values(), key=len, default=[])
    if len(its) < (max(_LEAST_UNKNOWN, _NOT_FEW * images) if images else 1):
        return []
    return [
        f"Not read, as their names are not those of images: {len(its):,} of the files, such as {its[0]!r}. If they "
        "hold images, convert them to PNG, or give them their format's extension."
    ]


def on_label_files(listing: Listing) -> list[str]:
    """For images that are labelled by their folders, beside files that may hold other labels."""
    taken = "The folders' names are the classes."
    if annotations := _files_of_labels(listing):
        return [f"{taken} If files such as {annotations[0]!r} hold the labels, {_WRITE_A_TABLE}."]
    if tables := listing.tables():
        return [f"{taken} To use {tables[0]!r} instead, {_how_to_use(tables)}."]
    return []


def without_class_folders(listing: Listing) -> str:
    root = listing.root
    if not listing.images:
        unread = on_foreign_files(listing.others) or [*on_unknown_files(listing.others, 0), "Check the path."]
        return " ".join([f"{root} has no images.", *unread])
    start = f"{root} has no class folders with images in them."
    if annotations := _files_of_labels(listing):
        return f"{start} If files such as {annotations[0]!r} hold the labels, {_WRITE_A_TABLE}."
    table = "".join(f" {shlex.quote(str(root / name))}" for name in listing.tables()[:1])
    return (
        f"{start} Sort the images into one folder for each class, give a table with --labels{table}, "
        "or take them as they are with --unlabelled."
    )


def without_table(listing: Listing, options: Options) -> str:
    flag = "--by" if options.by else "--label-column" if options.label_column else "--task"
    start = f"{flag} needs a table with a row for each image"
    if annotations := _files_of_labels(listing):
        return f"{start}. If files such as {annotations[0]!r} hold the labels, {_WRITE_A_TABLE}."
    if tables := listing.tables():
        return f"{start}, and {listing.root} has several: {', '.join(tables[:10])}. Choose one with --labels."
    return f"{start}. Give it with --labels. For the folders' names alone, leave {flag} out."


def _how_to_use(tables: Sequence[str]) -> str:
    if len(tables) == 1:
        return "give it with --labels"
    return "give it with --labels or, where each folder has its own table, name the column with --label-column"


def annotations_in(listing: Listing) -> list[str]:
    """The files of labels that are each named after an image."""
    candidates = [name for name in listing.others if name.lower().endswith(_ANNOTATIONS)]
    stems = set(map(stem_of, listing.images)) if candidates else set()
    return [name for name in candidates if stem_of(name.rpartition(".")[0]) in stems]


def _files_of_labels(listing: Listing) -> list[str]:
    """Those that are no tables: a file for each image, or else one that lists the images."""
    if annotations := annotations_in(listing):
        return annotations
    if listing.tables():
        return []
    for name in [name for name in listing.others if name.lower().endswith(_LISTS)][:_MOST_OPENED]:
        path = listing.root / name
        with suppress(OSError):
            if path.is_file() and _IMAGE_NAME.search(_start_of(path)):
                return [name]
    return []


def _start_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_START_BYTES)


def on_classes(classes: Sequence[str], labels: Sequence[str], options: Options) -> list[str]:
    """A note if the labels look like a measurement or an id, or if the conditions leave little in each class."""
    if len(classes) == 1 and not options.declares_classes and len(labels) > _FEW_IMAGES:
        return [f"All images have the one class {classes[0]!r}. If that is meant, --unlabelled says so."]
    counts = Counter(labels)
    median = sorted(counts[name] for name in classes)[len(classes) // 2]
    sizes = f"There are {len(classes):,} classes, and the median class has {median:,} of the images."
    noise = "Each class gets the same noise, so small ones drown in it."
    is_thin = len(classes) > _MANY_CLASSES and median < _FEW_IMAGES
    if options.by:
        return [f"{sizes} {noise} Give --by fewer columns, or bins, as in --by age:40,65."] if is_thin else []
    numbers = sum(bool(re.fullmatch(r"-?[\d.,]+", tidied(name))) for name in classes)
    is_measured = options.classes is None and options.label_column is not None and numbers > _MANY_NUMBERS
    if is_thin or is_measured:
        column = shlex.quote(f"{options.label_column or 'age'}:40,65")
        return [
            f"{sizes} {noise} If the labels are a measurement, sort them into bins with --unlabelled --by {column}, "
            "in place of --label-column. If they are ids, choose another column."
        ]
    return []
