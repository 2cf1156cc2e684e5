import io
import warnings
from functools import partial

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid

from shards.made_up import dicom, lay_out, pixels, png, read_all, shown
from vpntk_shards import ShardError, file_hashes, open_shards, pack, shard_hashes

COLOUR = pixels(0, 32, 32)
GREY = COLOUR[..., 0].copy()
TWELVE = np.rint(GREY / 255 * 4095).astype("u2")
HOUNSFIELD = GREY.astype("i2") * 2 - 200
WINDOW = {"WindowCenter": 55.5, "WindowWidth": 511}
FLAT = np.full((32, 32, 3), (200, 60, 30), np.uint8)


def item(**tags):
    data = pydicom.Dataset()
    data.update(tags)
    return [data]


def table(values, first, bits, stored="<u2"):
    (data,) = item()
    data.add_new("LUTDescriptor", "US", [len(values) % 2**16, first, bits])
    data.add_new("LUTData", "OW", np.array(values, stored).tobytes())
    return [data]


def padded_with(value):
    element = pydicom.DataElement("PixelPaddingValue", "US", value)
    return {"PixelPaddingValue": element}


def palette():
    tags = {}
    for colour, values in zip(("Red", "Green", "Blue"), (range(256), range(255, -1, -1), [0] * 256), strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{colour}PaletteColorLookupTableData"] = (np.array(values, "<u2") * 257).tobytes()
    return tags


def compressed(syntax, encode, values=TWELVE, bits=12, **options):
    return dicom(values, bits, syntax=syntax, encode=encode, **options)


LOSSLESS = partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12)
GROUPS = item(
    PixelValueTransformationSequence=item(RescaleSlope=2, RescaleIntercept=-200), FrameVOILUTSequence=item(**WINDOW)
)
with warnings.catch_warnings(action="ignore"):  # The standard forbids these, and scanners write them.
    NAN_WINDOW = dicom(TWELVE, 12, WindowCenter="NaN", WindowWidth="inf")
    NAN_SLOPE = dicom(HOUNSFIELD, RescaleSlope="NaN", RescaleIntercept=0, **WINDOW)
# Name: (file, what it shows).
FORMS = {
    "ct.dcm": (dicom(HOUNSFIELD + 1024, RescaleSlope=1, RescaleIntercept=-1024, **WINDOW), GREY),
    "slope.DCM": (dicom(GREY, RescaleSlope=2, RescaleIntercept=-200, **WINDOW), GREY),
    "two-windows.dicom": (dicom(HOUNSFIELD, WindowCenter=[55.5, 900], WindowWidth=[511, 10]), GREY),
    "exact.dcm": (dicom(HOUNSFIELD, WindowCenter=55, WindowWidth=510, VOILUTFunction="LINEAR_EXACT"), GREY),
    "sigmoid.dcm": (
        dicom(HOUNSFIELD, WindowCenter=0, WindowWidth=400, VOILUTFunction="SIGMOID"),
        255 / (1 + np.exp(-HOUNSFIELD / 100)),
    ),
    "table.dcm": (dicom(GREY.astype("u2") + 100, 12, VOILUTSequence=table(range(1020, -1, -4), 100, 10)), ~GREY),
    "narrow-table.dcm": (dicom(TWELVE, 12, VOILUTSequence=table(range(4096), 0, 16)), GREY),
    "wide-table.dcm": (dicom(GREY, VOILUTSequence=table(range(0, 65536, 257), 0, 12)), GREY),
    "table-of-bytes.dcm": (dicom(TWELVE, 12, VOILUTSequence=table(np.arange(4096) // 16, 0, 16, "u1")), GREY),
    "full-table.dcm": (dicom(TWELVE * 16, VOILUTSequence=table(np.arange(2**16) // 256, 0, 8, "u1")), GREY),
    "table-from-one.dcm": (dicom(TWELVE, 12, VOILUTSequence=table(range(1, 4097), 0, 16)), GREY),
    "absurd-spacing.dcm": (dicom(GREY, PixelSpacing=[1, 100000]), GREY),
    "unsigned-start.dcm": (dicom(GREY.astype("i2") - 100, VOILUTSequence=table(range(256), 65436, 8)), GREY),
    "empty-table.dcm": (dicom(HOUNSFIELD, VOILUTSequence=item(), **WINDOW), GREY),
    "modality-table.dcm": (
        dicom(GREY, ModalityLUTSequence=table(range(0, 4096, 16), 0, 12), WindowCenter=2040, WindowWidth=4080),
        GREY,
    ),
    "nan-window.dcm": (NAN_WINDOW, GREY),
    "second-window.dcm": (dicom(HOUNSFIELD, WindowCenter=[0, 55.5], WindowWidth=[0, 511]), GREY),
    "nan-slope.dcm": (NAN_SLOPE, GREY),
    "padding.dcm": (dicom(np.where(GREY < 9, 4095, TWELVE // 2 * 2), 12, **padded_with(4095)), GREY * (GREY >= 9)),
    "enhanced.dcm": (dicom(np.stack([GREY, ~GREY]), SharedFunctionalGroupsSequence=GROUPS), GREY),
    "no-window.dcm": (dicom(TWELVE, 12), GREY),
    "empty-window.dcm": (dicom(TWELVE, 12, WindowCenter="", WindowWidth=""), GREY),
    "IM0001": (dicom(4095 - TWELVE, 12, "MONOCHROME1", WindowCenter=2048, WindowWidth=4096), GREY),
    "1.2.840.17": (dicom(~GREY, 8, "MONOCHROME1", PresentationLUTShape="INVERSE"), GREY),
    "without-preamble": (dicom(TWELVE, 12, preamble=False), GREY),
    "misnamed.jpg": (dicom(COLOUR, 8, "RGB"), COLOUR),
    "palette.dcm": (dicom(GREY, 8, "PALETTE COLOR", **palette()), np.dstack([GREY, ~GREY, 0 * GREY])),
    "rle.dcm": (dicom(TWELVE, 12, syntax=uid.RLELossless), GREY),
    "jpeg.dcm": (compressed(uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode, FLAT, 8, form="YBR_FULL_422"), FLAT),
    "jpeg-12.dcm": (compressed(uid.JPEGExtended12Bit, partial(imagecodecs.jpeg8_encode, level=100)), GREY),
    "jpeg-lossless.dcm": (compressed(uid.JPEGLosslessSV1, LOSSLESS), GREY),
    "jpeg-lossless-colour.dcm": (
        compressed(uid.JPEGLosslessSV1, partial(LOSSLESS, bitspersample=8), COLOUR, 8, form="RGB"),
        COLOUR,
    ),
    "jpeg-lossless-signed.dcm": (
        compressed(uid.JPEGLosslessSV1, lambda values: LOSSLESS(values.view("u2") & 4095), HOUNSFIELD, **WINDOW),
        GREY,
    ),
    "jpeg-ls.dcm": (compressed(uid.JPEGLSLossless, imagecodecs.jpegls_encode), GREY),
    "jpeg-ls-signed.dcm": (
        compressed(uid.JPEGLSLossless, lambda v: imagecodecs.jpegls_encode(v.view("u2")), HOUNSFIELD, 16, **WINDOW),
        GREY,
    ),
    "jpeg-2000.dcm": (
        compressed(uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="j2k", bitspersample=12)),
        GREY,
    ),
    "htj2k.dcm": (compressed(uid.HTJ2KLossless, partial(imagecodecs.htj2k_encode, reversible=True)), GREY),
}


@pytest.mark.parametrize("name", FORMS)
def test_dicom_forms(tmp_path, name):
    data, plain = FORMS[name]
    keep = ["first-frame"] if name == "enhanced.dcm" else None
    report = pack(lay_out(tmp_path / "source", {f"a/{name}": data}), tmp_path / "out", keep=keep)
    assert (report.unreadable, report.persons) == ([], 1)
    assert np.abs(shown(tmp_path / "out")[0].astype(int) - np.atleast_3d(plain)).max() <= 2
    assert not any(b"secret" in path.read_bytes().lower() for path in (tmp_path / "out").iterdir())


def test_further_frames_are_not_dropped_unasked(tmp_path):
    with pytest.raises(ShardError, match=r"several frames.*'a/x\.dcm'.*--keep first-frame"):
        pack(lay_out(tmp_path / "source", {"a/x.dcm": FORMS["enhanced.dcm"][0]}), tmp_path / "out")


def test_scout_views_are_skipped(tmp_path):
    scout = {"a/scout.dcm": dicom(GREY, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])}
    source = lay_out(tmp_path / "source", scans("xy") | scout)
    assert pack(source, tmp_path / "out").skipped == ["a/scout.dcm"]
    assert pack(source, tmp_path / "kept", keep=["scouts"]).count == 3


def test_a_range_replaces_the_window_and_is_in_rescaled_units(tmp_path):
    data = dicom(HOUNSFIELD + 1024, RescaleSlope=1, RescaleIntercept=-1024, WindowCenter=900, WindowWidth=2)
    source = lay_out(tmp_path / "source", {"a/x.dcm": data})
    pack(source, tmp_path / "out", range=(-200, 310))
    assert np.array_equal(shown(tmp_path / "out")[0][..., 0], GREY)
    assert shard_hashes(open_shards(tmp_path / "out")).holds(file_hashes([source / "a/x.dcm"])).all()


def test_slopes_that_differ_need_a_range(tmp_path):
    files = {
        f"a/{n}.dcm": dicom(TWELVE, 12, RescaleSlope=slope, RescaleIntercept=0) for n, slope in enumerate((1, 0.5))
    }
    with pytest.raises(ShardError, match=r"2 different slopes.*--range"):
        pack(lay_out(tmp_path / "source", files), tmp_path / "out")
    pack(tmp_path / "source", tmp_path / "out", range=(0, 4095), keep=["copies"])
    bright, dim = shown(tmp_path / "out")
    assert np.abs(bright / 2 - dim).max() <= 1


@pytest.mark.parametrize(
    "data",
    [
        dicom(HOUNSFIELD, WindowCenter=3000, WindowWidth=400),
        dicom(TWELVE, WindowCenter=32768, WindowWidth=65536),
        dicom(np.where(np.tri(32), HOUNSFIELD, -32768).astype("i2")),
        dicom(np.where(np.tri(32), TWELVE, 65535).astype("u2"), **padded_with(65535)),
        dicom(np.where(np.tri(32), TWELVE.astype("i2"), -2000).astype("u2")),
        dicom(TWELVE, 12, WindowCenter=128, WindowWidth=256),
    ],
    ids=["window-beside", "window-too-wide", "undeclared-padding", "padding", "padding-without-sign", "burnt-out"],
)
def test_a_set_that_comes_out_flat_is_refused(tmp_path, data):
    with pytest.raises(ShardError, match=r"next to nothing visible.*--range"):
        pack(lay_out(tmp_path / "source", {"a/0.dcm": data}), tmp_path / "out")


@pytest.mark.parametrize(
    ("values", "tags"),
    [(GREY[:, :16], {"PixelSpacing": [0.5, 1]}), (GREY[:8], {"PixelAspectRatio": [4, 1]})],
    ids=["wide", "high"],
)
def test_pixels_become_square(tmp_path, values, tags):
    pack(lay_out(tmp_path / "source", {"a/0.dcm": dicom(values.copy(), **tags)}), tmp_path / "out")
    assert shown(tmp_path / "out")[0].shape == (32, 32, 3)


def test_objects_with_pixels_that_are_no_scans_are_skipped(tmp_path):
    others = {
        "a/dose.dcm": dicom(TWELVE, SOPClassUID=uid.RTDoseStorage),
        "a/mask.dcm": dicom(GREY, Modality="SEG"),
        "a/report.dcm": dicom(GREY, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"]),
    }
    report = pack(lay_out(tmp_path / "source", scans("xy") | others), tmp_path / "out")
    assert (report.count, report.skipped) == (2, list(others)) and "no scans" in report.notes[0]


def scans(patients):
    return {f"{'ab'[n % 2]}/{n:02}.dcm": dicom(pixels(n)[..., 0], PatientID=id_) for n, id_ in enumerate(patients)}


def test_the_patient_is_the_person_unless_a_table_says_otherwise(tmp_path):
    source = lay_out(tmp_path / "source", scans(["7", "007", "8"]))
    pack(source, tmp_path / "tags", person_ids="loose")
    assert [sample.person_images for sample in read_all(tmp_path / "tags")] == [2, 1, 2]
    lay_out(tmp_path, {"p.csv": "file,person\n00,x\n01,x\n02.dcm,x\n"})
    assert pack(source, tmp_path / "table", persons=tmp_path / "p.csv").persons == 1
    assert pack(source, tmp_path / "none", no_persons=True).persons is None


def test_no_patient_is_on_both_sides(tmp_path):
    source = lay_out(tmp_path / "source", scans([f"P{n // 3}" for n in range(30)]))
    pack(source, tmp_path / "train", test_fraction=0.5, test_out=tmp_path / "test")
    assert {sample.person_images for side in ("train", "test") for sample in read_all(tmp_path / side)} == {3}


def test_patients_are_given_for_all_images_or_for_none(tmp_path):
    assert pack(lay_out(tmp_path / "blank", scans(["", ""])), tmp_path / "out").persons is None
    with pytest.raises(ShardError, match=r"'b/01\.dcm' does not.*--no-persons"):
        pack(lay_out(tmp_path / "some", scans(["7", ""])), tmp_path / "other")


def test_one_picture_under_two_patients_is_no_single_unit(tmp_path):
    source = lay_out(tmp_path / "source", {f"a/{id_}.dcm": dicom(GREY, PatientID=id_) for id_ in "xy"})
    with pytest.raises(ShardError, match="same picture under two persons"):
        pack(source, tmp_path / "out", copies_as_one=True)


def test_what_else_lies_in_an_export(tmp_path):
    note = pydicom.dcmread(io.BytesIO(dicom(GREY, SOPClassUID=uid.BasicTextSRStorage)))
    del note.PixelData, note.Rows
    note.save_as(buffer := io.BytesIO())
    files = {
        "DICOMDIR": buffer.getvalue(),
        "a/SR1": buffer.getvalue(),
        "a/README": "text",
        "a/cut.dcm": dicom(GREY)[:-99],
    }
    report = pack(lay_out(tmp_path / "source", scans("xy") | files), tmp_path / "out")
    assert (report.count, report.unreadable) == (3, ["a/cut.dcm"])
    assert sorted(report.skipped) == ["DICOMDIR", "a/README", "a/SR1"]
    assert b"Secret" not in (tmp_path / "out" / "shard-000000.tar").read_bytes()


def test_dicom_beside_its_conversion_is_skipped(tmp_path):
    source = lay_out(tmp_path / "source", {"a/scan.dcm": dicom(GREY), "a/scan.png": png(0)})
    assert pack(source, tmp_path / "out").skipped == ["a/scan.dcm"]
