"""A sweep's TOML file, and the points of the grid that it describes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated

import msgspec

from vpntk_dist.commands.steps import find_setting, flattened, read_toml
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json

MAX_CELLS = 10_000
MAX_REPEATS = 100
#: As an axis, each of these goes only to the steps after the release, so that it costs no privacy.
_AFTER = {"seed": ("fit", "sample", "evaluate"), "batch_size": ("fit",)}
_PUBLISHED = "published"


class Grid(msgspec.Struct, forbid_unknown_fields=True):
    #: Each table gives options a value or a list of values, and stands for all their combinations.
    grid: list[Json] | Json
    title: str | None = None
    #: Relative to the file.
    source: str | None = None
    test: str | None = None
    #: Each repeat has releases of its own, and so costs privacy.
    repeats: Annotated[int, msgspec.Meta(ge=1, le=MAX_REPEATS)] = 1
    #: What all cells share.
    options: Json = {}


@dataclass(frozen=True)
class Point:
    """One row of the table, which has a cell for each repeat."""

    options: Json
    #: The options that the grid's tables set, as they are shown.
    axes: Json
    #: An accuracy in percent to show beside ours.
    published: float | None

    def by_step(self) -> Json:
        """The options for `Steps.of`."""
        routed = [name for name in _AFTER if name in self.axes]
        shared = {name: value for name, value in self.options.items() if name not in routed}
        return {f"{step}.{name}": self.axes[name] for name in routed for step in _AFTER[name]} | shared

    def matches(self, conditions: Sequence[str]) -> bool:
        """Whether each option that `OPTION=VALUE` conditions name has one of the values given for it."""
        wanted: dict[str, list[str]] = {}
        for condition in conditions:
            name, _, value = condition.partition("=")
            wanted.setdefault(name.replace("-", "_"), []).append(value)
        return all(any(_same(self.options.get(name), text) for text in texts) for name, texts in wanted.items())


def read_grid(file: Path) -> tuple[Grid, list[Point]]:
    if not file.is_file():
        raise UserError(f"{file} is not a file. Give a sweep's TOML file, such as one of those in experiments/.")
    try:
        grid = msgspec.convert(read_toml(file), Grid)
        shared = _typed(flattened(grid.options))
        tables = grid.grid if isinstance(grid.grid, list) else [grid.grid]
        points = [point for table in tables for point in _points(flattened(table), shared)]
    except ValueError as error:
        raise UserError(
            f"{file} is not a valid sweep: {str(error).rstrip('.')}. See the examples in experiments/."
        ) from None
    if not points or any(not {"epsilon", "embed.epsilon"} & set(point.options) for point in points):
        raise UserError(f"{file} must have at least one cell, and an epsilon for each. Add it under [options].")
    return grid, points


def _points(table: Json, shared: Json) -> list[Point]:
    lists = {name: value if isinstance(value, list) else [value] for name, value in table.items()}
    published = msgspec.convert(lists.pop(_PUBLISHED, []), list[float])
    if (count := math.prod(map(len, lists.values()))) > MAX_CELLS:
        raise ValueError(f"a grid has {count:,} cells, and the limit is {MAX_CELLS:,}")
    if published and len(published) != count:
        raise ValueError(f"a grid has {count} cells and {len(published)} published figures")
    axes = [_typed(dict(zip(lists, values, strict=True))) for values in product(*lists.values())]
    return [Point(shared | own, own, published[place] if published else None) for place, own in enumerate(axes)]


def _typed(options: Json) -> Json:
    """Each value in its one spelling, so that 1 and 1.0 name the same release."""
    return {key: find_setting(key).checked(value) for key, value in options.items()}


def _same(value: object, text: str) -> bool:
    return text == (f"{value:g}" if isinstance(value, float) else str(value)) or text == str(value)
