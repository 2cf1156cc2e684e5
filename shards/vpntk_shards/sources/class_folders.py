"""A folder with one subfolder for each class."""

from ..errors import ShardError
from ..files import Listing, is_hidden, read_image_file
from ..names import class_name, in_order
from .base import SPLIT_NAMES, Options, Source


def read(listing: Listing, options: Options) -> Source:
    root = listing.root
    names = [name for name in listing.images if "/" in name]
    folders = [name.partition("/")[0] for name in names]
    if not names:
        if any(name.endswith(".tar") for name in listing.others):
            raise ShardError(f"{root} holds tars, not images. Index them instead of packing them.")
        raise ShardError(
            f"{root} has no class folders with images in them. Sort the images into one folder for each class, "
            "or give a table with --labels."
        )
    if all(folder.lower() in SPLIT_NAMES for folder in set(folders)) and all(name.count("/") > 1 for name in names):
        raise ShardError(f"The folders in {root} are splits, not classes. Pack one, such as {root / max(folders)}.")
    options.refuse("class folders", "split")
    # An empty folder is a class without images. One that holds only other files, such as notes, is no class.
    occupied = {name.partition("/")[0] for name in listing.others if not is_hidden(name.rpartition("/")[2])}
    empty = {path.name for path in root.iterdir() if path.is_dir() and not is_hidden(path.name)} - occupied
    classes = {folder: class_name(folder) for folder in empty.union(folders)}
    return Source(
        names=names,
        labels=[classes[folder] for folder in folders],
        images=(read_image_file(root / name) for name in names),
        root=root,
        classes=in_order(classes.values()),
        skipped=sorted(listing.others + [name for name in listing.images if "/" not in name]),
    )
