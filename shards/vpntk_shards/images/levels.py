"""From a picture's stored values to 8-bit grey or RGB, with square pixels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ..errors import ShardError
from ..hashes import is_grey
from ..limits import check_pixels
from .picture import Picture, Range

# Behind transparent pixels. Neither black nor white drawings vanish on it.
BACKGROUND = 128
# For each `fit`: a picture is cropped if its central square holds this share of it, and is otherwise padded.
_LEAST_KEPT = {"auto": 0.8, "crop": 0, "pad": 1}
# No release is made at a larger size, so a picture is reduced to this before it is padded.
_LARGEST_PADDED = 1024
# Pixels whose sides differ by less are taken for square.
_NEARLY_SQUARE = 0.02


@dataclass(frozen=True)
class Reading:
    """How image files become pixels. The user chooses all of it, so it is public."""

    # The values that become black and white.
    range: tuple[float, ...] | None = None
    # The bands that become red, green and blue, or one that becomes grey. They count from 1.
    bands: tuple[int, ...] | None = None
    grey: bool = False
    # How a picture becomes a square: its centre is cut out, black is added around it, or its own shape decides.
    fit: str = "auto"

    def __post_init__(self) -> None:
        if self.fit not in _LEAST_KEPT:
            raise ShardError(f"--fit takes auto, crop or pad, not {self.fit!r}.")
        if self.range is not None:
            object.__setattr__(self, "range", tuple(map(float, self.range)))
            if len(self.range) != 2 or not -math.inf < self.range[0] < self.range[1] < math.inf:
                raise ShardError("--range takes the lowest and then the highest value, such as --range 0,4095.")
        if self.bands is not None:
            object.__setattr__(self, "bands", tuple(map(int, self.bands)))
            if len(self.bands) not in (1, 3) or min(self.bands) < 1:
                raise ShardError("--bands takes one band or three, counted from 1, such as --bands 4,3,2.")

    def as_json(self) -> dict[str, Any]:
        """As a release stores it. `fit` is absent for `crop`, since an unfinished one is found by this very object."""
        levels = {"range": self.range and list(self.range), "bands": self.bands and list(self.bands), "grey": self.grey}
        return levels if self.fit == "crop" else levels | {"fit": self.fit}

    @classmethod
    def from_json(cls, value: Mapping[str, Any] | None) -> "Reading":
        value = value or {}
        return cls(value.get("range"), value.get("bands"), bool(value.get("grey")), value.get("fit") or "crop")


def to_pixels(name: str, picture: Picture, reading: Reading) -> np.ndarray:
    """uint8 `[h, w, 1 or 3]`, a pixel for each stored one. This is `picture.values` where nothing had to change."""
    pixels = _to_8_bits(_chosen_bands(name, picture, reading), picture, reading)
    if picture.padding is not None:
        pixels = pixels * ~picture.padding[..., None]
    # Writers of TIFF often mark a fourth band as alpha, whatever it holds.
    if picture.alpha is not None and reading.bands is None:
        opacity = _between(picture.values[..., picture.alpha, None], (0, picture.full[1])).clip(0, 1)
        pixels = _rounded((pixels if picture.premultiplied else pixels * opacity) + BACKGROUND * (1 - opacity))
    if reading.grey and not is_grey(pixels):
        pixels = as_pixels(as_image(pixels).convert("L"))
    return pixels


def with_square_pixels(name: str, pixels: np.ndarray, pixel_width: float) -> np.ndarray:
    """Stretch the coarser axis, so that nothing is lost."""
    if abs(pixel_width - 1) < _NEARLY_SQUARE:
        return pixels
    height = round(pixels.shape[0] / min(pixel_width, 1))
    width = round(pixels.shape[1] * max(pixel_width, 1))
    check_pixels(f"{name}, by its pixel spacing,", width, height)
    return as_pixels(as_image(pixels).resize((width, height), Image.Resampling.BILINEAR))


def padded(image: Image.Image, fit: str) -> Image.Image:
    """The picture in the middle of a black square, if `fit` pads one of its shape. Otherwise the picture itself."""
    if min(image.size) / max(image.size) >= _LEAST_KEPT[fit]:
        return image
    image.thumbnail((_LARGEST_PADDED, _LARGEST_PADDED), Image.Resampling.BILINEAR, reducing_gap=None)
    side = max(image.size)
    square = Image.new(image.mode, (side, side))
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return square


def as_pixels(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _chosen_bands(name: str, picture: Picture, reading: Reading) -> np.ndarray:
    count = picture.values.shape[2]
    if reading.bands is not None:
        if max(reading.bands) > count:
            raise ShardError(f"{name} has no band {max(reading.bands)}, only {count}. Correct --bands.")
        return picture.values[..., [band - 1 for band in reading.bands]]
    colours = picture.colours or count - (picture.alpha is not None)
    if colours not in (1, 3):
        raise ShardError(f"{name} has {count} bands. Choose one or three, such as with --bands {min(count, 3)},2,1.")
    return picture.values if colours == count else picture.values[..., :colours]


def _to_8_bits(values: np.ndarray, picture: Picture, reading: Reading) -> np.ndarray:
    given = reading.range
    if picture.full == (0, 255) and picture.rescale is None:
        # A range that is meant for deep files would blacken an ordinary picture among them.
        if given is not None and not 0 <= given[0] < given[1] <= 255:
            given = None
        is_whole = given == picture.full if given else picture.window is None
        if is_whole and not picture.white_is_zero and values.dtype == np.uint8:
            return values
    rescale = picture.rescale or np.asarray
    if given is not None:
        brightness = _between(rescale(values), (given[0], given[1]))
    elif picture.window is not None:
        brightness = picture.window(rescale(values))
    else:
        ends = rescale(np.array(picture.full, np.int64))
        brightness = _between(rescale(values), (ends.min(), ends.max()))
    return _rounded(255 * (1 - brightness if picture.white_is_zero else brightness))


def _between(values: np.ndarray, ends: Range) -> np.ndarray:
    exact = np.result_type(values.dtype, np.float32)
    return (values.astype(exact) - float(ends[0])) / (float(ends[1]) - float(ends[0]))


def _rounded(levels: np.ndarray) -> np.ndarray:
    """A value that is not a number becomes black."""
    return np.rint(np.nan_to_num(levels).clip(0, 255)).astype(np.uint8)
