"""What labelling tools, downloads and augmenters leave behind. Where there is advice, following it must work."""

import json
import re
import shlex

import numpy as np
import pytest

from shards.made_up import contents, encoded, lay_out, pixels, png
from vpntk_shards import ShardError, decode_square, open_shards, pack


def advised(flag, words):
    """The value that a message gives for a flag."""
    return shlex.split(re.search(rf"{flag} ('[^']*'|\S+?)\.(\s|$)", words)[1])[0]


@pytest.fixture
def packed(tmp_path):
    def run(files, **options):
        run.out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        return pack(lay_out(tmp_path / "in", files), run.out, **options)

    def refusal(files, **options):
        with pytest.raises(ShardError) as caught:
            run(files, **options)
        return str(caught.value)

    run.refusal = refusal
    return run


@pytest.mark.parametrize(
    "mask",
    [
        *("{c}/{n}_mask.png", "{c}/{n}_mask_1.png", "{c}/{n}-Segmentation.png", "{c}/mask_{n}.png"),
        *("{c}/masks/{n}.png", "{c}/{n}_anno.bmp"),
    ],
)
def test_masks_are_refused_until_they_are_left_out(packed, mask):
    scans = [("with_mask", "scan (1)"), ("without_mask", "scan (2)")]
    files = [f"{c}/{n}.png" for c, n in scans] + [mask.format(c=c, n=n) for c, n in scans]
    report = packed(files, exclude=[advised("--exclude", packed.refusal(files))])
    assert contents(packed.out) == {png(0): "with_mask", png(1): "without_mask"} and report.notes == []


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("{c}/{n}_image.png", "{c}/{n}_mask.png"),
        ("{c}/img{n}.png", "{c}/seg{n}.png"),
        ("{c}/{n}.png", "{c}/{n}mask.png"),
        ("{c}/{n}.png", "{c} GT/{n}.png"),
    ],
)
def test_masks_whose_paths_differ_from_their_scans_by_a_word(packed, scan, mask):
    files = [form.format(c=c, n=n) for form in (scan, mask) for c, n in ("a1", "b2")]
    report = packed(files, exclude=[advised("--exclude", packed.refusal(files))])
    assert contents(packed.out) == {png(0): "a", png(1): "b"} and report.notes == []


def test_masks_under_any_name_are_told_by_their_levels(packed):
    files = {f"a/{n}.png": png(n) if n > 3 else encoded(np.tri(8, k=n, dtype=bool)) for n in range(8)}
    assert "as masks do" in packed.refusal(files) and packed(files, keep=["masks"]).count == 8


def test_a_declared_class_may_be_named_mask(packed):
    assert packed(["mask/1.png", "no_mask/1.png"], classes=["mask", "no_mask"]).count == 2


@pytest.mark.parametrize(
    "versions",
    [
        ["{}_jpg.rf.0a1b.jpg", "{}_jpg.rf.ff3c.jpg", "{}_jpg.rf.77de.jpg"],
        ["{}.png", "{}_flipLR.png", "{}_flipTB.png"],
        ["{}_aug1.png", "{}_aug2.png", "{}_aug3.png"],
        ["{}.png", "aug_0_{}.png", "aug_12_{}.png"],
        ["{}.png", "{}_bright1.png", "{}_bright2.png"],
        ["{}.png", "{} - Copy.png", "{} - Copy (2).png"],
        ["{}.png", "{} (1).png", "{} (2).png"],
        ["{}.png", "{}.jpg", "{}.bmp"],
        ["{}.png", "augmented/{}.png", "{}.jpg"],
        ["rotated_{}.png", "flipped_{}.png", "zoom_{}.png"],
    ],
    ids=lambda versions: versions[1],
)
def test_versions_of_one_photograph_are_refused_until_they_are_one_person(packed, versions):
    files = {
        f"{label}/{version.format(f'leaf_{seed}')}": encoded(np.rot90(pixels(seed), turns))
        for seed, label in enumerate("ab")
        for turns, version in enumerate(versions)
    }
    assert packed.refusal(files).endswith("--keep versions.") and packed(files, keep=["versions"]).count == 6
    report = packed(files, person_pattern=advised("--person-pattern", packed.refusal(files)))
    assert (report.count, report.persons, report.notes) == (6, 2, [])


def test_augmented_copies_that_name_no_original(packed):
    assert "--persons" in packed.refusal(["a/aug_0_4711.png", "b/aug_0_815.png"])


def test_versions_of_the_whole_set_side_by_side(packed, tmp_path):
    files = [f"{version}/{label}/0.png" for version in ("colour", "grey") for label in "ab"]
    assert f"pack {tmp_path}/in/colour alone." in packed.refusal(files)
    assert packed(files, classes=["colour", "grey"]).class_counts == [2, 2]


def test_files_of_an_unknown_kind_are_named_unless_they_are_few(packed):
    with pytest.raises(ShardError, match=r"such as 'a/0\.raw'.*convert them to PNG"):
        packed({"a/0.raw": b"x"})
    assert packed(["a/0.png", "b/1.png"]).notes == []
    assert "2 of the files, such as 'a/0.raw'" in packed({"b/1.raw": b"x"}).notes[0]


def test_ordinary_names_get_no_note(packed):
    assert packed(["a/1.png", "a/1_2.png", "a/img_1.png", "b/1.png", "b/rotor_3.png", "b/with_mask_4.png"]).notes == []
    assert packed({"b/1.jpg": png(8), "b/1_left.png": png(9)}, exclude=["*_?.png"]).count == 4


def test_every_image_needs_a_person_in_its_path(packed):
    files = ["a/patient1/0.png", "b/patient1/1.png", "b/2.png"]
    with pytest.raises(ShardError, match=r"no person in 'b/2\.png'"):
        packed(files, person_pattern=r"patient(\d+)")
    assert packed(files, person_pattern=r"patient(\d+)", exclude=["2.png"]).persons == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("x.HEIC", "HEIC.*JPEG"),
        ("x.nii.gz", "NIfTI.*slices"),
        ("x.zip", "Unpack"),
        ("x.dcm.gz", "Unpack"),
        ("x.mp4", "frames"),
    ],
)
def test_files_of_other_forms_are_named_with_their_step(packed, tmp_path, name, words):
    with pytest.raises(ShardError, match=words) as refusal:
        packed({f"a/{name}": b"x", f"b/{name}": b"x"})
    assert "class folders" not in str(refusal.value)
    with pytest.raises(ShardError, match=words):
        pack(tmp_path / "in/a" / name, tmp_path / "out")
    with pytest.raises(ShardError, match=words):
        packed({"t.csv": f"file,dx\na/{name},x\n"}, label_column="dx")
    is_photograph = name == "x.HEIC"
    assert re.search(words, packed.refusal(["a/0.png"]) if is_photograph else " ".join(packed(["a/0.png"]).notes))
    assert packed(["a/x.png"], exclude=["0.png"]).count == 1


def test_heic_under_a_jpegs_name(packed):
    report = packed({"a/0.png": png(0), "a/1.jpg": b"\0\0\0\x18ftypheic" + bytes(40)})
    assert "HEIC" in report.notes[0]


def label_studio(file, label):
    return {"id": 1, "data": {"image": file}, "annotations": [{"result": [{"value": {"choices": [label]}}]}] * 2}


JSON_FORMS = {
    "pairs": {"labels": [["x/0.png", "a"], ["x/1.png", "b"]]},
    "mapping": {"0.png": "a", "1.png": ["b"]},
    "mapping-of-records": {"0.png": {"label": "a"}, "1.png": {"label": "b"}},
    "columns": {"image": ["0.png", "1.png"], "labels": ["a", "b"]},
    "pandas": {"file": {"7": "0.png", "8": "1.png"}, "label": {"8": "b", "7": "a"}},
    "via": {"_via_img_metadata": {f"{n}.png99": {"filename": f"{n}.png", "label": "ab"[n]} for n in range(2)}},
    "uuids": {f"/upload/0a1b2c3d-1111-2222-3333-444455556666-{n}.png": "ab"[n] for n in range(2)},
    "records": [{"image": "0.png", "class": "a"}, {"image": "1.png", "class": "b"}],
    "uploads": [label_studio("/data/upload/3/0a1b2c3d-0.png", "a"), label_studio("/data/upload/3/ffe00a12-1.png", "b")],
    "local-files": [label_studio("/data/local-files/?d=in/x%2F0.png", "a"), label_studio("s3://b/x/1.png?k=a/b", "b")],
    "coco": {
        "images": [{"id": 5, "file_name": "0.png"}, {"id": 6, "file_name": "1.png"}],
        "annotations": [{"image_id": image, "category_id": image % 2} for image in (5, 5, 6)],
        "categories": [{"id": 1, "name": "a"}, {"id": 0, "name": "b"}],
    },
}


@pytest.mark.parametrize("form", JSON_FORMS)
def test_labels_in_json(packed, tmp_path, form):
    files = {"x/0.png": png(0), "x/1.png": png(1), "export.json": json.dumps(JSON_FORMS[form])}
    assert "'export.json' instead, give it with --labels" in packed(files).notes[0]
    packed(files, labels=tmp_path / "in/export.json")
    assert contents(packed.out) == {png(0): "a", png(1): "b"}


@pytest.mark.parametrize("annotation", ["train/labels/0.txt", "Annotations/0.xml", "train/images/0.json"])
def test_a_file_of_labels_for_each_image_asks_for_a_table(packed, annotation):
    files = {"train/images/0.png": png(0), annotation: "0"}
    assert "write a CSV" in packed(files).notes[0]
    with pytest.raises(ShardError, match="write a CSV"):
        packed(files, label_column="label")


@pytest.mark.parametrize("name", ["lines.json", "output.manifest"])
def test_json_lines_under_other_names(packed, tmp_path, name):
    lines = '{"file": "0.png", "label": "a"}\n{"file": "1.png", "label": "b"}'
    assert packed({"0.png": png(0), "1.png": png(1), name: lines}, labels=tmp_path / "in" / name).classes == ["a", "b"]


@pytest.mark.parametrize(("name", "text"), [("cvat.xml", '<image name="0.png">'), ("list.txt", "x/0.png 3")])
def test_a_list_that_is_no_table_asks_for_one(packed, tmp_path, name, text):
    files = {"x/0.png": png(0), name: text}
    assert f"such as {name!r} hold the labels, write a CSV" in packed(files).notes[0]
    with pytest.raises(ShardError, match="rite a CSV"):
        packed(files, labels=tmp_path / "in" / name)


def test_names_that_differ_are_not_sent_back_to_a_flag_that_was_given(packed, tmp_path):
    files = {"0.png": png(0), "t.csv": "file,label\nupload/77f_0.png,a"}
    with pytest.raises(ShardError, match="a prefix that a tool added") as refusal:
        packed(files, labels=tmp_path / "in/t.csv", path_prefix="*")
    assert "--path-prefix" not in str(refusal.value)


@pytest.mark.parametrize("table", ["{}.csv", "{}/_classes.csv"])
def test_a_table_for_each_folder(packed, table):
    files = {"p/0.png": png(0), "q/0.png": png(1), "p_stats.json": "{}"}
    files |= {table.format(folder): f"key,dx\n0,{label}\n" for folder, label in ("pa", "qb")}
    assert "--label-column" in packed(files).notes[0]
    packed(files, label_column="dx")
    assert contents(packed.out) == {png(0): "a", png(1): "b"}


def test_several_tables_ask_for_a_choice(packed):
    with pytest.raises(ShardError, match=r"several: new\.csv, old\.csv\. Choose one with --labels"):
        packed({"x/0.png": png(0), "old.csv": "file,dx\n0,a", "new.csv": "file,dx\n0,b"}, label_column="dx")


@pytest.mark.parametrize("around", ["pets", "pets/pets"])
def test_a_folder_around_the_classes(packed, around):
    files = [f"{around}/cat/0.png", f"{around}/dog/1.png"]
    with pytest.raises(ShardError, match=rf"only one class.*\(cat, dog\), pack \S+/in/{around}\..*--classes"):
        packed(files)
    assert packed(files, classes=["cat", "dog"]).class_counts == [1, 1]
    with pytest.raises(ShardError, match="the label 'dog'"):
        packed(files, classes=["cat"])


def test_a_second_copy_of_the_whole_set_within_it(packed):
    files = [f"{copy}{split}/{label}/0.png" for copy in ("", "set/") for split in ("train", "test") for label in "ab"]
    with pytest.raises(ShardError, match="several places") as refusal:
        packed(files)
    assert packed(files, exclude=[advised("--exclude", str(refusal.value))]).class_counts == [1, 1]


@pytest.mark.parametrize("fit", ["auto", "pad", "crop"])
def test_a_wide_image_is_padded_unless_it_is_to_be_cropped(packed, fit):
    wide = pixels(0, 18, 32)
    packed({"a/0.png": encoded(wide)}, fit=fit)
    (data,) = contents(packed.out)
    right = wide[:, 7:25] if fit == "crop" else np.pad(wide, [(7, 7), (0, 0), (0, 0)])
    assert np.array_equal(decode_square(data, 32, open_shards(packed.out).manifest.fit), right)
    assert (data == encoded(wide)) == (fit != "pad")


def test_a_fifth_is_the_most_that_is_cropped():
    assert [len(decode_square(encoded(pixels(0, height, 20)), 32)) for height in (15, 16, 25, 26)] == [20, 16, 20, 26]


@pytest.mark.parametrize("level", [0, 126, 250])
def test_a_flat_set_is_refused(packed, level):
    files = {f"{'ab'[n % 2]}/{n}.png": encoded(level + pixels(n, 32, 32) % 5) for n in range(4)}
    with pytest.raises(ShardError, match=r"next to nothing visible of 4.*--allow-flat"):
        packed(files)
    assert packed(files, allow_flat=True).count == 4


def test_fine_patterns_and_a_few_flat_pictures_pass(packed):
    board = (np.indices((64, 64)).sum(0) % 2 * 255).astype("u1")
    files = {"a/0.png": encoded(board), "a/1.png": encoded(~board), "b/2.png": encoded(0 * board)}
    assert "of 1 of the images, such as 'b/2.png'" in packed(files).notes[0]
