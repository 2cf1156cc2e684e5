"""A private picture of what the model will see, to be looked at before any budget is spent."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from .files import CONTACT_SHEET
from .images import Converted, decode_square

_SIDE, _GAP, _TITLE = 96, 4, 16
COLUMNS, MOST_CLASSES = 10, 40


class ContactSheet:
    """A row for each of the first classes. The images with the lowest hashes are an even sample of a class."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes[:MOST_CLASSES]
        self._rows: list[dict[int, Image.Image]] = [{} for _ in self._classes]

    def add(self, image: Converted, label: int) -> None:
        if label >= len(self._rows) or image.fault is not None:
            return
        row = self._rows[label]
        is_wanted = image.content not in row and (len(row) < COLUMNS or image.content < max(row))
        if is_wanted and (square := decode_square(image.data, _SIDE)) is not None:
            row[image.content] = Image.fromarray(square).resize((_SIDE, _SIDE), Image.Resampling.NEAREST)
            if len(row) > COLUMNS:
                del row[max(row)]

    def save(self, folder: Path) -> None:
        columns, height = max(3, *map(len, self._rows)), _TITLE + _SIDE + _GAP
        sheet = Image.new("RGB", (_GAP + columns * (_SIDE + _GAP), _TITLE + height * len(self._rows)), "white")
        pen = ImageDraw.Draw(sheet)
        pen.text((_GAP, 2), "PRIVATE: real images, as the model will see them", fill="darkred")
        for number, (name, row) in enumerate(zip(self._classes, self._rows, strict=True)):
            top = _TITLE + number * height
            pen.text((_GAP, top + 2), f"{number}: {' '.join(name.split())[:80]}", fill="black")
            for column, key in enumerate(sorted(row)):
                sheet.paste(row[key], (_GAP + column * (_SIDE + _GAP), top + _TITLE))
        sheet.save(folder / CONTACT_SHEET, compress_level=1)
