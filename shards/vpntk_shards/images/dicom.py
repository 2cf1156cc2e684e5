"""DICOM, through pydicom: the first frame, with its rescale and its window. Of the tags, only the patient leaves.

This module is also a pydicom plugin, which decodes with imagecodecs what Pillow cannot.
"""

import io
import math
from dataclasses import dataclass
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import pixels, uid
from pydicom.multival import MultiValue

from ..limits import check_pixels
from .picture import DAMAGED, NO_PIXELS, Curve, Picture, UnreadableError, full_range

_DECODERS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "jpeg_decode"),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "jpegls_decode"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "jpeg2k_decode"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "jpeg2k_decode"),
}
_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
# Objects that may have pixels, and are no picture of a patient: by a word of their class, modality or image type.
_OTHER_CLASSES = ("Segmentation", "RT Dose", "Presentation State", " SR ", "Encapsulated")
_OTHER_MODALITIES = frozenset({"SEG", "RTDOSE", "RTSTRUCT", "RTPLAN", "SR", "PR", "KO", "DOC", "REG"})
_OTHER_TYPES = ("DOSE", "PROTOCOL", "REPORT", "SCREEN SAVE")
# Each gives a pixel's height and then its width.
_PIXEL_SHAPES = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
# No scanner's pixels are longer than this many times their width, so such a tag is wrong.
_LONGEST_PIXEL = 50
# A table that declares no entries has this many.
_MOST_ENTRIES = 2**16


def read(name: str, data: bytes) -> Picture:
    tags = pydicom.dcmread(io.BytesIO(data), force=True)
    if _is_no_scan(tags):
        raise UnreadableError(NO_PIXELS)
    if not any(key in tags for key in _PIXEL_TAGS):
        raise UnreadableError(DAMAGED)
    check_pixels(name, tags.Columns, tags.Rows, tags.SamplesPerPixel)
    values = _first_frame(tags)
    bits = tags.get("BitsStored", tags.BitsAllocated)
    form = tags.PhotometricInterpretation
    if form == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, tags)[..., :3]
        # Some palettes of 16 bits hold entries of 8.
        bits = 16 if pixels.apply_color_lut(np.arange(2**bits), tags).max() > 255 else 8
    is_grey = values.ndim == 2
    transformation = _of_first_frame(tags, "PixelValueTransformationSequence")
    return Picture(
        values=np.atleast_3d(values),
        full=full_range(values.dtype.kind, bits),
        white_is_zero=form == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE",
        rescale=_rescale(transformation) if is_grey else None,
        scale=_slope_and_intercept(transformation) if is_grey else None,
        window=_window(_of_first_frame(tags, "FrameVOILUTSequence")) if is_grey else None,
        padding=_padding(tags, values) if is_grey else None,
        pixel_width=_pixel_width(_of_first_frame(tags, "PixelMeasuresSequence")),
        frames=int(tags.get("NumberOfFrames") or 1),
        patient=str(tags.get("PatientID") or ""),
        is_scout="LOCALIZER" in _image_type(tags),
    )


def _is_no_scan(tags: Any) -> bool:
    kind = uid.UID(tags.get("SOPClassUID") or "").name
    if any(word in kind for word in _OTHER_CLASSES) or tags.get("Modality") in _OTHER_MODALITIES:
        return True
    if "Secondary Capture" in kind and any(word in _image_type(tags) for word in _OTHER_TYPES):
        return True
    has_pixels = any(key in tags for key in _PIXEL_TAGS)
    return not has_pixels and kind.endswith("Storage") and "Image" not in kind


def _image_type(tags: Any) -> str:
    return str(tags.get("ImageType") or "").upper()


def _first_frame(tags: Any) -> np.ndarray:
    if "TransferSyntaxUID" not in tags.file_meta:  # An old file without a preamble.
        is_implicit = tags.original_encoding[0]
        tags.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    try:
        return pixels.pixel_array(tags, index=0)
    except NotImplementedError as error:
        raise UnreadableError(f"DICOM compressed as {tags.file_meta.TransferSyntaxUID.name}") from error


def _of_first_frame(tags: Any, sequence: str) -> Any:
    """Enhanced DICOM keeps some tags in groups, for one frame or for all."""
    for key in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if tags.get(key) and (items := tags[key][0].get(sequence)):
            return items[0]
    return tags


def _numbers(tags: Any, key: str) -> list[float]:
    """A tag's values. One that is empty, or holds anything but finite numbers, counts as absent."""
    try:
        given = tags.get(key)
        numbers = [float(value) for value in (given if isinstance(given, list | MultiValue) else [given])]
    except (TypeError, ValueError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


@dataclass(frozen=True)
class _Table:
    """A lookup table. Its entries are believed, and not the count and the depth that it declares."""

    entries: np.ndarray
    # The value that the first entry stands for.
    first: int

    @classmethod
    def of(cls, tags: Any, sequence: str) -> "_Table | None":
        item = (tags.get(sequence) or [{}])[0]
        descriptor = item.get("LUTDescriptor")
        data = item.get("LUTData")
        if not descriptor or not data:
            return None
        count, first, bits = descriptor
        if isinstance(data, bytes):
            spare_bytes = len(data) - (count or _MOST_ENTRIES)
            is_packed = spare_bytes in (0, 1) or (spare_bytes < 0 and bits <= 8)
            is_big_endian = item.original_encoding[1] is False
            data = np.frombuffer(data, "u1" if is_packed else ">u2" if is_big_endian else "<u2")
        entries = np.array(data, np.int64, ndmin=1) % 2**16
        # A negative first value is often written without its sign, and the table would then pass the last value.
        is_negative = first >= 2**15 and (first + len(entries) > 2**16 or tags.get("PixelRepresentation") == 1)
        return cls(entries, first - 2**16 if is_negative else first) if entries.any() else None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self.entries.take(np.rint(values).astype(np.int64) - self.first, mode="clip")

    def brightness(self, values: np.ndarray) -> np.ndarray:
        """White is the top of the fewest bits that hold the entries. Some tables end one above it."""
        bits = max(1, int(self.entries.max() - 1).bit_length())
        return self(values) / (2**bits - 1)


def _slope_and_intercept(tags: Any) -> tuple[float, float]:
    slope, *_ = _numbers(tags, "RescaleSlope") or [1.0]
    intercept, *_ = _numbers(tags, "RescaleIntercept") or [0.0]
    return slope or 1.0, intercept


def _rescale(tags: Any) -> Curve | None:
    if table := _Table.of(tags, "ModalityLUTSequence"):
        return table
    slope, intercept = _slope_and_intercept(tags)
    return None if (slope, intercept) == (1, 0) else lambda values: values.astype(np.float32) * slope + intercept


def _window(tags: Any) -> Curve | None:
    """The first table or window of the file, by PS3.3 C.11.2. pydicom's windows keep the stored range instead."""
    if table := _Table.of(tags, "VOILUTSequence"):
        return table.brightness
    windows = zip(_numbers(tags, "WindowCenter"), _numbers(tags, "WindowWidth"), strict=False)
    centre, width = next(((centre, width) for centre, width in windows if width > 0), (0.0, 0.0))
    if not width:
        return None
    function = tags.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return lambda values: 0.5 + np.tanh(2 * (values.astype(np.float32) - centre) / width) / 2
    if function == "LINEAR" and width > 1:
        centre -= 0.5
        width -= 1
    return lambda values: 0.5 + (values.astype(np.float32) - centre) / width


def _padding(tags: Any, values: np.ndarray) -> np.ndarray | None:
    """Which pixels only fill the frame around the scan."""
    ends = _numbers(tags, "PixelPaddingValue")
    if not ends or values.dtype.kind == "f":
        return None
    # The tags' sign is often wrong, and their bits are right.
    stored = np.array(ends + _numbers(tags, "PixelPaddingRangeLimit"), np.int64).astype(values.dtype)
    return (values >= stored.min()) & (values <= stored.max())


def _pixel_width(tags: Any) -> float:
    shapes = (_numbers(tags, key) for key in _PIXEL_SHAPES)
    sound = (shape for shape in shapes if len(shape) == 2 and 0 < max(shape) <= _LONGEST_PIXEL * min(shape))
    height, width = next(sound, (1, 1))
    return width / height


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


for _syntax in _DECODERS:
    pixels.get_decoder(_syntax).add_plugin("vpntk", (__name__, "decode_frame"))
