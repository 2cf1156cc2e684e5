"""The square that a model sees of an image."""

from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

from . import ordinary
from .convert import as_image, read_picture
from .levels import Reading, to_pixels
from .picture import UnreadableError


def decode_square(data: bytes, size: int) -> np.ndarray | None:
    """The upright central square of an image, as RGB uint8 `[s, s, 3]` with `s = min(shorter side, size)`.

    A larger square is reduced with an antialiased bilinear filter, and a smaller one is left as it is.
    Returns None for anything that cannot be decoded or is past the pixel limit. Never raises.
    """
    try:
        image = _decoded(data)
        side = min(image.size)
        if image.width != image.height:
            left, top = (image.width - side) // 2, (image.height - side) // 2
            image = image.crop((left, top, left + side, top + side))
        if image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
        if side > size:
            image = image.resize((size, size), Image.Resampling.BILINEAR)
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except Exception:  # Parsers raise many types on damaged files.
        return None


def _decoded(data: bytes) -> Image.Image:
    """All that `pack` writes takes the short way, without a copy through NumPy."""
    if data.startswith((b"\xff\xd8", b"\x89PNG")):
        with suppress(OSError, UnreadableError):
            image = ordinary.open_image("", data)
            if ordinary.is_plain(image, data):
                ImageOps.exif_transpose(image, in_place=True)
                return image
    return as_image(to_pixels("", read_picture("", data, Reading()), Reading()))
