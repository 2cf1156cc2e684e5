"""A pydicom plugin that decodes with imagecodecs what Pillow cannot: lossless and 12-bit JPEG, JPEG-LS and HTJ2K."""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

_DECODERS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg_decode"),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "jpegls_decode"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "jpeg2k_decode"),
}


def register() -> None:
    for syntax in _DECODERS:
        get_decoder(syntax).add_plugin("vpntk", (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    return syntax in _DECODERS


def decode_frame(data: bytes, runner: Any) -> bytes:
    name = _DECODERS[runner.transfer_syntax]
    # pydicom converts colours itself, by the file's tags, so JPEG's are left as they are stored.
    as_stored = {"colorspace": "RGB", "outcolorspace": "RGB"} if name == "jpeg_decode" else {}
    values = getattr(imagecodecs, name)(data, **(as_stored if runner.samples_per_pixel == 3 else {}))
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()
