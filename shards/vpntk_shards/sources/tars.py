"""WebDataset tars as a source for `pack`, also compressed ones, which cannot be read in place."""

import re
import tarfile
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ..classes import UNLABELLED, conditions_of
from ..errors import ShardError
from ..files import Listing, has_image_extension, is_hidden
from ..manifest import MANIFEST
from ..names import in_order, split_named_in
from ..persons import person_key
from ..threads import in_threads
from ..webdatasets import UNPACK, Files, field_of, image_of, is_tar_name, label_of, members, repeated_key, tar_errors
from .base import Options, Source

_HELD_OUT = re.compile(r"(?i:(?<![a-z])(?:dev|eval|h[eo]ld[_-]?out|val|test))|Dev|Eval|Val|Test")


class _Row(NamedTuple):
    tar: str
    key: str
    label: str
    conditions: tuple[str, ...]
    person: str


def tars_in(listing: Listing) -> list[str]:
    """A folder's tars, unless it has images in folders, as it does when they are already unpacked."""
    if any("/" in name for name in listing.images):
        return []
    return [name for name in listing.others if is_tar_name(name) and not any(map(is_hidden, name.split("/")))]


def splits(names: Collection[str]) -> set[str]:
    """Beside tars whose names give a split, the others are for training."""
    named = {split_named_in(name) for name in names}
    return {split or "train" for split in named} if named != {None} else set()


def of_split(names: Sequence[str], options: Options, where: str | Path) -> tuple[list[str], list[str]]:
    """The tars of the chosen split, and a note on the others. Tars that are all of one split need no choice."""
    offered = splits(names)
    if len(offered) < 2 and options.split is None:
        return list(names), _on_held_out(names)
    split = options.chosen_split(offered, Path(where))
    chosen = [name for name in names if (split_named_in(name) or "train") == split]
    others = sorted(set(names).difference(chosen))
    note = f"Only the tars of the split {split!r} are read, and not {len(others):,} others"
    notes = [f"{note}, such as {others[0]!r}. --split chooses another."] if others else []
    return chosen, notes + _on_held_out(chosen)


def _on_held_out(names: Sequence[str]) -> list[str]:
    """A note on tars that are read together though some seem held out, by a word that is not taken for a split's."""
    doubtful = [name for name in names if _HELD_OUT.search(name)]
    if not 0 < len(doubtful) < len(names):
        return []
    return [
        f"Tars such as {doubtful[0]!r} may be a validation or test split, and are read with the others. If they are, "
        "move them into a folder named valid or test."
    ]


def read(root: Path, names: Sequence[str], options: Options) -> Source:
    if (root / MANIFEST).is_file() and any(name.startswith("shard-") for name in names):
        raise ShardError(f"{root} holds shards that are already packed. Give it to `vpntk embed` or `vpntk run`.")
    if options.labels is not None or options.task is not None:
        raise ShardError(
            f"Tars hold their own labels, in KEY.cls or in a field of KEY.json that --label-column names. "
            f"To use --labels or --task instead, {UNPACK}."
        )
    options.refuse("tars", "split_column", *(("file_column",) if options.persons is None else ()))
    chosen, notes = of_split(names, options, root)
    for name in chosen:
        if (plain := name.rpartition(".")[0].removesuffix(".tar") + ".tar") != name and plain in chosen:
            raise ShardError(f"{root} has both {plain} and {name}, so images would count twice. Move one away.")
    listed = [row for rows in in_threads(partial(_list, root, options), chosen) for row in rows]
    rows = [row for row in listed if row.label]
    labels = [row.label for row in rows]
    return Source(
        names=[f"{row.tar}/{row.key}" for row in rows],
        labels=labels,
        conditions=[row.conditions for row in rows] if options.by else None,
        persons=[row.person for row in rows] if _person_field(options) else None,
        images=partial(_images, root, [row.tar for row in rows], [row.key for row in rows]),
        classes=in_order(labels),
        left_out=len(listed) - len(rows),
        notes=notes,
    )


def person_of(key: str, files: Files, options: Options, where: str) -> str:
    """From the field of `KEY.json` that --person-column names. Empty if none is named."""
    if (field := _person_field(options)) is None:
        return ""
    if not (person := person_key(field_of(key, files, field, "--person-column", where))):
        raise ShardError(f"In {where}, {key}.json has no person under {field!r}. Fill it in, or remove the sample.")
    return person


def _person_field(options: Options) -> str | None:
    """With a table of persons, the column is that table's."""
    return options.person_column if options.persons is None else None


def _list(root: Path, options: Options, name: str) -> list[_Row]:
    where = str(root / name)
    rows: dict[str, _Row] = {}
    for key, files in _samples(root / name, with_images=()):
        if image_of(key, files, where) is None:
            continue
        if key in rows:
            raise repeated_key(repr(key), where)
        label = UNLABELLED if options.unlabelled else label_of(key, files, options.label_column, where)
        conditions = conditions_of(options.by, [field_of(key, files, by.column, "--by", where) for by in options.by])
        if conditions is None:
            label = ""
        rows[key] = _Row(name, key, label, conditions or (), person_of(key, files, options, where) if label else "")
    return list(rows.values())


def _images(root: Path, tars: list[str], keys: list[str], rows: Sequence[int]) -> Iterator[bytes]:
    for name, its_rows in groupby(rows, tars.__getitem__):
        wanted = {keys[row] for row in its_rows}
        for key, files in _samples(root / name, with_images=wanted):
            if key in wanted and (image := image_of(key, files, str(root / name))) is not None:
                wanted.remove(key)
                yield image
            if not wanted:
                break
        else:
            raise ShardError(f"{root / name} has changed while it was packed. Run the command again.")


def _samples(path: Path, with_images: Collection[str]) -> Iterator[tuple[str, Files]]:
    """Each key with its files, in one pass. The images of other keys than those given are left empty."""
    try:
        with tar_errors(str(path)), tarfile.open(path, "r:*") as tar:
            for key, its_members in groupby(members(tar, str(path)), lambda member: member[0]):
                files: dict[str, bytes] = {}
                for _, extension, member in its_members:
                    if extension in files:
                        raise repeated_key(member.name, str(path))
                    is_wanted = key in with_images or not has_image_extension(member.name)
                    stream = tar.extractfile(member) if is_wanted else None
                    files[extension] = stream.read() if stream else b""
                yield key, files
    except OSError as error:
        raise ShardError(f"Cannot read {path}: {error.strerror or error}. Check its path, or restore it.") from error
