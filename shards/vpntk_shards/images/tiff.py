"""TIFF of any depth, sign and layout, through tifffile."""

import io
import math
from typing import Any

import numpy as np

from ..limits import check_pixels
from . import ordinary
from .picture import Picture, full_range, upright

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = range(3)
_PREMULTIPLIED_ALPHA = 1
_PLAIN_ALPHA = 2


def is_tiff(data: bytes) -> bool:
    return data.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def read(name: str, data: bytes, wants_bands: bool) -> Picture:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages.first
        series = file.series[0]
        # Palettes, inks, luma with chroma, and bitmaps need converting, which Pillow does.
        if page.photometric > _RGB or not isinstance(page.bitspersample, int) or page.bitspersample < 8:
            return ordinary.read(name, data)
        if page.samplesperpixel == 1 and series.ndim == 3 and (wants_bands or np.argmin(series.shape) == 2):
            values = _stacked_bands(name, series)
            frames = 1
        else:
            check_pixels(name, page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
            values = np.concatenate(planes, axis=2)
            frames = math.prod(series.shape) // math.prod(page.shape)
            frames += sum(not (its.keyframe.is_reduced or its.keyframe.is_mask) for its in file.series[1:])
        colours = 3 if page.photometric == _RGB else 1
        extra = page.extrasamples[0] if len(page.extrasamples) == 1 else None
        has_alpha = extra in (_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA)
        return Picture(
            values=upright(values, page.tags.valueof("Orientation", 1)),
            full=full_range(values.dtype.kind, page.bitspersample),
            alpha=colours if has_alpha else None,
            premultiplied=extra == _PREMULTIPLIED_ALPHA,
            colours=3 if page.photometric == _RGB and values.shape[2] <= 4 else None,
            white_is_zero=page.photometric == _WHITE_IS_ZERO and "PhotometricInterpretation" in page.tags,
            frames=frames,
        )


def _stacked_bands(name: str, series: Any) -> np.ndarray:
    """An array that was saved as pages. Its shortest axis is that of the bands."""
    bands, height, width = sorted(series.shape)
    check_pixels(name, width, height, bands)
    return np.moveaxis(series.asarray(maxworkers=1), int(np.argmin(series.shape)), 2)
