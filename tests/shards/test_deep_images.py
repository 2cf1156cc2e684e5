"""Files of more than 8 bits or 3 bands. Each holds the picture PLAIN in another way."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile

from shards.made_up import encoded, lay_out, pictures, pixels, read_all, shown
from vpntk_shards import Reading, ShardError, decode_square, open_shards, pack, read_images

PLAIN = pixels(0, 16, 16)
GREY = PLAIN[..., 0]


def spread(plain, low, high, dtype):
    values = low + plain / 255 * (high - low)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def packed_12_bits(values):
    bits = (values[..., None] >> np.arange(11, -1, -1) & 1).astype("u1").reshape(len(values), -1)
    buffer = io.BytesIO(tiff(np.packbits(bits, axis=1), metadata=None))
    with tifffile.TiffFile(buffer) as file:
        file.pages[0].tags["ImageWidth"].overwrite(values.shape[1])
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    return buffer.getvalue()


DEEP, TWELVE = spread(PLAIN, 0, 65535, "u2"), spread(PLAIN, 0, 4095, "u2")
SPECTRUM = np.dstack([TWELVE[..., :1] // 2, TWELVE[..., ::-1], TWELVE // 3])
SENSOR = {"range": (0, 4095), "bands": (4, 3, 2)}
# Name: (file, pack's options, what it shows).
FORMS = {
    "12-bit.tif": (packed_12_bits(TWELVE[..., 0]), {}, GREY),
    "12-in-16.png": (encoded(TWELVE[..., 0]), {"range": (0, 4095)}, GREY),
    "12-in-16-colour.png": (imagecodecs.png_encode(TWELVE), {"range": (0, 4095)}, PLAIN),
    "16-colour.png": (imagecodecs.png_encode(DEEP), {}, PLAIN),
    "16-alpha.png": (imagecodecs.png_encode(np.dstack([DEEP, 0 * DEEP[..., 0]])), {}, 0 * GREY + 128),
    "12-bit.jp2": (imagecodecs.jpeg2k_encode(TWELVE[..., 0].copy(), bitspersample=12), {"range": (0, 4095)}, GREY),
    "12-bit.pgm": (b"P5 16 16 4095\n" + TWELVE[..., 0].astype(">u2").tobytes(), {"range": (0, 4095)}, GREY),
    "signed.tif": (tiff(spread(GREY, -1000, 400, "i2"), byteorder=">"), {"range": (-1000, 400)}, GREY),
    "signed-full.tif": (tiff(spread(GREY, -32768, 32767, "i2")), {}, GREY),
    "signed-8.tif": (tiff(spread(GREY, -128, 127, "i1")), {}, GREY),
    "32-bit.tif": (tiff(spread(GREY, 0, 2**32 - 1, "u4")), {}, GREY),
    "32-signed.tif": (tiff(spread(GREY, -1e5, 1e6, "i4"), compression="zstd"), {"range": (-1e5, 1e6)}, GREY),
    "half.tif": (tiff(spread(PLAIN, 0, 1, "f2"), photometric="rgb"), {}, PLAIN),
    "double.tif": (tiff(spread(GREY, 250, 320, "f8"), bigtiff=True), {"range": (250, 320)}, GREY),
    "not-a-number.tif": (tiff(np.where(GREY < 9, np.nan, GREY / 255).astype("f4")), {}, GREY * (GREY >= 9)),
    "planar.tif": (tiff(DEEP.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), {}, PLAIN),
    "planar-8.tif": (tiff(PLAIN.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), {}, PLAIN),
    "tiled.tif": (tiff(DEEP, tile=(16, 16), compression="lzw", predictor=True), {}, PLAIN),
    "white-is-zero.tif": (tiff(~DEEP[..., 0], photometric="miniswhite"), {}, GREY),
    "white-is-zero-8.tif": (tiff(~GREY, photometric="miniswhite"), {}, GREY),
    "white-is-zero-1.tif": (tiff(GREY < 99, photometric="miniswhite"), {}, (GREY >= 99) * 255),
    "bands.tif": (tiff(SPECTRUM, photometric="minisblack", planarconfig="contig"), SENSOR, PLAIN),
    "bands-planar.tif": (tiff(SPECTRUM.transpose(2, 0, 1), photometric=1, planarconfig="separate"), SENSOR, PLAIN),
    "bands-as-pages.tif": (tiff(SPECTRUM.transpose(2, 0, 1)), SENSOR, PLAIN),
    "bands-as-an-array.tif": (tiff(SPECTRUM), SENSOR, PLAIN),
    "fourth-band-marked-alpha.tif": (tiff(SPECTRUM[..., :4], photometric="rgb"), SENSOR, PLAIN),
    "one-band.tif": (tiff(SPECTRUM), {**SENSOR, "bands": (4,)}, GREY),
    "narrow-8.png": (encoded(GREY // 3), {"range": (0, 85)}, GREY // 3 * 3),
    "ordinary-among-deep.png": (encoded(PLAIN), {"range": (0, 4095)}, PLAIN),
}


@pytest.mark.parametrize("name", FORMS)
def test_deep_forms(tmp_path, name):
    data, options, plain = FORMS[name]
    report = pack(lay_out(tmp_path / "source", {f"a/{name}": data}), tmp_path / "out", **options)
    assert report.unreadable == []
    assert np.abs(shown(tmp_path / "out")[0].astype(int) - np.atleast_3d(plain)).max() <= 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations_agree_with_pillow(orientation):
    tag = [(274, "H", 1, orientation, True)]
    exif = b"Exif\0\0" + tiff(GREY[:1, :1], extratags=tag)
    assert np.array_equal(decode_square(tiff(DEEP, extratags=tag), 16), decode_square(encoded(PLAIN, exif=exif), 16))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("12-in-16.png", {}, "next to nothing visible.*--range 0,4095"),
        ("signed.tif", {}, "--range=-1000,1000"),
        ("double.tif", {}, "--range"),
        ("bands.tif", {}, "has 7 bands.*--bands"),
        ("bands-as-an-array.tif", {}, "has 7 bands"),
        ("bands.tif", {"bands": (8, 1, 2)}, "no band 8"),
        ("bands.tif", {"bands": (0, 1, 2)}, "counted from 1"),
        ("bands.tif", {"range": (5, 5)}, "lowest and then the highest"),
    ],
)
def test_a_set_that_would_be_ruined_is_refused(tmp_path, name, options, message):
    with pytest.raises(ShardError, match=message):
        pack(lay_out(tmp_path / "source", {f"a/{name}": FORMS[name][0]}), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_no_image_changes_how_another_is_read(tmp_path):
    source = lay_out(tmp_path / "source", {"a/0.tif": tiff(DEEP // 2)})
    pack(source, tmp_path / "alone")
    report = pack(lay_out(source, {"a/1.tif": tiff(DEEP), "a/dark.tif": tiff(TWELVE)}), tmp_path / "among")
    assert read_all(tmp_path / "alone")[0].data == read_all(tmp_path / "among")[0].data
    assert "'a/dark.tif'" in report.notes[0]


def test_unlabelled_files_are_read_as_the_packed_ones_were(tmp_path):
    source = lay_out(tmp_path / "source", {"a/0.tif": FORMS["bands.tif"][0], "a/1.tif": b"text"})
    pack(source, tmp_path / "out", **SENSOR)
    pack(source, tmp_path / "other", range=(0, 9000), bands=(1,))
    shards = open_shards(tmp_path / "out")
    reading = Reading.from_json(shards.manifest.reading.as_json())
    assert list(read_images(source, reading)) == [("a/0.tif", shards.read(0)[0].data), ("a/1.tif", None)]
    assert list(read_images(source / "a/0.tif", reading)) == [("0.tif", shards.read(0)[0].data)]
    assert pictures(shards.location) == pictures(tmp_path / "other")
