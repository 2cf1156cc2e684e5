"""From a source's labels to class indices."""

from collections import Counter
from collections.abc import Sequence

from .errors import ShardError
from .names import folded, number_text


def class_indices(labels: Sequence[str], classes: Sequence[str]) -> list[int]:
    """The index in `classes` of each label.

    A label is a class's name, in any letter case that is unambiguous. If no class is named by a number,
    and every label is one, labels are positions in `classes`.
    """
    spellings = Counter(map(folded, classes))
    loose = {folded(name): index for index, name in enumerate(classes) if spellings[folded(name)] == 1}
    exact = {name: index for index, name in enumerate(classes)}
    numbers = {number_text(name): index for index, name in enumerate(classes)}
    distinct = dict.fromkeys(labels)
    if all(map(str.isdecimal, distinct)) and not any(map(str.isdecimal, numbers)):
        exact = {str(index): index for index in range(len(classes))}
    indices = {}
    for label in distinct:
        index = exact.get(label, loose.get(folded(label), numbers.get(label)))
        if index is None:
            raise ShardError(
                f"The source has the label {label!r}, which is not among the classes ({excerpt(classes)}). "
                "Add it to --classes, or take its images out of the source."
            )
        indices[label] = index
    return [indices[label] for label in labels]


def excerpt(names: Sequence[str], most: int = 50) -> str:
    return ", ".join(names[:most]) + (", …" if len(names) > most else "")
