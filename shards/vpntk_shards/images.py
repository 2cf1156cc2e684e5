"""Image bytes to pixels, and to the two formats that shards hold."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps

from .errors import ShardError
from .hashes import UNREADABLE, hash_pixels
from .limits import MAX_PIXELS, check_file_size, check_pixels

# Only these parsers see the input. Some of Pillow's others, such as EPS, start external programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_STORED_AS_IS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png"}
_PNG_MODES = ("1", "L", "LA", "I;16", "RGB", "RGBA")


def decode_square(data: bytes, size: int) -> np.ndarray | None:
    """The upright central square of an image, as RGB uint8 `[s, s, 3]` with `s = min(shorter side, size)`.

    A larger square is reduced with an antialiased bilinear filter, and a smaller one is left as it is.
    Returns None for anything that cannot be decoded or is past the pixel limit. Never raises.
    """
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            return None
        ImageOps.exif_transpose(image, in_place=True)
        side = min(image.size)
        if image.width != image.height:
            left, top = (image.width - side) // 2, (image.height - side) // 2
            image = image.crop((left, top, left + side, top + side))
        image = _rgb(image)
        if side > size:
            image = image.resize((size, size), Image.Resampling.BILINEAR)
        return np.array(image)
    except Exception:  # Pillow's parsers raise many types on damaged files.
        return None


def content_hash(data: bytes) -> int:
    """64 bits that are equal for files with the same picture, or 0 for an unreadable one. Never raises."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels("", *image.size)
        ImageOps.exif_transpose(image, in_place=True)
        return hash_pixels(np.asarray(_rgb(image)))
    except Exception:
        return UNREADABLE


def storable(name: str, data: bytes) -> tuple[str, bytes] | None:
    """The extension and bytes under which an image is packed, or None if it is unreadable.

    Raises ShardError for DICOM and for images past the limits.
    """
    check_file_size(name, len(data))
    if data[128:132] == b"DICM":
        raise dicom_error(name)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            check_pixels(name, *image.size)
            extension = _STORED_AS_IS.get(image.format or "")
            image.draft(None, (1, 1))  # A JPEG is still parsed to its end, at an eighth of the size.
            ImageOps.exif_transpose(image, in_place=True)
            if extension:
                return extension, data
            converted = _png(image if image.mode in _PNG_MODES else _rgb(image))
    except ShardError:
        raise
    except Image.DecompressionBombError as error:
        raise ShardError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}. Shrink or tile it.") from error
    except Exception:
        return None
    check_file_size(f"{name}, as a PNG,", len(converted))
    return "png", converted


def encode_png(pixels: np.ndarray) -> bytes:
    """A grey `[h, w]` or colour `[h, w, channels]` array as a PNG without metadata."""
    return _png(Image.fromarray(pixels))


def dicom_error(name: object) -> ShardError:
    return ShardError(
        f"{name} is a DICOM file, and its pixels depend on a window that only you can choose. Convert such files "
        "to PNG first, for instance with DCMTK: dcmj2pnm --write-png --use-window 1 IN.dcm OUT.png"
    )


def _png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", icc_profile=None)
    return buffer.getvalue()


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode == "RGB":
        return image
    # Pillow's own conversion clips deep images at 255, where they need scaling.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).astype(np.int32).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(np.rint(np.nan_to_num(np.asarray(image)).clip(0, 1) * 255).astype(np.uint8))
    image.info.pop("transparency", None)
    return image.convert("RGB")
