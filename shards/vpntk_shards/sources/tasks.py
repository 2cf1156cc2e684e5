"""Classes made from yes-or-no attributes, as CelebA has them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..classes import excerpt
from ..errors import ShardError
from ..names import number_text
from ..tables import column_key

_NAMED = {
    "gender": (("Male",), ("female", "male")),
    "hair": (("Black_Hair", "Blond_Hair", "Brown_Hair"), ("black", "blond", "brown")),
}
_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("-1", "0", "false", "no", "n"), False),
}


@dataclass(frozen=True)
class Task:
    """With one attribute, the classes are its no and its yes. With several, an image must have exactly one."""

    columns: tuple[int, ...]
    classes: tuple[str, ...]

    def label(self, flags: Sequence[bool]) -> str | None:
        if len(self.columns) == 1:
            return self.classes[flags[0]]
        return self.classes[flags.index(True)] if sum(flags) == 1 else None


def is_named_task(name: str | None) -> bool:
    return column_key(name or "") in _NAMED


def find_task(name: str, attributes: Sequence[str], where: object) -> Task:
    keys = [column_key(attribute) for attribute in attributes]
    wanted, classes = _NAMED.get(column_key(name), ((name,), ()))
    for attribute in wanted:
        if column_key(attribute) not in keys:
            raise ShardError(
                f"{where} has no attribute {attribute!r}. --task takes gender, hair or one of: {excerpt(attributes)}."
            )
    columns = tuple(keys.index(column_key(attribute)) for attribute in wanted)
    return Task(columns, classes or (f"not_{keys[columns[0]]}", keys[columns[0]]))


def flag(value: object) -> bool | None:
    """An attribute's value as yes or no, or None if it is neither."""
    return _FLAGS.get(number_text(str(value)).lower())
