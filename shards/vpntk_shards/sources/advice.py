"""What to tell the user about a source: files that cannot be read, labels that were not used, doubtful images.

Nothing here changes how an image is read. Each piece of advice is one step after which `pack` gets further.
"""

import re
import shlex
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ..files import IMAGE_EXTENSIONS, Listing, is_hidden, without_extension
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
        "nii nrrd nhdr mha mhd mgz mnc",
    ),
    _Foreign("whole slides or microscope stacks", "Save tiles of them as PNG.", "svs ndpi mrxs scn czi nd2 lif vsi"),
    _Foreign("videos", "Save the frames that you want as PNG, as with `ffmpeg -i`.", "mp4 avi mov mkv wmv webm mpg"),
    _Foreign("arrays", "Save each image as PNG or TIFF.", "npy npz h5 hdf5 mat fits pt pkl tfrecord tfrec arrow mdb"),
    _Foreign("pictures of another format", "Convert them to PNG.", "pdf svg eps psd jxl exr tga pcx pnm j2k"),
    _Foreign("archives or compressed files", "Unpack them, and pack the result.", "zip 7z rar tar tgz gz bz2 xz zst"),
)
_FOREIGN_BY_EXTENSION = {extension: kind for kind in _FOREIGN for extension in kind.extensions.split()}
# What labelling tools write beside each image: YOLO's text, Pascal VOC's XML, LabelMe's JSON.
_ANNOTATIONS = (".txt", ".xml", ".json")
_WRITE_A_TABLE = "write a CSV with the columns file and label from them, and give it with --labels"

_MASK_WORDS = r"(?:masks?|seg|segmentations?|gt|ground_?truth|labels?|annotations?|contours?|superpixels)"
_VERSION_WORDS = r"(?:aug|augmented|copy|[hv]?flip|flipped|mirror|mirrored|rot|rotate|rotated|zoom|blur|noisy)"
_MASK = re.compile(rf"(?<![a-z]){_MASK_WORDS}(?![a-z])", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"{_MASK_WORDS}|.*masks", re.IGNORECASE)
# A name that carries an earlier file's, as Roboflow's `NAME_jpg.rf.HASH` does, or that says that it is a version.
_VERSION_TAIL = re.compile(
    rf"(.+?)([._](?:{'|'.join(sorted(IMAGE_EXTENSIONS))})[._]|\.rf\.|[ ._-]+{_VERSION_WORDS}(?![a-z]))", re.IGNORECASE
)
_SEPARATOR = re.compile(r"[ ._-]+")
_WORD = re.compile(r"[^\W\d_]+")
# Of a larger source, only this many names are examined, in runs that are spread over it.
_MOST_EXAMINED = 50_000
_RUNS = 10
_MOST_PATTERNS = 8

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
        if kind is not None and "." in last and not is_hidden(last):
            found.setdefault(kind, []).append(name)
    return [
        f"Not read, as they are {kind.what}: {len(its):,} of the files, such as {its[0]!r}. {kind.step}"
        for kind, its in found.items()
    ]


def on_label_files(listing: Listing) -> list[str]:
    """For images that are labelled by their folders, beside files that may hold other labels."""
    taken = "The folders' names are the classes."
    if annotations := annotations_in(listing):
        return [f"{taken} If files such as {annotations[0]!r} hold the labels, {_WRITE_A_TABLE}."]
    if tables := listing.tables():
        return [f"{taken} To use {tables[0]!r} instead, {_how_to_use(tables)}."]
    return []


def without_class_folders(listing: Listing) -> str:
    root = listing.root
    if not listing.images:
        return " ".join([f"{root} has no images.", *(on_foreign_files(listing.others) or ["Check the path."])])
    start = f"{root} has no class folders with images in them."
    if annotations := annotations_in(listing):
        return f"{start} If files such as {annotations[0]!r} hold the labels, {_WRITE_A_TABLE}."
    table = "".join(f" {shlex.quote(str(root / name))}" for name in listing.tables()[:1])
    return (
        f"{start} Sort the images into one folder for each class, give a table with --labels{table}, "
        "or take them as they are with --unlabelled."
    )


def without_table(listing: Listing, options: Options) -> str:
    flag = "--by" if options.by else "--label-column" if options.label_column else "--task"
    start = f"{flag} needs a table with a row for each image"
    if annotations := annotations_in(listing):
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
    stems = set(map(_stem, listing.images)) if candidates else set()
    return [name for name in candidates if _stem(name.rpartition(".")[0]) in stems]


def on_derived_images(names: Sequence[str], has_persons: bool) -> list[str]:
    """Notes on images whose names say that they were made from others: masks, and versions of one photograph.

    Such a name is another's with a word before or after it, shares its start with others up to a telling word, or
    is another's in a folder of masks.
    """
    names = _examined(names)
    stems = list(map(_stem, names))
    uses = Counter(stems)
    tails = [_VERSION_TAIL.match(stem) for stem in stems]
    families = Counter(tail[1] for tail in tails if tail)
    # A file for each pattern that fits masks, and for each text that versions have before or after the original name.
    masks: dict[str, str] = {}
    versions: dict[tuple[str, str], str] = {}
    for name, stem, tail in zip(names, stems, tails, strict=True):
        before, after = _additions(stem, uses)
        if word := _MASK.search(before + after):
            masks.setdefault(f"*{after[: word.end()]}*.*" if after else f"{before}*.*", name)
        elif uses[stem] > 1 and (folder := next(filter(_MASK_FOLDER.fullmatch, name.split("/")[:-1]), None)):
            masks.setdefault(folder, name)
        elif tail and families[tail[1]] + (tail[1] in uses) > 1:
            versions.setdefault(("", re.escape(tail[2])), name)
        elif before or after:
            versions.setdefault((_any_numbers(before), _any_numbers(after)), name)
    notes = []
    if masks:
        flags = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in list(masks)[:_MOST_PATTERNS])
        notes.append(
            f"Files such as {next(iter(masks.values()))!r} seem to be masks of other images, and are packed as images "
            f"of their own. Leave them out with {flags}."
        )
    if versions and not has_persons:
        notes.append(
            f"Files such as {next(iter(versions.values()))!r} seem to be augmented copies or other versions of one "
            "photograph. Each is a unit of its own, so the photograph is protected only as a group. Pack the originals "
            f"alone, or make its versions one person with --person-pattern {_originals(list(versions))}."
        )
    return notes


def _originals(additions: Sequence[tuple[str, str]]) -> str:
    """A quoted expression that finds the original's name in a version's."""
    starts, ends = ("|".join(filter(None, side)) for side in zip(*additions[:_MOST_PATTERNS], strict=True))
    start = f"(?:^|/)(?:{starts})?" if starts else ""
    end = f"(?:(?:{ends})[^/]*)?" if ends else ""
    return shlex.quote(rf"{start}([^/]+?){end}\.\w+$")


def _any_numbers(text: str) -> str:
    return re.sub(r"\d+", r"\\d+", re.escape(text))


def _examined(names: Sequence[str]) -> Sequence[str]:
    if len(names) <= _MOST_EXAMINED:
        return names
    starts = range(0, len(names), len(names) // _RUNS)
    return [name for start in starts for name in names[start : start + _MOST_EXAMINED // _RUNS]]


def _stem(name: str) -> str:
    return without_extension(name.rpartition("/")[2])


def _additions(stem: str, known: Container[str]) -> tuple[str, str]:
    """What a name has before or after another name. It must hold a word, since numbers merely count.

    Before a bare number, a word is as a rule just another way of naming files, unless it is a telling one.
    """
    for gap in _SEPARATOR.finditer(stem):
        start = stem[: gap.start()]
        end = stem[gap.end() :]
        if start in known and _WORD.search(end):
            return "", stem[gap.start() :]
        is_telling = end in known and re.search(f"{_MASK_WORDS}|{_VERSION_WORDS}", start, re.IGNORECASE)
        if end in known and _WORD.search(start) and (is_telling or not end.isdecimal()):
            return stem[: gap.end()], ""
    return "", ""


def on_classes(classes: Sequence[str], labels: Sequence[str], options: Options) -> list[str]:
    """A note if the labels look like a measurement or an id, or if the conditions leave little in each class."""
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
