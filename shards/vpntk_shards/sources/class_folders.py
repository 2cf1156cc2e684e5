"""A folder with one subfolder for each class, or with such folders in each of its splits."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ..errors import ShardError
from ..files import TABLE_EXTENSIONS, Listing, is_hidden
from ..names import SPLIT_NAMES, class_name, in_order, split_named_in
from .base import Options, Source, read_files, split_note

# An image's split, if it has one, and the path of its class folder.
Place = tuple[str | None, str]


def places(images: Sequence[str]) -> dict[str, Place]:
    """Each image that has a class: under `CLASS/`, `SPLIT/CLASS/`, `CLASS/SPLIT/` or `ONE/SPLIT/CLASS/`."""
    paths = {name: name.split("/")[:-1] for name in images if "/" in name}
    tops = {parts[0] for parts in paths.values()}
    if splits := _split_folders(list(paths.values())):
        return {n: (splits[p[0]], "/".join(p[:2])) for n, p in paths.items() if p[0] in splits and len(p) > 1}
    if len(tops) == 1 and (splits := _split_folders([parts[1:] for parts in paths.values() if parts[1:]])):
        inner = {n: (splits[p[1]], "/".join(p[:3])) for n, p in paths.items() if len(p) > 2 and p[1] in splits}
        if inner:
            return dict(inner)
    if all(len(parts) > 1 and parts[1].lower() in SPLIT_NAMES for parts in paths.values()):
        return {name: (SPLIT_NAMES[parts[1].lower()], parts[0]) for name, parts in paths.items()}
    return {name: (None, parts[0]) for name, parts in paths.items()}


def _split_folders(paths: list[list[str]]) -> dict[str, str]:
    """The split of each top folder that is one. A `train` beside `car` and `ship` is a class."""
    tops, nested = {parts[0] for parts in paths}, {parts[0] for parts in paths if len(parts) > 1}
    exact = {top: SPLIT_NAMES[top.lower()] for top in tops if top.lower() in SPLIT_NAMES}
    if len(exact) == len(tops) and (nested or len(tops) > 1):
        return exact
    # Names such as `seg_train`, or further folders, need two splits and classes within to be believed.
    named = {top: split for top in tops if (split := split_named_in(top))}
    believed = len({named[top] for top in named if top in nested or top in exact}) > 1 and "train" in {
        named[top] for top in nested.intersection(named)
    }
    return named if believed else {}


def read(listing: Listing, options: Options) -> Source:
    root, found = listing.root, places(listing.images)
    if not found:
        tables = [name for name in listing.others if name.lower().endswith(TABLE_EXTENSIONS)]
        raise ShardError(
            f"{root} has no class folders with images in them. Sort the images into one folder for each class, "
            f"or give a table with --labels{f' {root / tables[0]}' if tables else ''}."
        )
    options.refuse_columns("class folders without --labels")
    offered = {split for split, _ in found.values() if split is not None}
    split = options.chosen_split(offered, root)
    names = [name for name, place in found.items() if place[0] == split]
    folders = {found[name][1] for name in names}
    # An empty folder is a class without images. One that holds only other files, such as notes, is no class.
    for parent in {(root / folder).parent for folder in folders}:
        for path in parent.iterdir():
            if path.is_dir() and not is_hidden(path.name) and not any(_holds_files(path)):
                folders.add(path.relative_to(root).as_posix())
    classes = {folder: class_name(folder.rpartition("/")[2]) for folder in folders}
    tables = [name for name in listing.others if name.lower().endswith(TABLE_EXTENSIONS) and "/" not in name]
    notes = (
        [f"The folders' names are the classes. To use {tables[0]!r} instead, give it with --labels."] if tables else []
    )
    doubtful = [name for name in classes.values() if name.lower() in SPLIT_NAMES]
    notes += [
        f"The folder {name!r} is taken for a class. If it is a split, pack that folder alone." for name in doubtful
    ]
    return Source(
        names=names,
        labels=[classes[found[name][1]] for name in names],
        images=partial(read_files, root, names),
        root=root,
        classes=in_order(classes.values()),
        skipped=sorted(listing.others + [name for name in listing.images if name not in found]),
        notes=split_note(split, (its for its, _ in found.values())) + notes,
    )


def _holds_files(folder: Path) -> Iterator[bool]:
    return (not is_hidden(path.name) and not path.is_dir() for path in folder.rglob("*"))
