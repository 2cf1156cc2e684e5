"""The formats that Pillow reads. Where it would narrow deep values, imagecodecs reads them instead."""

import hashlib
import io

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from .. import limits
from ..errors import ShardError
from ..files import is_dicom
from .picture import DAMAGED, Picture, UnreadableError, full_range, upright

# Only these parsers see the input. Some of Pillow's others, such as EPS, start external programs.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
_STORED_AS_IS = {"JPEG": "jpg", "MPO": "jpg", "PNG": "png"}
_START_OF_JPEG = b"\xff\xd8"
_STORED_STARTS = (_START_OF_JPEG, b"\x89PNG")
_START_OF_SCAN = b"\xff\xda"
_END_OF_JPEG = b"\xff\xd9"
# Where a header gives the bits of each value: in a PNG, and from the start of a JPEG 2000 code stream.
_PNG_DEPTH = 24
_CODE_STREAM = b"\xff\x4f\xff\x51"
_CODE_STREAM_DEPTH = 42
# What follows the length of a HEIC file's first box. Phones and messengers often name such a file `.jpg`.
_HEIC_MARKS = (b"ftyphei", b"ftyphev", b"ftypmif")
_LFS_MARK = b"version https://git-lfs"


def open_image(name: str, data: bytes) -> Image.Image:
    """Parse the header, and check it against the limit."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ShardError(
            f"{name} has more pixels than the limit of {limits.MAX_PIXELS:,}. Shrink or tile it."
        ) from error
    except UnidentifiedImageError as error:
        if data.startswith(_HEIC_MARKS, 4):
            raise UnreadableError("HEIC, which must be converted to JPEG first") from error
        if data.startswith(_LFS_MARK):
            raise UnreadableError("only Git LFS pointers, which `git lfs pull` replaces") from error
        raise UnreadableError("not an image in a known format") from error
    limits.check_pixels(name, *image.size)
    return image


def plain_image(data: bytes) -> Image.Image | None:
    """An opaque JPEG or PNG of 8 bits, as `pack` stores every image, needs no way through NumPy. None for any other."""
    if not data.startswith(_STORED_STARTS) or is_dicom(data):
        return None
    image = open_image("", data)
    return None if image.has_transparency_data or _depth(image, data) > 8 else _loaded("", image, data)[0]


def read(name: str, data: bytes) -> Picture:
    image = open_image(name, data)
    if (bits := _depth(image, data)) > 8:
        return _deep(image, data, bits)
    extension = _STORED_AS_IS.get(image.format or "")
    frames = 1 if extension == "jpg" else 1 + getattr(image, "is_animated", False)
    image, data = _loaded(name, image, data)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    mode += "A" * image.has_transparency_data
    values = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    if mode.endswith("A") and values[..., -1].min() == 255:
        values = values[..., :-1]
        mode = mode.removesuffix("A")
    alpha = len(mode) - 1 if mode.endswith("A") else None
    original = (extension, data) if extension else None
    return Picture(values=values, full=(0, 255), alpha=alpha, original=original, frames=frames)


def _loaded(name: str, image: Image.Image, data: bytes) -> tuple[Image.Image, bytes]:
    """The upright pixels, and the bytes that hold them."""
    if data.startswith(_START_OF_JPEG) and _START_OF_SCAN in data[data.rfind(_END_OF_JPEG) + 1 :]:
        data = _with_end_marker(name, data)
        image = open_image(name, data)
    ImageOps.exif_transpose(image, in_place=True)
    return image, data


def _depth(image: Image.Image, data: bytes) -> int:
    """The bits of each value, which Pillow's modes do not tell."""
    if image.format == "PNG":
        return data[_PNG_DEPTH]
    if image.format == "JPEG2000":
        return (data[data.index(_CODE_STREAM) + _CODE_STREAM_DEPTH] & 0x7F) + 1
    return {"I": 16, "F": 32}.get(image.mode.partition(";")[0], 8)


def _deep(image: Image.Image, data: bytes, bits: int) -> Picture:
    import imagecodecs

    decode = {"PNG": imagecodecs.png_decode, "JPEG2000": imagecodecs.jpeg2k_decode}.get(image.format or "")
    if decode is None:
        return _netpbm(image)
    values = upright(np.atleast_3d(decode(data)), image.getexif().get(ExifTags.Base.Orientation, 1))
    alpha = values.shape[2] - 1 if values.shape[2] in (2, 4) else None
    return Picture(values=values, full=full_range(values.dtype.kind, bits), alpha=alpha)


def _netpbm(image: Image.Image) -> Picture:
    """Pillow stretches the values of a PGM file to 16 bits, where a range needs them as they were."""
    arguments = image.tile[0].args if isinstance(image, ImageFile.ImageFile) else None
    most = arguments[-1] if image.mode == "I" and isinstance(arguments, tuple) else 65535
    values = np.atleast_3d(np.asarray(image))
    if image.mode == "F":
        return Picture(values=values, full=(0, 1))
    return Picture(values=np.rint(values * (most / 65535)).astype(np.uint16), full=(0, most))


def _with_end_marker(name: str, data: bytes) -> bytes:
    """Complete a JPEG that lacks nothing else.

    Once it sees the marker, a decoder makes up whatever is missing. But the picture is whole only if it does not
    depend on the bytes that come before the marker.
    """
    data = data.removesuffix(b"\xff")
    noise = hashlib.shake_128().digest(256).replace(b"\xff", b"")
    if len({open_image(name, data + filler + _END_OF_JPEG).tobytes() for filler in (b"", noise)}) > 1:
        raise UnreadableError(DAMAGED)
    return data + _END_OF_JPEG
