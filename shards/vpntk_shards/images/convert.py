"""Any image file to the JPEG or PNG that a shard holds."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..errors import ShardError
from ..files import is_dicom
from ..hashes import UNREADABLE, hash_pixels
from ..limits import check_file_size
from . import ordinary, tiff
from .levels import Reading, fits_its_type, to_pixels
from .picture import Picture, UnreadableError


@dataclass(frozen=True, kw_only=True)
class Converted:
    """What is packed for one file, and what was seen on the way. Nothing of an unreadable file is packed."""

    extension: str = "jpg"
    data: bytes = b""
    # Why the file is unreadable, if it is.
    fault: str | None = None
    content: int = UNREADABLE
    stored: int = UNREADABLE
    is_grey: bool = False
    # See `fits_its_type`.
    fits: bool | None = None
    frames: int = 1
    patient: str = ""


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
        raise UnreadableError("cut short or damaged") from error


def convert(name: str, data: bytes, reading: Reading) -> Converted:
    """Keep a JPEG or PNG whose pixels need no change, and make any other image an 8-bit PNG without metadata.

    Raises ShardError for an image past the limits, or one that `reading` does not fit.
    """
    check_file_size(name, len(data))
    try:
        picture = read_picture(name, data, reading)
        pixels = to_pixels(name, picture, reading)
    except ShardError:
        raise
    except UnreadableError as error:
        return Converted(fault=str(error))
    except Exception:  # A DICOM file's tables are first used here.
        return Converted(fault="cut short or damaged")
    unchanged, content = pixels is picture.values, _hash(picture)
    extension, data = picture.original if unchanged and picture.original else ("png", encode_png(pixels, effort=2))
    check_file_size(f"{name}, as a PNG,", len(data))
    some = pixels[:: 1 + len(pixels) // 16, :: 1 + pixels.shape[1] // 16].astype(np.int16)
    return Converted(
        extension=extension,
        data=data,
        content=content,
        stored=content if unchanged else hash_pixels(pixels),
        is_grey=bool(np.abs(some - some[..., :1]).mean() < 1),
        fits=fits_its_type(picture, reading),
        frames=picture.frames,
        patient=picture.patient,
    )


def content_hash(data: bytes) -> int:
    """64 bits that are equal for files with the same picture, or 0 for an unreadable one. Never raises."""
    try:
        return _hash(read_picture("", data, Reading()))
    except (ShardError, UnreadableError):
        return UNREADABLE


def encode_png(pixels: np.ndarray, effort: int = -1) -> bytes:
    """A grey `[h, w]` or `[h, w, 1]`, or a colour `[h, w, 3]` array as a PNG without metadata."""
    buffer = io.BytesIO()
    as_image(pixels).save(buffer, "PNG", compress_level=effort)
    return buffer.getvalue()


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _hash(picture: Picture) -> int:
    is_opaque = picture.alpha is not None and picture.values[..., picture.alpha].min() == picture.full[1]
    return hash_pixels(picture.values[..., : picture.alpha] if is_opaque else picture.values)
