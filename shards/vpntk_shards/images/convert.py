"""Any image file to the JPEG or PNG that a shard holds, and from there to the square that a model sees."""

import io
import math
from dataclasses import dataclass
from enum import IntFlag, auto

import numpy as np
from PIL import Image

from ..errors import ShardError
from ..files import is_dicom
from ..hashes import UNREADABLE, hash_pixels
from ..limits import check_file_size
from . import ordinary, tiff
from .levels import Reading, as_image, as_pixels, padded, to_pixels, with_square_pixels
from .picture import DAMAGED, Picture, UnreadableError

# A picture is judged by a grid of about this many pixels a side, without the darkest and the brightest hundredth.
_GRID = 32
_OUTLIERS = 0.01
# A flat picture spans fewer of the 256 levels. Twelve bits in a 16-bit file span 16.
FLAT_SPAN = 20
# An ordinary picture of no more pixels than this is too small to be called flat.
_ICON_PIXELS = 16 * 16
# A scan fills more than this share of its padded frame.
_LEAST_SCANNED = 0.25
# A negative padding value in a file without signs comes out at least this bright.
_LEAST_WHITE_PADDING = 240
# A window or a range that turns more than this share of a picture white has burnt it out.
_MOST_WHITE = 0.9
# A mask has at most this many levels, of which one is black.
_MASK_LEVELS = 4
# Floats without a range should lie in 0 to 1. Neither their distance from it nor their share may pass this.
_OVERSHOOT = 0.05
MINIATURE_SIDE = 8
_AS_STORED = Reading()


class Trait(IntFlag):
    """What is seen in one image, by itself."""

    COLOUR = auto()
    FRAMES = auto()
    SCOUT = auto()
    MASK_LIKE = auto()
    # All its pixels are the same.
    BLANK = auto()
    FLAT = auto()
    # It is flat or burnt out, and a window or a range made it so.
    BADLY_SCALED = auto()


@dataclass(frozen=True, kw_only=True)
class Converted:
    """What is packed for one file, and what was seen on the way. Nothing of an unreadable file is packed."""

    extension: str = "jpg"
    data: bytes = b""
    # Why the file is unreadable, if it is.
    fault: str | None = None
    content: int = UNREADABLE
    stored: int = UNREADABLE
    # A sum of `Trait`s.
    traits: int = 0
    # The median of its 8-bit levels.
    level: int = 0
    # The slope and intercept of a DICOM file that is shown by its stored values, for want of a window or a range.
    scale: tuple[float, float] | None = None
    patient: str = ""
    # Its grey levels at a side of `MINIATURE_SIDE`.
    miniature: bytes = b""


def read_picture(name: str, data: bytes, reading: Reading) -> Picture:
    """Raises ShardError past a limit, and UnreadableError for anything else. The format is told from the content."""
    if not data:
        raise UnreadableError("empty, absent or not permitted")
    try:
        if is_dicom(data):  # This comes first, since a DICOM file's preamble may be a TIFF header.
            from . import dicom

            return dicom.read(name, data)
        return tiff.read(name, data, reading.bands is not None) if tiff.is_tiff(data) else ordinary.read(name, data)
    except (ShardError, UnreadableError):
        raise
    except ImportError as error:
        raise ShardError(f"{name} needs a package that is missing: {error}. Install vpntk again.") from error
    except Exception as error:  # Parsers raise many types on damaged files.
        raise UnreadableError(DAMAGED) from error


def convert(name: str, data: bytes, reading: Reading) -> Converted:
    """Keep a JPEG or PNG whose pixels need no change, and make any other image an 8-bit PNG without metadata.

    Raises ShardError for an image past the limits, or one that `reading` does not fit.
    """
    check_file_size(name, len(data))
    try:
        picture = read_picture(name, data, reading)
    except UnreadableError as error:
        return Converted(fault=str(error))
    pixels = to_pixels(name, picture, reading)
    by_type = reading.range is None and picture.window is None
    traits, level, miniature = _look_at(pixels, picture, by_type)
    pixels = with_square_pixels(name, pixels, picture.pixel_width)
    if reading.fit == "pad" and pixels.shape[0] != pixels.shape[1]:
        pixels = as_pixels(padded(as_image(pixels), reading.fit))
    is_unchanged = pixels is picture.values
    extension, data = picture.original if is_unchanged and picture.original else ("png", encode_png(pixels, effort=2))
    check_file_size(f"{name}, as a PNG,", len(data))
    content = _hash(picture)
    return Converted(
        extension=extension,
        data=data,
        content=content,
        stored=content if is_unchanged else hash_pixels(pixels),
        traits=int(traits),
        level=level,
        scale=picture.scale if by_type else None,
        patient=picture.patient,
        miniature=miniature,
    )


def content_hash(data: bytes) -> int:
    """64 bits that are equal for files with the same picture, or 0 for an unreadable one. Never raises."""
    try:
        return _hash(read_picture("", data, _AS_STORED))
    except (ShardError, UnreadableError):
        return UNREADABLE


def encode_png(pixels: np.ndarray, effort: int = -1) -> bytes:
    """A grey `[h, w]` or `[h, w, 1]`, or a colour `[h, w, 3]` array as a PNG without metadata."""
    buffer = io.BytesIO()
    as_image(pixels).save(buffer, "PNG", compress_level=effort)
    return buffer.getvalue()


def decode_square(data: bytes, size: int, fit: str = "auto") -> np.ndarray | None:
    """An image as an upright square, RGB uint8 `[s, s, 3]` with `s <= size`. `fit` is that of its manifest or release.

    A larger square is reduced with an antialiased bilinear filter, and a smaller one is left as it is.
    Returns None for anything that cannot be decoded or is past the pixel limit. Never raises.
    """
    if (image := _decoded(data)) is None:
        return None
    image = padded(image, fit)
    side = min(image.size)
    if image.width != image.height:
        left = (image.width - side) // 2
        top = (image.height - side) // 2
        image = image.crop((left, top, left + side, top + side))
    if side > size:
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def decode_whole(data: bytes, fit: str = "crop") -> Image.Image | None:
    """An upright image in RGB, padded where `fit` pads it and never cropped. None where `decode_square` gives that."""
    return None if (image := _decoded(data)) is None else padded(image, fit).convert("RGB")


def _decoded(data: bytes) -> Image.Image | None:
    """In grey or RGB."""
    try:
        if (image := ordinary.plain_image(data)) is not None:
            return image if image.mode in ("L", "RGB") else image.convert("RGB")
        picture = read_picture("", data, _AS_STORED)
        return as_image(with_square_pixels("", to_pixels("", picture, _AS_STORED), picture.pixel_width))
    except Exception:  # Parsers raise many types on damaged files.
        return None


def _hash(picture: Picture) -> int:
    is_opaque = picture.alpha is not None and picture.values[..., picture.alpha].min() == picture.full[1]
    return hash_pixels(picture.values[..., : picture.alpha] if is_opaque else picture.values)


def _look_at(pixels: np.ndarray, picture: Picture, by_type: bool) -> tuple[Trait, int, bytes]:
    """The traits, the median and the miniature of the pixels. `by_type` says that no window or range applied."""
    grid = tuple(slice(None, None, 1 + side // (_GRID + 1)) for side in pixels.shape[:2])
    some = np.ascontiguousarray(pixels[grid])
    is_deep = picture.full != (0, 255)
    is_scaled = (is_deep or not by_type) and picture.alpha is None
    may_be_padded = is_deep and (by_type or picture.padding is not None)
    levels = _sorted_levels(some, may_be_padded)
    is_judged = is_scaled or math.prod(pixels.shape[:2]) > _ICON_PIXELS
    # The grid may miss a fine pattern, so all pixels have the last word.
    is_flat = is_judged and _is_flat(levels) and _is_flat(_sorted_levels(pixels, may_be_padded))
    is_burnt_out = _overshoots(picture.values[grid]) if by_type else _is_burnt_out(some, picture.values[grid])
    has_few_levels = np.count_nonzero(levels[1:] != levels[:-1]) < _MASK_LEVELS
    found = {
        Trait.COLOUR: np.abs(some - some[..., :1].astype(np.int16)).sum() >= some.size,
        Trait.FRAMES: picture.frames > 1,
        Trait.SCOUT: picture.is_scout,
        Trait.MASK_LIKE: has_few_levels and levels[0] == 0 < levels[-1],
        Trait.BLANK: has_few_levels and (pixels == pixels[0, 0]).all(),
        Trait.FLAT: is_flat,
        Trait.BADLY_SCALED: (is_flat and is_scaled) or is_burnt_out,
    }
    traits = Trait(sum(trait.value for trait, is_there in found.items() if is_there))
    miniature = as_image(some).convert("L").resize((MINIATURE_SIDE, MINIATURE_SIDE), Image.Resampling.BOX)
    return traits, int(levels[len(levels) // 2]), miniature.tobytes()


def _sorted_levels(pixels: np.ndarray, may_be_padded: bool) -> np.ndarray:
    """Padding, declared or not, comes out black or white around a scan, and must not pass for contrast."""
    levels = np.sort(pixels, axis=None, kind="stable")
    if not may_be_padded:
        return levels
    inner = levels[(levels > 0) & (levels < _LEAST_WHITE_PADDING)]
    return inner if len(inner) > _LEAST_SCANNED * len(levels) else levels


def _is_flat(levels: np.ndarray) -> bool:
    outliers = int(_OUTLIERS * len(levels))
    return bool(levels[-1 - outliers] - levels[outliers] < FLAT_SPAN)


def _is_burnt_out(pixels: np.ndarray, values: np.ndarray) -> bool:
    """White paper is white in the file too. Here the window has made many values the same white."""
    is_white = pixels.min(2) == 255
    return bool(is_white.mean() > _MOST_WHITE and len(np.unique(values[is_white])) > FLAT_SPAN)


def _overshoots(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.mean((values < -_OVERSHOOT) | (values > 1 + _OVERSHOOT)) > _OVERSHOOT)
