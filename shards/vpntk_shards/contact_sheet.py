"""A private picture of what a release will be made from, to be looked at before any budget is spent."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from .files import CONTACT_SHEET
from .images import Converted, decode_square

COLUMNS = 10
MOST_CLASSES = 40
# The `--size` of most presets.
USUAL_SIZE = 64
# In pixels. A small image is enlarged without smoothing, so that its own pixels show.
_LEAST_CELL = 96
_LARGEST_CELL = 256
_GAP = 4
_TITLE = 16
# The title needs this width, and a class's name is cut to this many letters.
_LEAST_WIDTH = 420
_LONGEST_NAME = 80


class ContactSheet:
    """A row for each of the first classes, with the images reduced to `size` as a release of that size reads them."""

    def __init__(self, classes: Sequence[str], size: int, fit: str) -> None:
        self._fit = fit
        self._classes = classes[:MOST_CLASSES]
        self._size = min(size, _LARGEST_CELL)
        self._cell = max(self._size, _LEAST_CELL)
        self._rows: list[list[Image.Image]] = [[] for _ in self._classes]
        self._title = f"PRIVATE: real images, as they are read at --size {self._size}"
        if size > self._size:
            self._title += f", and not at {size}"

    def add(self, image: Converted, label: int) -> None:
        if (square := decode_square(image.data, self._size, self._fit)) is not None:
            read = Image.fromarray(square).resize((self._size, self._size), Image.Resampling.BILINEAR)
            self._rows[label].append(read.resize((self._cell, self._cell), Image.Resampling.NEAREST))

    def save(self, folder: Path) -> None:
        step = self._cell + _GAP
        width = max(_LEAST_WIDTH, _GAP + step * max(map(len, self._rows)))
        sheet = Image.new("RGB", (width, _TITLE + (_TITLE + step) * len(self._rows)), "white")
        pen = ImageDraw.Draw(sheet)
        pen.text((_GAP, 2), self._title, fill="darkred")
        for number, (name, row) in enumerate(zip(self._classes, self._rows, strict=True)):
            top = _TITLE + number * (_TITLE + step)
            pen.text((_GAP, top + 2), f"{number}: {' '.join(name.split())[:_LONGEST_NAME]}", fill="black")
            for column, cell in enumerate(row):
                sheet.paste(cell, (_GAP + column * step, top + _TITLE))
        sheet.save(folder / CONTACT_SHEET, compress_level=1)
