"""Refusing images that were made from others: masks, and versions of one photograph.

Nothing here changes how an image is read. A name is suspect in two ways:

- it is another's with something before or after it, as `7_bright.png` is beside `7.png`; or
- it is another's but for telling words, as `cats_masks/7.png` and `mask_7.png` are beside `cats/7.png` and `img_7.png`.
"""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..errors import ShardError
from ..files import IMAGE_EXTENSIONS, stem_of, without_extension
from ..images.convert import MINIATURE_SIDE

_MASK_WORDS = (
    r"(?:masks?|segs?|segmentations?|segmented|gt|ground[ _]?truths?|labels?|anno|annotations?|contours?|superpixels"
    r"|rois?|overlays?)"
)
_VERSION_WORDS = (
    r"(?:aug|augmented|augmentations?|[hv]?flip|flipped|mirror|mirrored|rot|rotate|rotated|zoom|zoomed|blur|blurred"
    r"|noisy|bright|brightness|shifted|shear|jitter|elastic|cropped|resized|thumbs?|thumbnails?)"
)
_ORIGINAL_WORDS = r"(?:imgs?|images?|scans?|orig|originals?|raw)"
_MASK = re.compile(rf"(?<![a-z]){_MASK_WORDS}(?![a-z])", re.IGNORECASE)
_VERSION = re.compile(rf"(?<![a-z]){_VERSION_WORDS}(?![a-z])", re.IGNORECASE)
_TELLING = re.compile(rf"(?<![a-z])(?:{_MASK_WORDS}|{_VERSION_WORDS}|{_ORIGINAL_WORDS})(?![a-z])")
_MASK_FOLDER = re.compile(rf"{_MASK_WORDS}|.*masks", re.IGNORECASE)
# A name that carries an earlier file's, as Roboflow's `NAME_jpg.rf.HASH` does, or that says that it is a version.
_VERSION_TAIL = re.compile(
    rf"([._](?:{'|'.join(sorted(IMAGE_EXTENSIONS))})[._]|\.rf\.|[ ._-]+{_VERSION_WORDS}(?![a-z]))", re.IGNORECASE
)
# An augmented copy that has lost its original's name, as in Keras's `aug_0_4711`.
_NAMELESS_VERSION = re.compile(r"(?<![a-z])augmented(?![a-z])|(?<![^/])aug_\d+_\d+\.", re.IGNORECASE)
_SEPARATOR = re.compile(r"[ ._-]+")
_WORD = re.compile(r"[^\W\d_]+")
_WORD_OR_NUMBER = re.compile(r"[^\W\d_]+|\d+")
_NUMBERED_NAME = re.compile(r".*[^\W\d_].*\d")
_MOST_PATTERNS = 8
# Between these shares, pictures of a few levels are masks among scans, and not what the set is made of.
_MASK_SHARES = (0.1, 0.75)
_LEAST_MASKS = 4
# Two miniatures show one photograph if they correlate this well, in any of their eight orientations.
_ALIKE = 0.9
_MOST_COMPARED = 1_000


class Seen(NamedTuple):
    is_mask_like: bool
    miniature: bytes


def names_masks(name: str) -> bool:
    return _MASK.search(name) is not None


def refuse_masks(images: Mapping[str, Seen], classes: Collection[str]) -> None:
    """`images` are the readable ones, by their names. A declared class may be named `mask`."""
    keep = "If they are meant to be released, give --keep masks."
    patterns: dict[str, str] = {}
    for pattern, name in _masks(images, classes):
        patterns.setdefault(pattern, name)
    if patterns:
        flags = " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in islice(patterns, _MOST_PATTERNS))
        example = next(iter(patterns.values()))
        raise ShardError(f"Files such as {example!r} seem to be masks. Leave them out with {flags}. {keep}")
    plain = [name for name, seen in images.items() if seen.is_mask_like]
    if len(plain) >= _LEAST_MASKS and _MASK_SHARES[0] < len(plain) / len(images) < _MASK_SHARES[1]:
        raise ShardError(
            f"{len(plain):,} of the images, such as {plain[0]!r}, have only a few levels on black, as masks do. "
            f"Leave them out with --exclude. {keep}"
        )


def refuse_versions(images: Mapping[str, Seen]) -> None:
    """For a set without persons, in which each version would be a unit of its own."""
    additions: dict[tuple[str, str], str] = {}
    for addition, name in _versions(images):
        additions.setdefault(addition, name)
    if additions:
        example = next(iter(additions.values()))
        remedy = f"make each photograph's versions one person with --person-pattern {_originals(list(additions))}"
    elif example := next(filter(_NAMELESS_VERSION.search, images), ""):
        remedy = "name each file's original as its person, in a table for --persons"
    else:
        return
    raise ShardError(
        f"Files such as {example!r} seem to be augmented copies or other versions of one photograph, which would then "
        f"be protected only as a group. Leave them out with --exclude, or {remedy}. If they are photographs of their "
        "own, give --keep versions."
    )


def _masks(images: Mapping[str, Seen], classes: Collection[str]) -> Iterator[tuple[str, str]]:
    """An `--exclude` for each mask, and its name."""
    telling = dict.fromkeys(filter(_MASK.search, images))
    if not telling:
        return
    uses = Counter(map(stem_of, images))
    of_scans = {_core(name) for name in images if name not in telling}
    for name in telling:
        *folders, _ = name.split("/")
        stem = stem_of(name)
        before, after = _additions(stem, uses)
        folder = next((its for its in folders if _MASK_FOLDER.fullmatch(its) and its not in classes), None)
        is_of_class = any(_MASK.search(its) and its in classes for its in folders)
        if word := _MASK.search(before + after):
            yield f"*{after[: word.end()]}*.*" if after else f"{before}*.*", name
        elif folder and uses[stem] > 1:
            yield folder, name
        elif not is_of_class and (_core(name) in of_scans or images[name].is_mask_like):
            yield _pattern_for_mask(name), name


def _versions(images: Mapping[str, Seen]) -> Iterator[tuple[tuple[str, str], str]]:
    """Expressions for what each version has before and after its original's name, and the version's name.

    Where no word says that it is one, the two pictures must look alike.
    """
    by_stem = {stem_of(name): name for name in images}
    by_path = {without_extension(name): name for name in images}
    tails = {name: tail for name in images if (tail := _VERSION_TAIL.search(stem_of(name), 1))}
    families = Counter(tail.string[: tail.start()] for tail in tails.values())
    cores = Counter(map(_core, images)) if any(map(_VERSION.search, images)) else {}
    doubts = []
    for name in images:
        stem = stem_of(name)
        before, after = _additions(stem, by_stem)
        addition = _any_numbers(before), _any_numbers(after)
        family = stem[: tails[name].start()] if name in tails else ""
        if family and families[family] + (family in by_stem) > 1:
            yield ("", re.escape(tails[name][0])), name
        elif _VERSION.search(before + after):
            yield addition, name
        elif cores and _VERSION.search(name) and cores[_core(name)] > 1:
            word = _VERSION.match(stem)
            yield (word[0] + _SEPARATOR.pattern if word else "", ""), name
        elif (twin := by_path[without_extension(name)]) != name:
            doubts.append((("", ""), name, twin))
        elif before or after:
            doubts.append((addition, name, by_stem[stem[len(before) : len(stem) - len(after)]]))
    for addition, name, original in doubts[:: 1 + len(doubts) // _MOST_COMPARED]:
        if _look_alike(images[name].miniature, images[original].miniature):
            yield addition, name


def _look_alike(first: bytes, second: bytes) -> bool:
    ours, theirs = (np.frombuffer(its, np.uint8).reshape(MINIATURE_SIDE, -1).astype(float) for its in (first, second))
    ours -= ours.mean()
    theirs -= theirs.mean()
    best = max((np.rot90(side, turns) * theirs).sum() for side in (ours, ours.T) for turns in range(4))
    return bool(best > _ALIKE * np.linalg.norm(ours) * np.linalg.norm(theirs))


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
    return shlex.quote(rf"{start}([^/]+?){end}(?:\.\w+)?$")


def _any_numbers(text: str) -> str:
    return re.sub(r"\d+", r"\\d+", re.escape(text))
