"""A folder with a subfolder for each class, or with such folders in each of its splits; or images without classes.

Given the classes, an image's class and split follow from its own path. Where they are not declared, only their
names are guessed from the whole folder, and a release publishes those.
"""

import os
import shlex
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..classes import UNLABELLED, ClassNames
from ..errors import ShardError
from ..files import Listing, is_hidden
from ..names import SPLIT_NAMES, class_name, in_order, split_named_in
from ..persons import person_named_in
from . import advice
from .base import Options, Source, Split, read_files, split_note

# The folders from the source down to an image.
Folders = tuple[str, ...]
# A split's folder lies at the top, or within one wrapping folder.
_SPLIT_DEPTHS = (0, 1)


class _Place(NamedTuple):
    split: Split
    # Down to the class's folder.
    folders: Folders

    @property
    def label(self) -> str:
        return class_name(self.folders[-1])


def splits(listing: Listing) -> set[str]:
    return {place.split for place in _places(_folders(listing.images).values(), None).values() if place.split}


def split_of_folders(folders: Iterable[str], label: str | None = None) -> Split:
    """For an image whose class is not its folder. A folder that is named like its class is no split."""
    names = (folder.lower() for folder in folders)
    return next((SPLIT_NAMES[name] for name in names if name in SPLIT_NAMES and name != (label or "").lower()), None)


def read(listing: Listing, options: Options) -> Source:
    root = listing.root
    images = [name for name in listing.images if not options.excludes(name)]
    folders = _folders(images)
    if options.unlabelled:
        places = {path: _Place(split_of_folders(path), (UNLABELLED,)) for path in folders.values()}
    else:
        places = _places(folders.values(), options.classes)
    if not places:
        raise ShardError(advice.without_class_folders(listing))
    if options.by or options.label_column or options.task:
        raise ShardError(advice.without_table(listing, options))
    options.refuse_columns("class folders without --labels")
    place_of = [places.get(folders[name.rpartition("/")[0]]) for name in images]
    found = {place.split for place in places.values()}
    chosen = options.chosen_splits(found, root)
    inside = {place: place.label for place in places.values() if place.split in chosen}
    labels = {name: inside[place] for name, place in zip(images, place_of, strict=True) if place in inside}
    classes = [UNLABELLED]
    notes = split_note(chosen, (place.split for place in place_of if place))
    if not options.unlabelled:
        _refuse_two_trees(root, inside, options)
        _refuse_unread_classes(listing, inside, options)
        classes = in_order([*inside.values(), *_empty_classes(root, inside, options)])
        notes += advice.on_label_files(listing)
        if options.classes is None:
            notes += _doubts(root, classes, {path: place for path, place in places.items() if place in inside})
    unplaced = [name for name, place in zip(images, place_of, strict=True) if place is None]
    if unplaced:
        notes.append(f"Images outside the class folders are skipped: {len(unplaced):,}, such as {unplaced[0]!r}.")
    excluded = set(listing.images).difference(images) if options.exclude else ()
    return Source(
        names=list(labels),
        labels=list(labels.values()),
        images=partial(read_files, root, list(labels)),
        root=root,
        classes=classes,
        is_partly_split=None in found - chosen,
        skipped=sorted([*listing.others, *unplaced, *excluded]),
        notes=notes,
    )


def _folders(images: Iterable[str]) -> dict[str, Folders]:
    """Each folder that holds an image, with its parts."""
    folders = dict.fromkeys(name.rpartition("/")[0] for name in images)
    return {folder: tuple(folder.split("/")) if folder else () for folder in folders}


def _places(paths: Collection[Folders], classes: Sequence[str] | None) -> dict[Folders, _Place]:
    """The place of each folder of images that has one."""
    guessed = _guessed_depths([path for path in paths if path])
    names = ClassNames(classes or in_order(class_name(path[depth]) for path, depth in guessed.items()))
    depths = {path: depth for path in paths if (depth := _class_depth(path, names, bool(classes))) is not None}
    parents = {path[:depth] for path, depth in depths.items()}
    for path in set(paths).difference(depths):
        # Where a class should be, an undeclared folder gives a label. That is refused, and not skipped in silence.
        beside = [depth for depth in range(len(path)) if path[:depth] in parents]
        if beside:
            depths[path] = beside[-1]
        elif path in guessed and (guessed[path] or not parents):
            depths[path] = guessed[path]
    return {path: _place(path, depths[path]) for path in paths if path in depths}


def _class_depth(path: Folders, names: ClassNames, by_position: bool) -> int | None:
    """Which folder is the class: that after a split's folder, or else the first that names one."""
    after_split = [depth + 1 for depth in _SPLIT_DEPTHS if depth + 1 < len(path) and split_named_in(path[depth])]
    for find in (names.by_name, names.by_position) if by_position else (names.by_name,):
        for depth in (*after_split, *range(len(path))):
            if find(class_name(path[depth])) is not None:
                return depth
    return None


def _place(path: Folders, depth: int) -> _Place:
    below = SPLIT_NAMES.get("".join(path[depth + 1 : depth + 2]).lower())
    return _Place(split_named_in("/".join(path[:depth])) or below, path[: depth + 1])


def _guessed_depths(paths: Sequence[Folders]) -> dict[Folders, int]:
    """Where the classes seem to be: under `CLASS/`, `SPLIT/CLASS/` or `ONE/SPLIT/CLASS/`."""
    is_wrapped = len({path[0] for path in paths}) == 1
    for depth in _SPLIT_DEPTHS if is_wrapped else _SPLIT_DEPTHS[:1]:
        named = _split_folders([path[depth:] for path in paths if path[depth:]])
        depths = {
            # Unpacking often doubles a folder, as in `train/train/CLASS/`.
            path: depth + 1 + (len(path) > depth + 2 and path[depth] == path[depth + 1])
            for path in paths
            if len(path) > depth + 1 and path[depth] in named
        }
        if depths or (named and depth == 0):
            return depths
    return dict.fromkeys(paths, 0)


def _split_folders(paths: Sequence[Folders]) -> set[str]:
    """The top folders that are splits. A `train` beside `car` and `ship` is a class."""
    tops = {path[0] for path in paths}
    nested = {path[0] for path in paths if len(path) > 1}
    exact = {top for top in tops if top.lower() in SPLIT_NAMES}
    if exact == tops and (nested or len(tops) > 1):
        return exact
    # Names such as `seg_train`, or further folders, need two splits and classes within to be believed.
    named = {top: split for top in tops if (split := split_named_in(top))}
    has_two = len({named[top] for top in named if top in nested or top in exact}) > 1
    has_training = any(named.get(top) == "train" for top in nested)
    return set(named) if has_two and has_training else set()


def _refuse_two_trees(root: Path, places: Iterable[_Place], options: Options) -> None:
    """Class folders at two depths, or in two wrapping folders, are as a rule two versions of the same images.

    The folders of splits and of persons are no such wrapping.
    """
    trees: dict[Folders, _Place] = {}
    for place in places:
        path = "/".join(place.folders) + "/"
        match = options.person_pattern and options.person_pattern.search(path)
        person = match[min(match.re.groups, 1)] if match else person_named_in(path)
        wrapping = (its for its in place.folders[:-1] if not person or person not in its)
        trees.setdefault(tuple("" if split_named_in(folder) else folder for folder in wrapping), place)
    if len(trees) > 1:
        first, *_, last = sorted((place.folders for place in trees.values()), key=len)
        other = shlex.quote("/" + "/".join(last[:-1]))
        raise ShardError(
            f"{root} has class folders in several places, such as {'/'.join(first)!r} and {'/'.join(last)!r}, which "
            f"may be versions of the same images. Give a narrower folder, or leave one out with --exclude {other}. "
            "If each is a person's folder, say so with --person-pattern '^([^/]+)/'."
        )


def _refuse_unread_classes(listing: Listing, places: Collection[_Place], options: Options) -> None:
    """A class whose folder holds only files of other forms would be released empty, or be missed."""
    known = {place.folders for place in places}
    parents = {folders[:-1] for folders in known}
    declared = ClassNames(options.classes or ())
    for name in listing.others:
        parts = tuple(name.split("/"))
        for depth in (depth for depth in range(len(parts) - 1) if parts[:depth] in parents):
            is_lost = parts[: depth + 1] not in known and declared.by_name(class_name(parts[depth])) is not None
            if is_lost and not any(map(is_hidden, parts)):
                step = "".join(advice.on_foreign_files([name])) or f"{name!r} is not named as an image is. Convert it."
                raise ShardError(f"No file of the class {parts[depth]!r} can be read. {step} Or --exclude its files.")


def _empty_classes(root: Path, places: Iterable[_Place], options: Options) -> list[str]:
    """An empty folder is a class without images. One that holds only other files, such as notes, is no class."""
    known = {root.joinpath(*place.folders) for place in places}
    beside = (path for parent in {path.parent for path in known} for path in parent.iterdir() if path not in known)
    return [
        class_name(folder.name)
        for folder in beside
        if folder.is_dir()
        and not is_hidden(folder.name)
        and not options.excludes(folder.relative_to(root).as_posix())
        and all(is_hidden(path.name) or path.is_dir() for path in folder.rglob("*"))
    ]


def _doubts(root: Path, classes: Sequence[str], places: dict[Folders, _Place]) -> list[str]:
    """Notes on guessed classes that may be none. Refuses folders that are as likely to be something else."""
    within: dict[Folders, set[str]] = {}
    for path, place in places.items():
        within.setdefault(place.folders, set()).update(path[len(place.folders) :][:1])
    notes = []
    for folders, subfolders in within.items():
        is_like_split = folders[-1].lower() in SPLIT_NAMES
        if is_like_split and len(folders) == 1 and len(subfolders) > 1:
            raise ShardError(
                f"{root.joinpath(*folders)} may be a class, or a split with the classes "
                f"{', '.join(sorted(subfolders)[:10])}. Declare the classes with --classes."
            )
        if is_like_split:
            notes.append(f"The folder {folders[-1]!r} is taken for a class. If it is a split, pack that folder alone.")
    shared = set.intersection(*within.values()) if len(within) > 1 else set()
    if len(shared) > 1 and all(subfolders == shared for subfolders in within.values()):
        raise ShardError(
            f"Each class has the same folders within it ({', '.join(sorted(shared)[:10])}). If those are the classes, "
            f"and the outer folders are versions of the same images, pack {root.joinpath(*min(within))} alone. "
            "Otherwise declare the classes with --classes."
        )
    if len(classes) == 1 and len(places) > 1:
        common = os.path.commonpath(["/".join(path) for path in places])
        depth = len(Path(common).parts)
        inner = sorted({path[depth] for path in places if len(path) > depth})
        raise ShardError(
            f"There is only one class, {classes[0]!r}. If the folders within it are the classes "
            f"({', '.join(inner[:10])}), pack {root / common}. Otherwise declare it with --classes."
        )
    return notes
