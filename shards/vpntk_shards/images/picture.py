"""What the reader of any format gives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Range = tuple[float, float]
Curve = Callable[[np.ndarray], np.ndarray]
# Such a file is skipped, where an unreadable one is packed empty.
NO_PIXELS = "a DICOM object that is no scan"
DAMAGED = "cut short or damaged"
# EXIF's orientations, by what undoes them.
_TRANSPOSED = (5, 6, 7, 8)
_UPSIDE_DOWN = (3, 4, 7, 8)
_MIRRORED = (2, 3, 6, 7)


class UnreadableError(Exception):
    """The message is the cause, in a few words that fit many files."""


@dataclass(frozen=True, kw_only=True)
class Picture:
    # Upright, as `[h, w, bands]`, alpha included.
    values: np.ndarray
    # The least and the most that the file could hold.
    full: Range
    # Which band is alpha, and whether the others are already multiplied by it.
    alpha: int | None = None
    premultiplied: bool = False
    # How many of the first bands are colour, where further ones follow.
    colours: int | None = None
    white_is_zero: bool = False
    # From stored values to physical ones, and from those to brightness between 0 and 1.
    rescale: Curve | None = None
    window: Curve | None = None
    # The slope and the intercept of a grey DICOM file.
    scale: tuple[float, float] | None = None
    # Which pixels, as `[h, w]`, lie outside the scan.
    padding: np.ndarray | None = None
    # A pixel's width over its height.
    pixel_width: float = 1.0
    # The extension and bytes of a file that any decoder reads as `values`.
    original: tuple[str, bytes] | None = None
    frames: int = 1
    patient: str = ""
    # An overview from which a scan was planned.
    is_scout: bool = False


def full_range(kind: str, bits: int) -> Range:
    """The range of a NumPy kind of number. Floating point goes from 0 to 1, by convention."""
    if kind == "f":
        return 0, 1
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if kind == "i" else (0, 2**bits - 1)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Undo an EXIF or TIFF orientation, from 1 to 8."""
    if orientation in _TRANSPOSED:
        values = values.swapaxes(0, 1)
    if orientation in _UPSIDE_DOWN:
        values = values[::-1]
    return values[:, ::-1] if orientation in _MIRRORED else values
