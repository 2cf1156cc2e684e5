import numpy as np
import pytest
from PIL import ExifTags, Image

from shards.made_up import encoded, lay_out, pictures, pixels, png, read_all, shown
from vpntk_shards import Reading, decode_square, open_shards, pack

COLOUR = pixels(0, 16, 24)
GREY = COLOUR[..., 0]
DEEP = GREY.astype(np.uint16) * 257
SMOOTH = np.stack([np.add.outer(np.arange(16) * k, np.arange(24) * 3) for k in (2, 5, 9)], axis=2).astype(np.uint8)
PALETTE = Image.fromarray(COLOUR).quantize(32)


def blended(image, alpha):
    opacity = np.atleast_3d(alpha) / 255
    return np.rint(np.atleast_3d(image) * opacity + 128 * (1 - opacity))


def turned(image, format, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(np.rot90(image), format, exif=exif, **options)


# Name: (file, the plain pixels that it shows, the error that its compression allows).
FORMS = {
    "png-named.jpg": (encoded(COLOUR), COLOUR, 0),
    "grey.png": (encoded(GREY), GREY, 0),
    "one-bit.bmp": (encoded(GREY > 99, "BMP"), (GREY > 99) * 255, 0),
    "palette.png": (encoded(PALETTE, transparency=bytes([200] * 32)), blended(PALETTE.convert("RGB"), 200), 1),
    "palette.gif": (encoded(PALETTE, "GIF"), np.array(PALETTE.convert("RGB")), 0),
    "alpha.png": (encoded(np.dstack([COLOUR, GREY])), blended(COLOUR, GREY), 1),
    "grey-alpha.png": (encoded(COLOUR[..., :2]), blended(GREY, COLOUR[..., 1]), 1),
    "16-bit.png": (encoded(DEEP), GREY, 0),
    "16-bit.tif": (encoded(DEEP, "TIFF"), GREY, 0),
    "16-bit-big-endian.tif": (encoded(DEEP.astype(">u2"), "TIFF"), GREY, 0),
    "16-bit.pgm": (encoded(DEEP, "PPM"), GREY, 0),
    "float.tif": (encoded(GREY.astype(np.float32) / 255, "TIFF"), GREY, 0),
    "cmyk.tif": (encoded(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), COLOUR, 0),
    "cmyk.jpg": (encoded(Image.fromarray(SMOOTH).convert("CMYK"), "JPEG", quality=100), SMOOTH, 2),
    "progressive.jpg": (encoded(SMOOTH, "JPEG", progressive=True, quality=100, subsampling=0), SMOOTH, 3),
    "turned.jpg": (turned(SMOOTH, "JPEG", quality=100, subsampling=0), SMOOTH, 3),
    "turned.png": (turned(COLOUR, "PNG"), COLOUR, 0),
    "turned.tif": (turned(COLOUR, "TIFF"), COLOUR, 0),
    "turned.webp": (turned(COLOUR, "WEBP", lossless=True), COLOUR, 0),
    "lzw.TIFF": (encoded(COLOUR, "TIFF", compression="tiff_lzw"), COLOUR, 0),
    "plain.bmp": (encoded(COLOUR, "BMP"), COLOUR, 0),
    "plain.jp2": (encoded(COLOUR, "JPEG2000"), COLOUR, 0),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_decodes_like_its_plain_form(tmp_path, name):
    data, plain, tolerance = FORMS[name]
    assert pack(lay_out(tmp_path / "source", {f"a/{name}": data}), tmp_path / "out").unreadable == []
    (sample,) = read_all(tmp_path / "out")
    is_kept = name.endswith("jpg") or name in ("grey.png", "turned.png")
    assert sample.data == data if is_kept else sample.data.startswith(b"\x89PNG")
    for form in (data, sample.data):
        square = decode_square(form, 64, "crop")
        assert (square.shape, square.dtype, square.flags.writeable) == ((16, 16, 3), np.uint8, True)
        assert np.abs(square.astype(int) - np.atleast_3d(plain)[:, 4:20]).max() <= tolerance


def test_reduction_is_antialiased_and_sees_only_the_square():
    stripes = np.full((100, 60), 255, np.uint8)
    stripes[20:80] = np.arange(60) % 2 * 200
    square = decode_square(encoded(stripes), 7, "crop")
    assert square.shape == (7, 7, 3) and np.abs(square.astype(int) - 100).max() <= 5


def test_damaged_images_never_raise():
    assert all(decode_square(data, 8) is None for data in (b"", b"text", png(0)[:100], FORMS["cmyk.jpg"][0][:-60]))
    random = np.random.default_rng(0)
    for name in ("turned.jpg", "alpha.png", "turned.webp", "palette.gif"):
        for _ in range(40):
            data = bytearray(FORMS[name][0])
            data[random.integers(len(data))] ^= 1 << random.integers(8)
            square = decode_square(bytes(data), 8)
            assert square is None or square.shape[1:] == (len(square), 3)


def test_a_jpeg_is_readable_without_its_end_marker_but_not_without_more(tmp_path):
    for options in ({}, {"progressive": True}):
        whole = encoded(COLOUR, "JPEG", quality=95, **options)
        for cut in (1, 2):
            assert np.array_equal(decode_square(whole[:-cut], 16), decode_square(whole, 16))
        assert all(decode_square(whole[:-cut], 16) is None for cut in (12, 30, 100))


@pytest.mark.parametrize("name", ["x.png", "x.webp", "x.gif", "x.tif", "keyed.png"])
def test_hidden_colours_do_not_show(tmp_path, name):
    files = {}
    for seed in (1, 2):
        image = Image.fromarray(np.dstack([pixels(seed), np.zeros((8, 8), np.uint8)]))
        options = {"x.webp": {"lossless": True, "exact": True}, "keyed.png": {"transparency": (seed, 9, 9)}}.get(name)
        image = Image.new("RGB", (8, 8), (seed, 9, 9)) if name == "keyed.png" else image
        files[f"{seed}/{name}"] = encoded(
            image, Image.registered_extensions()[name[name.index(".") :]], **options or {}
        )
    pack(lay_out(tmp_path / "source", files), tmp_path / "out")
    assert all((seen == 128).all() for seen in shown(tmp_path / "out"))


def test_unreadable_files_are_reported_by_cause_and_none_of_their_bytes_is_packed(tmp_path):
    files = {f"a/{n}.png": png(n) for n in range(3)} | {"a/cut.png": png(5)[:100], "a/0.jpg": b"", "a/x.gif": b"Doe"}
    report = pack(lay_out(tmp_path / "source", files), tmp_path / "out")
    assert report.unreadable_by_cause == {
        "empty, absent or not permitted": ["a/0.jpg"],
        "cut short or damaged": ["a/cut.png"],
        "not an image in a known format": ["a/x.gif"],
    }
    assert [sample.data for sample in read_all(tmp_path / "out")].count(b"") == 3


def test_grey_is_suggested_and_recorded(tmp_path):
    source = lay_out(tmp_path / "source", {"a/0.png": encoded(GREY), "a/1.jpg": encoded(np.dstack([GREY] * 3), "JPEG")})
    assert "--grey" in pack(source, tmp_path / "plain").notes[0]
    assert pack(lay_out(source, {"a/2.png": encoded(COLOUR)}), tmp_path / "mixed").notes == []
    assert pack(source, tmp_path / "grey", grey=True).notes == []
    assert open_shards(tmp_path / "grey").manifest.reading == Reading(grey=True)
    assert all((seen == seen[..., :1]).all() for seen in shown(tmp_path / "grey"))
    assert pictures(tmp_path / "grey") == pictures(tmp_path / "mixed")


def test_the_contact_sheet_shows_each_class_as_it_is_cropped(tmp_path):
    wide = np.full((8, 24, 3), (1, 2, 3), np.uint8)
    wide[:, 8:16] = (200, 0, 0)
    files = {"a/0.png": encoded(wide), "日本\nb/0.png": encoded(np.full((8, 8, 3), (0, 0, 200), np.uint8))}
    report = pack(lay_out(tmp_path / "source", files), tmp_path / "out", fit="crop")
    with Image.open(report.contact_sheet) as sheet:
        areas = {colour: count for count, colour in sheet.getcolors(2**16)}
    assert areas[200, 0, 0] == areas[0, 0, 200] == 96 * 96 and (1, 2, 3) not in areas


def test_threads_give_the_same_shards(tmp_path, monkeypatch):
    source = lay_out(tmp_path / "source", {f"a/{n}.bmp": encoded(pixels(n), "BMP") for n in range(40)})
    for count in (1, 4):
        monkeypatch.setattr("vpntk_shards.threads._THREADS", count)
        pack(source, tmp_path / str(count))
    assert open_shards(tmp_path / "1").manifest == open_shards(tmp_path / "4").manifest
