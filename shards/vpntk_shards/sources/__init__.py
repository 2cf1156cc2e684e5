"""The kinds of source that `pack` reads, and which of them a path is."""

from pathlib import Path

from ..errors import ShardError
from ..files import Listing, list_folder
from ..persons import read_persons
from ..webdatasets import named_tars
from . import celeba, class_folders, label_table, npz, parquet, tars
from .base import NothingToPackError, Options, Source
from .celeba import is_celeba
from .tasks import is_named_task

__all__ = ["Options", "Source", "is_celeba", "kind_of", "open_source", "splits"]


def splits(source: str | Path) -> set[str]:
    """Which of `train`, `valid` and `test` a source offers without further options. Empty if it has no splits."""
    path, options = Path(source).expanduser(), Options()
    if not path.is_dir():
        return npz.splits(path) if path.is_file() and path.suffix.lower() == ".npz" else set()
    kind, listing = kind_of(path, options)
    if kind == "celeba":
        return celeba.splits(path)
    if kind == "parquet":
        return set(parquet.files_by_split(listing)) - {parquet.NO_SPLIT}
    if kind == "tars":
        return tars.splits(tars.tars_in(listing))
    if kind == "table":
        return label_table.splits(listing, label_table.own_tables(listing, options), options)
    return {split for split, _ in class_folders.places(listing.images).values() if split}


def open_source(source: str | Path, options: Options) -> Source:
    if "://" in str(source):
        raise ShardError(f"The source {source} is a URL. Download it first. Only shards can be read remotely.")
    path = Path(source).expanduser()
    found = _open_folder(path, options) if path.is_dir() else _open_file(path, options)
    if not found.names:
        raise NothingToPackError(
            f"{source} has no image to pack: {found.missing:,} are listed but not on disk, {found.left_out:,} have "
            f"no class, and {len(found.skipped):,} files were skipped. Check the path, the labels and the split."
        )
    if options.persons is not None and found.persons is None:
        columns = options.file_column, options.person_column
        found.persons = read_persons(options.persons, found.names, *columns, folder=path.absolute().name)
    return found


def kind_of(folder: Path, options: Options) -> tuple[str, Listing]:
    """`celeba`, `parquet`, `tars`, `table` or `folders`, and the folder's listing if that was needed to tell."""
    has_columns = options.file_column is not None or options.label_column is not None
    if is_celeba(folder) and options.label_column is None and (options.labels is None or options.task is not None):
        return "celeba", Listing(folder, [], [])
    listing = list_folder(folder)
    names_a_table = options.labels is not None and options.labels.is_file()
    if not names_a_table and parquet.files_by_split(listing):
        return "parquet", listing
    # Images beside the tars are the source if a table lists them.
    if tars.tars_in(listing) and not (listing.images and (options.labels or label_table.own_tables(listing, options))):
        return "tars", listing
    if options.labels is None:
        return "table" if label_table.own_tables(listing, options) else "folders", listing
    # CelebA's attribute file has no name for its first column.
    is_attributes = options.task is not None and not has_columns
    if is_attributes and (is_named_task(options.task) or celeba.is_attribute_file(options.labels)):
        return "celeba", listing
    return "table", listing


def _open_file(path: Path, options: Options) -> Source:
    suffix = path.suffix.lower()
    if named := named_tars(path):
        return tars.read(Path(named[0]), named[1], options)
    if not path.exists():
        raise ShardError(f"The source {path} does not exist. Check its path.")
    if suffix == ".npz":
        return npz.read(path, options)
    if suffix == ".parquet":
        return parquet.read_file(path, options)
    raise ShardError(
        f"The source {path} is not a folder, a tar, a .parquet or an .npz file. Give the folder of the images, "
        "and any table with --labels. If this is an archive, unpack it."
    )


def _open_folder(path: Path, options: Options) -> Source:
    kind, listing = kind_of(path, options)
    if kind == "parquet":
        return parquet.read_folder(listing, options)
    if kind == "tars":
        return tars.read(path, tars.tars_in(listing), options)
    if kind == "table":
        tables = [options.labels] if options.labels else label_table.own_tables(listing, options)
        return label_table.read(listing, tables, options)
    return celeba.read(path, options) if kind == "celeba" or options.task else class_folders.read(listing, options)
