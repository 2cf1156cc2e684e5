"""DICOM, through pydicom: the first frame, with its rescale and its window. Of the tags, only the patient leaves."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels, uid

from ..limits import check_pixels
from . import dicom_codecs
from .picture import NO_PIXELS, Picture, UnreadableError, full_range

dicom_codecs.register()


def read(name: str, data: bytes) -> Picture:
    tags = pydicom.dcmread(io.BytesIO(data), force=True)
    if not any(key in tags for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        kind = uid.UID(tags.get("SOPClassUID") or "").name
        is_other = kind.endswith("Storage") and "Image" not in kind and "Rows" not in tags
        raise UnreadableError(NO_PIXELS if is_other else "cut short or damaged")
    check_pixels(name, tags.Columns, tags.Rows, tags.SamplesPerPixel)
    if "TransferSyntaxUID" not in tags.file_meta:  # An old file without a preamble.
        is_implicit = tags.original_encoding[0]
        tags.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
    try:
        values = pixels.pixel_array(tags, index=0)
    except NotImplementedError as error:
        raise UnreadableError(f"DICOM compressed as {tags.file_meta.TransferSyntaxUID.name}") from error
    bits, form = tags.get("BitsStored", tags.BitsAllocated), tags.PhotometricInterpretation
    if form == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, tags)[..., :3]
        bits = 16 if values.dtype.itemsize == 2 and tags.RedPaletteColorLookupTableDescriptor[2] == 16 else 8
    is_grey = values.ndim == 2
    return Picture(
        values=np.atleast_3d(values),
        full=full_range(values.dtype.kind, bits),
        white_is_zero=form == "MONOCHROME1" or tags.get("PresentationLUTShape") == "INVERSE",
        rescale=_rescale(_of_first_frame(tags, "PixelValueTransformationSequence")) if is_grey else None,
        window=_window(_of_first_frame(tags, "FrameVOILUTSequence")) if is_grey else None,
        frames=int(tags.get("NumberOfFrames") or 1),
        patient=str(tags.get("PatientID") or ""),
    )


def _of_first_frame(tags: Any, sequence: str) -> Any:
    """Enhanced DICOM keeps some tags in groups, for one frame or for all."""
    for key in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if tags.get(key) and (items := tags[key][0].get(sequence)):
            return items[0]
    return tags


def _rescale(tags: Any) -> Callable[[np.ndarray], np.ndarray] | None:
    if tags.get("ModalityLUTSequence"):
        return partial(pixels.apply_modality_lut, ds=tags)
    slope, intercept = float(tags.get("RescaleSlope") or 1), float(tags.get("RescaleIntercept") or 0)
    return None if (slope, intercept) == (1, 0) else lambda values: values.astype(np.float32) * slope + intercept


def _window(tags: Any) -> Callable[[np.ndarray], np.ndarray] | None:
    """The first table or window of the file, by PS3.3 C.11.2. pydicom's windows keep the stored range instead."""
    if tables := tags.get("VOILUTSequence"):
        most = 2 ** tables[0].LUTDescriptor[2] - 1
        return lambda values: pixels.apply_voi(np.rint(values).astype(np.int32), tags) / most
    given = [tags.get("WindowCenter"), tags.get("WindowWidth")]
    if None in given:
        return None
    centre, width = (float(np.ravel(value)[0]) for value in given)
    if width <= 0:
        return None
    function = tags.get("VOILUTFunction") or "LINEAR"
    if function == "SIGMOID":
        return lambda values: 0.5 + np.tanh(2 * (values.astype(np.float32) - centre) / width) / 2
    if function == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    return lambda values: 0.5 + (values.astype(np.float32) - centre) / width
