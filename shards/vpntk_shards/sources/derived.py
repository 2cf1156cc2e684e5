"""Notes on images whose names say that they were made from others: masks, and versions of one photograph.

Nothing here changes how an image is read. A name is suspect in two ways:

- it is another's with something before or after it, as `7_bright.png` is beside `7.png`; or
- it is another's but for telling words, as `cats_masks/7.png` and `mask_7.png` are beside `cats/7.png` and `img_7.png`.
"""

import re
import shlex
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from ..files import IMAGE_EXTENSIONS, stem_of, without_extension

_MASK_WORDS = (
    r"(?:masks?|segs?|segmentations?|segmented|gt|ground[ _]?truths?|labels?|anno|annotations?|contours?|superpixels"
    r"|rois?|overlays?)"
)
_VERSION_WORDS = (
    r"(?:aug|augmented|augmentations?|copy|[hv]?flip|flipped|mirror|mirrored|rot|rotate|rotated|zoom|blur|noisy"
    r"|cropped|resized|thumbs?|thumbnails?)"
)
_ORIGINAL_WORDS = r"(?:imgs?|images?|scans?|orig|originals?|raw)"
_MASK = re.compile(rf"(?<![a-z]){_MASK_WORDS}(?![a-z])", re.IGNORECASE)
_VERSION = re.compile(rf"(?<![a-z]){_VERSION_WORDS}(?![a-z])", re.IGNORECASE)
_TELLING = re.compile(rf"(?<![a-z])(?:{_MASK_WORDS}|{_VERSION_WORDS}|{_ORIGINAL_WORDS})(?![a-z])")
_MASK_FOLDER = re.compile(rf"{_MASK_WORDS}|.*masks", re.IGNORECASE)
# A name that carries an earlier file's, as Roboflow's `NAME_jpg.rf.HASH` does, or that says that it is a version.
_VERSION_TAIL = re.compile(
    rf"(.+?)([._](?:{'|'.join(sorted(IMAGE_EXTENSIONS))})[._]|\.rf\.|[ ._-]+{_VERSION_WORDS}(?![a-z]))", re.IGNORECASE
)
# An augmented copy that has lost its original's name, as in Keras's `aug_0_4711`.
_NAMELESS_VERSION = re.compile(r"(?<![a-z])augmented(?![a-z])|(?<![^/])aug_\d+_\d+\.", re.IGNORECASE)
_SEPARATOR = re.compile(r"[ ._-]+")
_WORD = re.compile(r"[^\W\d_]+")
_WORD_OR_NUMBER = re.compile(r"[^\W\d_]+|\d+")
_NUMBERED_NAME = re.compile(r".*[^\W\d_].*\d")
# Of a larger source, only this many names are examined, in runs that are spread over it.
_MOST_EXAMINED = 50_000
_RUNS = 10
_MOST_PATTERNS = 8


@dataclass
class _Suspects:
    #: A file for each `--exclude` that fits masks.
    masks: dict[str, str] = field(default_factory=dict)
    #: A file for each pair of expressions that versions have before and after the original's name.
    versions: dict[tuple[str, str], str] = field(default_factory=dict)
    nameless: list[str] = field(default_factory=list)


def on_derived_images(names: Sequence[str], has_persons: bool) -> list[str]:
    found = _suspects(_examined(names))
    notes = []
    if found.masks:
        flags = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in list(found.masks)[:_MOST_PATTERNS])
        notes.append(
            f"Files such as {next(iter(found.masks.values()))!r} seem to be masks of other images, and are packed as "
            f"images of their own. Leave them out with {flags}."
        )
    if has_persons:
        return notes
    harm = "Each is a unit of its own, so the photograph is protected only as a group. Pack the originals alone"
    if found.versions:
        notes.append(
            f"Files such as {next(iter(found.versions.values()))!r} seem to be augmented copies or other versions of "
            f"one photograph. {harm}, or make its versions one person with "
            f"--person-pattern {_originals(list(found.versions))}."
        )
    elif found.nameless:
        notes.append(
            f"Files such as {found.nameless[0]!r} seem to be augmented copies of a photograph. {harm}, or name each "
            "file's original as its person, in a table for --persons."
        )
    return notes


def _suspects(names: Sequence[str]) -> _Suspects:
    stems = list(map(stem_of, names))
    uses = Counter(stems)
    tails = [_VERSION_TAIL.match(stem) for stem in stems]
    families = Counter(tail[1] for tail in tails if tail)
    cores = list(map(_core, names))
    alike = Counter(cores)
    of_scans = {core for name, core in zip(names, cores, strict=True) if not _MASK.search(name)}
    paths = Counter(map(without_extension, names))
    found = _Suspects()
    for name, stem, tail, core in zip(names, stems, tails, cores, strict=True):
        before, after = _additions(stem, uses)
        if word := _MASK.search(before + after):
            found.masks.setdefault(f"*{after[: word.end()]}*.*" if after else f"{before}*.*", name)
        elif uses[stem] > 1 and (folder := next(filter(_MASK_FOLDER.fullmatch, name.split("/")[:-1]), None)):
            found.masks.setdefault(folder, name)
        elif core in of_scans and _MASK.search(name):
            found.masks.setdefault(_pattern_for_mask(name), name)
        elif tail and families[tail[1]] + (tail[1] in uses) > 1:
            found.versions.setdefault(("", re.escape(tail[2])), name)
        elif before or after:
            found.versions.setdefault((_any_numbers(before), _any_numbers(after)), name)
        elif paths[without_extension(name)] > 1 or (alike[core] > 1 and _VERSION.search(name)):
            word = _VERSION.match(stem)
            found.versions.setdefault((word[0] + _SEPARATOR.pattern if word else "", ""), name)
        elif _NAMELESS_VERSION.search(name):
            found.nameless.append(name)
    return found


def _core(name: str) -> str:
    """A path without its telling words, its separators and its extension."""
    return " ".join(_WORD_OR_NUMBER.findall(_TELLING.sub(" ", without_extension(name).lower())))


def _pattern_for_mask(name: str) -> str:
    """For `--exclude`: the telling word in the file's name, or else in a folder's."""
    if word := _MASK.search(stem_of(name)):
        return f"*{word[0]}*.*"
    word = _MASK.search(name)
    assert word is not None
    has_start = word.start() > 0 and name[word.start() - 1] != "/"
    has_end = name[word.end()] != "/"
    return "*" * has_start + word[0] + "*" * has_end


def _additions(stem: str, known: Container[str]) -> tuple[str, str]:
    """What a name has before or after another name.

    It must hold a word, since numbers merely count, unless the other name already has its number. Before a bare
    number, a word is as a rule just another way of naming files, unless it is a telling one.
    """
    for gap in _SEPARATOR.finditer(stem):
        start = stem[: gap.start()]
        end = stem[gap.end() :]
        if start in known and (_WORD.search(end) or _NUMBERED_NAME.match(start)):
            return "", stem[gap.start() :]
        is_telling = end in known and re.search(f"{_MASK_WORDS}|{_VERSION_WORDS}", start, re.IGNORECASE)
        if end in known and _WORD.search(start) and (is_telling or not end.isdecimal()):
            return stem[: gap.end()], ""
    return "", ""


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
