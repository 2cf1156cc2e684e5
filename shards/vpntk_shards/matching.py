"""Which file a table's cell means. Cells are only compared with a listing, so none can reach a file outside it."""

import unicodedata
from collections.abc import Callable, Sequence

from .errors import ShardError
from .files import without_extension
from .names import composed, number_text, split_named_in, tidied


def _plain(name: str) -> str:
    return composed(name).replace("\\", "/").removeprefix("./")


def _folded(name: str) -> str:
    return tidied(unicodedata.normalize("NFKC", _plain(name))).casefold()


def _stem(name: str) -> str:
    return without_extension(_folded(name))


def _unpadded(name: str) -> str:
    """Spreadsheets take the zeros off an id, and data frames add `.0`."""
    folder, slash, last = _stem(name).rpartition("/")
    last = number_text(last)
    return folder + slash + ((last.lstrip("0") or "0") if last.isdecimal() else last)


class FileNames:
    """An exact path wins. Failing that, letter case may differ, then the extension; then leading folders may be
    absent, and last a number's leading zeros. A cell that fits several files is refused.
    """

    # How both sides are spelt, and whether a cell must be the whole path or only its end.
    _TRIES: tuple[tuple[Callable[[str], str], bool], ...] = (
        (_plain, True),
        (_folded, True),
        (_stem, True),
        (_folded, False),
        (_stem, False),
        (_unpadded, False),
    )

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._indexes: dict[object, dict[str, list[int]]] = {}

    def find(self, cell: str, split: str | None = None, whole: bool = False) -> int | None:
        """The position of the file among the names. Of several, that in a folder named after `split` is taken."""
        for form, is_whole in self._TRIES:
            wanted = form(cell)
            if (is_whole or not whole) and (
                fits := self._index(form, 0 if is_whole else wanted.count("/") + 1).get(wanted)
            ):
                if len(fits) > 1 and split is not None:
                    fits = [at for at in fits if split_named_in(self._names[at].rpartition("/")[0]) == split] or fits
                if len(fits) > 1:
                    raise ShardError(
                        f"{cell!r} could be {self._names[fits[0]]!r} or {self._names[fits[1]]!r}. "
                        "Give each file's full relative path, or give a narrower folder as the source."
                    )
                return fits[0]
        return None

    def match(
        self, cells: Sequence[str], splits: Sequence[str | None] | None = None, folder: str = ""
    ) -> list[int | None]:
        """`find` for a whole column, whose paths may also start above the listed folder, which is named `folder`."""
        found = [self.find(cell, split) for cell, split in zip(cells, splits or [None] * len(cells), strict=True)]
        longer = {row: hit for row, at in enumerate(found) if at is None and (hit := self._behind_prefix(cells[row]))}
        # If some paths lead through this folder, those through its siblings mean other files of the same names.
        parents = {prefix[:-1] for prefix, _ in longer.values() if prefix[-1] == _folded(folder)}
        taken = set(found)
        for row, (prefix, at) in longer.items():
            if prefix[-1] == _folded(folder) or (prefix[:-1] not in parents and at not in taken):
                found[row] = at
        return found

    def match_bare(self, cells: Sequence[str]) -> list[int | None]:
        """By the last part of each path alone, for files that were moved since the table was written."""
        return [self.find(_plain(cell).rpartition("/")[2]) for cell in cells]

    def _behind_prefix(self, cell: str) -> tuple[tuple[str, ...], int] | None:
        parts = _plain(cell).split("/")
        for start in range(1, len(parts)):
            if (at := self.find("/".join(parts[start:]), whole=True)) is not None:
                return tuple(map(_folded, parts[:start])), at
        return None

    def _index(self, form: Callable[[str], str], parts: int) -> dict[str, list[int]]:
        """The names by their last `parts` parts, or by all of them for 0."""
        if (form, parts) not in self._indexes:
            index = self._indexes[form, parts] = {}
            for position, name in enumerate(map(form, self._names)):
                if name.count("/") >= parts - 1:
                    index.setdefault("/".join(name.split("/")[-parts:]), []).append(position)
        return self._indexes[form, parts]
