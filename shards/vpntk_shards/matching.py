"""Which file a table's cell means. Cells are only compared with a listing, so none can reach a file outside it."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Container, Sequence
from itertools import accumulate
from typing import NamedTuple
from urllib.parse import unquote

from .errors import ShardError
from .files import without_extension
from .names import composed, number_text, split_named_in, tidied

# As a `--path-prefix`, it stands for any folders.
ANY_FOLDERS = "*"
# What a labelling tool's address has around a file's path: a query that holds it, one that follows it, and a random
# start of an uploaded name.
_ADDED_BY_SERVERS = re.compile(r"\?d=|\?.*|(?<![^/])[0-9a-f]{8}(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})?-(?=[^/]+$)")


def _slashed(name: str) -> str:
    return composed(name).replace("\\", "/").removeprefix("./")


def _folded(name: str) -> str:
    return tidied(unicodedata.normalize("NFKC", _slashed(name))).casefold()


def _stem(name: str) -> str:
    return without_extension(_folded(name))


def _unpadded(name: str) -> str:
    """Spreadsheets take the zeros off an id, and data frames add `.0`."""
    folder, slash, last = _stem(name).rpartition("/")
    last = number_text(last)
    return folder + slash + ((last.lstrip("0") or "0") if last.isdecimal() else last)


def _spellings(cell: str) -> list[str]:
    """The cell, and then what it was before a server named it. An id without an image's extension stays whole."""
    saved = unquote(_ADDED_BY_SERVERS.sub("", _slashed(cell)))
    return [cell] if saved == cell or without_extension(saved) == saved else [cell, saved]


def _number_in(folder: str) -> str:
    """Folders such as `s500` and `patient007` are listed by their numbers. Any other is listed by its name."""
    return re.sub(r"^\D+0*(?=\d+$)", "", _unpadded(folder.rpartition("/")[2]))


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


class _Hit(NamedTuple):
    """A file that a cell names once its first folders are dropped."""

    position: int
    dropped: tuple[str, ...]
    # Whether the file lies in folders that the cell does not name.
    is_moved: bool


class FileNames:
    """An exact path wins. Failing that, letter case may differ, then the extension; then leading folders may be
    absent, and last a number's leading zeros. A cell that fits several files is refused.
    """

    # How both sides are spelt, and whether a cell must be the whole path or only its end.
    _TRIES: tuple[tuple[Callable[[str], str], bool], ...] = (
        (_slashed, True),
        (_folded, True),
        (_stem, True),
        (_folded, False),
        (_stem, False),
        (_unpadded, False),
    )

    def __init__(self, names: Sequence[str], folder: str = "", near: str = "", excluded: Container[str] = ()) -> None:
        """`folder` is the name of the listed folder. `near` is the one within it that a table speaks of first.

        A cell means an `excluded` file only if no other fits it as well.
        """
        self._excluded = excluded
        self.names = names
        self._folder = _folded(folder)
        self._near = near
        self._indexes: dict[object, dict[str, list[int]]] = {}

    def find(self, cell: str, split: str | None = None) -> int | None:
        """The position of the file. Of several, that near the table or in a folder named after `split` is taken."""
        fits = (self._near and self._fits(self._near + _slashed(cell), whole=True)) or self._fits(cell)
        if len(fits) > 1:
            fits = [at for at in fits if self.names[at].startswith(self._near)] or fits
        if len(fits) > 1 and split is not None:
            fits = [at for at in fits if split_named_in(_folder_of(self.names[at])) == split] or fits
        return self._only(cell, fits)

    def match(
        self, cells: Sequence[str], splits: Sequence[str | None] | None = None, prefix: str | None = None
    ) -> list[int | None]:
        """`find` for a whole column, whose paths may start above the listed folder, or in folders that are gone.

        `prefix` declares that start. Without it, a column whose cells disagree about it is refused.
        """
        splits = splits or [None] * len(cells)
        if prefix is not None:
            return [self._find_behind(prefix, cell, split) for cell, split in zip(cells, splits, strict=True)]
        found = [self._find_any(cell, split) for cell, split in zip(cells, splits, strict=True)]
        self._refuse_namesakes_afar(cells, found)
        hits = {row: hit for row, at in enumerate(found) if at is None and (hit := self._elsewhere(cells[row]))}
        through_folder = {row: hit for row, hit in hits.items() if not hit.is_moved and hit.dropped[-1] == self._folder}
        for row, hit in through_folder.items():
            found[row] = hit.position
        parents = {hit.dropped[:-1] for hit in through_folder.values()}
        # A file that a cell names by its path is not also meant by a cell that names another folder.
        for is_moved in (False, True):
            taken = set(found) - {None}
            for row, hit in hits.items():
                if hit.is_moved != is_moved or hit.position in taken:
                    continue
                if taken if is_moved else hit.dropped[:-1] in parents:
                    start = next((its.dropped for at, its in hits.items() if found[at] is not None), (".",))
                    raise self._in_doubt(cells[row], hit, "/".join(start))
                found[row] = hit.position
        if not taken:
            for cell in cells:
                self.find(_slashed(cell).rpartition("/")[2])  # Refuses a name that fits several files.
        return found

    def groups(
        self, cells: Sequence[str], splits: Sequence[str | None] | None = None, prefix: str | None = None
    ) -> list[list[int]]:
        """`match`, where a cell may also name a folder, such as a patient's or a study's, and so all files in it."""
        splits = splits or [None] * len(cells)
        folders = self._folders(cells, splits) if prefix is None else {}
        others = [row for row in range(len(cells)) if row not in folders]
        files = self.match([cells[row] for row in others], [splits[row] for row in others], prefix)
        if not folders:
            return [[] if at is None else [at] for at in files]
        for row in (row for row, at in zip(others, files, strict=True) if at is not None):
            raise ShardError(
                f"{cells[row]!r} names a file, and {cells[min(folders)]!r} a folder. If all rows name folders, end "
                "each with a slash. If all name files, of which some are absent, give --path-prefix ."
            )
        return [folders.get(row, []) for row in range(len(cells))]

    def _folders(self, cells: Sequence[str], splits: Sequence[str | None]) -> dict[int, list[int]]:
        """The files of each row that names a folder, and no single file."""
        bare = [(row, cell.rstrip("/\\")) for row, cell in enumerate(cells) if without_extension(cell) == cell]
        within: dict[str, list[int]] = {}
        for position, name in enumerate(self.names if bare else ()):
            for folder in accumulate(name.split("/")[:-1], "{}/{}".format):
                within.setdefault(folder, []).append(position)
        by_number: dict[str, list[int]] = {}
        for position, folder in enumerate(within):
            by_number.setdefault(_number_in(folder), []).append(position)
        excluded = {folder for folder, its in within.items() if all(self.names[at] in self._excluded for at in its)}
        folders = FileNames(list(within), self._folder, self._near, excluded)
        found = {}
        for row, cell in bare if within else ():
            if (numbered := by_number.get(_number_in(_slashed(cell)))) and len(self._fits(cells[row])) != 1:
                at = folders.match([cell], [splits[row]])[0]
                if at is None and number_text(cell).isdecimal():
                    at = folders._only(cell, numbered)
                if at is not None:
                    found[row] = within[folders.names[at]]
        return found

    def _find_any(self, cell: str, split: str | None) -> int | None:
        if (position := self.find(cell, split)) is not None:
            return position
        return next((self.find(saved, split) for saved in _spellings(cell)[1:]), None)

    def _find_behind(self, prefix: str, cell: str, split: str | None) -> int | None:
        parts = _slashed(cell).split("/")
        start = _folded(prefix).rstrip("/").split("/")
        if prefix == ANY_FOLDERS:
            parts = parts[-1:]
        elif list(map(_folded, parts[: len(start)])) == start:
            parts = parts[len(start) :]
        return self._find_any("/".join(parts), split)

    def _elsewhere(self, cell: str) -> _Hit | None:
        """By the end of the cell that is a file's whole path, or else by a name that only one file has."""
        paths = [_slashed(spelling).split("/") for spelling in _spellings(cell)]
        tries = [(parts, start, False) for parts in paths for start in range(1, len(parts))]
        tries += [(parts, len(parts) - 1, True) for parts in paths if len(parts) > 1]
        for parts, start, is_moved in tries:
            end = "/".join(parts[start:])
            fits = self._fits(self._near + end, whole=True) or self._fits(end, whole=not is_moved)
            if len(fits) == 1 or (fits and not is_moved):
                self._only(cell, fits)
                its_split = split_named_in(f"{self._folder}/{_folder_of(self.names[fits[0]])}")
                is_other_split = its_split and split_named_in("/".join(parts[:-1])) not in (None, its_split)
                return None if is_other_split else _Hit(fits[0], tuple(map(_folded, parts[:start])), is_moved)
        return None

    def _refuse_namesakes_afar(self, cells: Sequence[str], found: Sequence[int | None]) -> None:
        """A table that reaches beyond its own folder cannot rely on that folder to tell namesakes apart."""
        if self._near and any(at is not None and not self.names[at].startswith(self._near) for at in found):
            for cell, at in zip(cells, found, strict=True):
                if at is not None and self.names[at].startswith(self._near):
                    self._only(cell, self._fits(cell))

    def _in_doubt(self, cell: str, hit: _Hit, prefix: str) -> ShardError:
        return ShardError(
            f"{cell!r} may be {self.names[hit.position]!r}, or a file that is absent: other rows name their folders "
            f"in another way. Declare where the paths start with --path-prefix {shlex.quote(prefix)}, or go by the "
            f"files' names alone with --path-prefix '{ANY_FOLDERS}'."
        )

    def _only(self, cell: str, fits: Sequence[int]) -> int | None:
        if len(fits) > 1:
            raise ShardError(
                f"{cell!r} could be {self.names[fits[0]]!r} or {self.names[fits[1]]!r}. "
                "Give each file's full relative path, or give a narrower folder as the source."
            )
        return fits[0] if fits else None

    def _fits(self, cell: str, whole: bool = False) -> list[int]:
        for form, is_whole in self._TRIES:
            if is_whole or not whole:
                wanted = form(cell)
                if fits := self._index(form, 0 if is_whole else wanted.count("/") + 1).get(wanted):
                    return [at for at in fits if self.names[at] not in self._excluded] or fits[:1]
        return []

    def _index(self, form: Callable[[str], str], parts: int) -> dict[str, list[int]]:
        """The names by their last `parts` parts, or by all of them for 0."""
        if (form, parts) not in self._indexes:
            index = self._indexes[form, parts] = {}
            for position, name in enumerate(map(form, self.names)):
                if name.count("/") >= parts - 1:
                    index.setdefault("/".join(name.split("/")[-parts:]), []).append(position)
        return self._indexes[form, parts]
