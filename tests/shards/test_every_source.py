"""What must hold for every kind of source: plain ids, `--exclude`, `--split all`, and refusals that fit."""

import gzip
import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from shards.made_up import contents, dicom, lay_out, pixels, png, read_all, tar
from vpntk_shards import ShardError, index, options_for_test, pack

ROWS = range(4)
CLASSES = ["a", "b"]
# Three images are of one person.
IDS = [17, 17, 17, 42]


def images(form):
    return {form.format(n=n, label=CLASSES[n % 2], id=IDS[n]): png(n) for n in ROWS}


def table(header, row):
    return "\n".join([header, *(row.format(n=n, label=CLASSES[n % 2], id=IDS[n], flag=n % 2) for n in ROWS)])


def parquet(rows=ROWS, **columns):
    cells = [{"bytes": png(n), "path": f"{n}.png"} for n in rows]
    columns = {"image": cells, "label": [CLASSES[n % 2] for n in rows]} | columns
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({name: its for name, its in columns.items() if its}), buffer)
    return buffer.getvalue()


def samples(rows=ROWS, **more):
    """`more` gives a further member of each sample, by its extension."""
    forms = {"png": png, "cls": lambda n: b"%d" % (n % 2)} | more
    return tar([(f"{n}.{extension}", form(n)) for n in rows for extension, form in forms.items()])


COLUMNS = ["patient_id", "Patient ID", "PatientID", "Patient no.", "subject", "anon_subject_id", "MRN", "case_id"]
WITH_PERSONS = {
    **{name: images("{n}.png") | {"metadata.csv": table(f"file,label,{name}", "{n},{label},{id}")} for name in COLUMNS},
    "beside-classes": images("{label}/{n}.png") | {"metadata.csv": table("file_name,person", "{label}/{n}.png,{id}")},
    "second-table": images("{n}.png")
    | {"metadata.csv": table("file,label", "{n},{label}"), "more/who.tsv": table("image\tsubject_id", "{n}\t{id}")},
    "folders": images("{label}/patient000{id}/study1/{n}.png"),
    "classes-in-folders": images("Subject_{id}/{label}/{n}.png"),
    "file-names": images("{label}/sub-{id}_slice{n}.png"),
    "parquet": {"a.parquet": parquet(patient_id=IDS)},
    "parquet-field": {"a.parquet": parquet(meta=[{"participant": id_} for id_ in IDS])},
    "tar-field": {"a.tar": samples(json=lambda n: json.dumps({"dicom": {"PatientID": IDS[n]}}).encode())},
    "tar-member": {"a.tar": samples(patient_id=lambda n: b"%d" % IDS[n])},
    "tar-table": {"a.tar": samples(), "cases.csv": table("key,patient_id", "{n},{id}")},
}


@pytest.mark.parametrize("kind", WITH_PERSONS)
def test_plain_ids_are_read_unless_they_are_declined(tmp_path, kind):
    source = lay_out(tmp_path / "source", WITH_PERSONS[kind])
    for command in (pack, index) if kind.startswith("tar") else (pack,):
        out = tmp_path / command.__name__
        assert command(source, out / "read", classes=CLASSES).persons == 2
        assert {its.data: its.person_images for its in read_all(out / "read")} == {
            png(n): IDS.count(IDS[n]) for n in ROWS
        }
        assert command(source, out / "declined", classes=CLASSES, no_persons=True).persons is None


IN_DOUBT = {
    "only flags": images("{n}.png") | {"metadata.csv": table("file,label,person", "{n},{label},{flag}")},
    "both 'MRN' and 'case_id'": {"a.parquet": parquet(MRN=IDS, case_id=IDS)},
    "'b/3.png' does not": {"a/patient1/0.png": png(0), "b/3.png": png(3)},
    "It has: scan, patient_id": images("{label}/{n}.png") | {"cases.csv": table("scan,patient_id", "{n},{id}")},
    "no person for 1": images("{label}/{n}.png") | {"cases.csv": "file,patient\n0,p\n1,p\n2,q"},
    "the field 'patient_id'": images("{label}/{n}.png") | {"a/0.json": '{"patient_id": 17}'},
}


@pytest.mark.parametrize("words", IN_DOUBT)
def test_ids_in_doubt_are_refused(tmp_path, words):
    source = lay_out(tmp_path / "source", IN_DOUBT[words])
    with pytest.raises(ShardError, match=f"{words}.*--no-persons"):
        pack(source, tmp_path / "out")
    assert pack(source, tmp_path / "out", no_persons=True).persons is None


def test_a_class_named_person_is_no_id(tmp_path):
    source = lay_out(tmp_path / "source", images("{n}.png") | {"metadata.csv": table("file,person", "{n},{flag}")})
    report = pack(source, tmp_path / "out", task="person")
    assert (report.class_counts, report.persons) == ([2, 2], None)


def test_a_clinical_table_beside_dicom_files_is_no_obstacle(tmp_path):
    files = {f"a/{n}.dcm": dicom(pixels(n)[..., 0], PatientID=str(IDS[n])) for n in ROWS}
    source = lay_out(tmp_path / "source", files | {"clinic.csv": "patient_id,age\n17,50\n42,60"})
    assert pack(source, tmp_path / "out").persons == 2


@pytest.mark.parametrize("cell", ["{id}", "s{id}", "files/s{id}/"])
def test_a_row_may_label_a_whole_folder(tmp_path, cell):
    rows = f"subject_id,study,label\nx,{cell.format(id=17)},a\ny,{cell.format(id=42)},b\nz,{cell.format(id=99)},b"
    source = lay_out(tmp_path / "source", images("files/s{id}/{n}.png") | {"t.csv.gz": gzip.compress(rows.encode())})
    report = pack(source, tmp_path / "out", file_column="study", label_column="label")
    assert (report.class_counts, report.persons, report.missing, report.skipped) == ([3, 1], 2, 1, [])


def test_rows_for_files_and_for_folders_are_not_mixed(tmp_path):
    source = lay_out(tmp_path / "source", images("{id}/{n}.png") | {"metadata.csv": "file,label\n17,a\n3,b"})
    with pytest.raises(ShardError, match=r"'3' names a file, and '17' a folder.*--path-prefix \."):
        pack(source, tmp_path / "out")
    assert pack(source, tmp_path / "out", path_prefix=".").count == 1


def npz():
    buffer = io.BytesIO()
    values = np.stack([pixels(n) for n in ROWS])
    np.savez(buffer, train_images=values[:2], train_labels=[0, 1], test_images=values[2:], test_labels=[0, 1])
    return buffer.getvalue()


FIRST, LAST = ROWS[:2], ROWS[2:]
FOLDERS = {f"{'train' if n in FIRST else 'test'}/{CLASSES[n % 2]}/{n}.png": png(n) for n in ROWS}
TARS = {"train/0.tar": samples(FIRST), "test/0.tar": samples(LAST)}
# The files, a pattern for the last image, and one for the last two.
WITH_SPLITS = {
    "folders": (FOLDERS, "3.png", "test"),
    "table": (FOLDERS | {"metadata.csv": table("file,label", "{n},{label}")}, "3.png", "test"),
    "parquet": ({"train.parquet": parquet(FIRST), "test.parquet": parquet(LAST)}, "3.png", "test.parquet"),
    "tars": (TARS, "3.png", "test"),
    "index": (TARS, "3.png", "test"),
    "npz": ({"a.npz": npz()}, "test_1", "test_*"),
}


@pytest.mark.parametrize("kind", WITH_SPLITS)
def test_all_splits_can_be_taken_and_anything_excluded(tmp_path, kind):
    files, *patterns = WITH_SPLITS[kind]
    source = lay_out(tmp_path / "source", files) / ("a.npz" if kind == "npz" else "")
    for count, exclude in zip((4, 3, 2), (None, *([its] for its in patterns)), strict=True):
        (index if kind == "index" else pack)(
            source, tmp_path / str(count), classes=CLASSES, split="all", exclude=exclude
        )
        assert sorted(contents(tmp_path / str(count)).values()) == sorted(CLASSES[n % 2] for n in range(count))


def test_excluding_a_folder_settles_which_file_a_cell_means(tmp_path):
    files = images("new/{n}.png") | images("old/{n}.png") | {"metadata.csv": table("file,label", "{n},{label}")}
    report = pack(lay_out(tmp_path / "source", files), tmp_path / "out", exclude=["old"])
    assert (report.count, report.missing, report.copies_dropped) == (4, 0, 0)


MASKS = [{"bytes": png(9), "path": None}] * 4
REFUSALS = {
    "two-image-columns": (
        {"a.parquet": parquet(image=None, label=MASKS, photo=MASKS)},
        {"unlabelled": True},
        "--file-c",
    ),
    "masks-as-labels": ({"a.parquet": parquet(label=MASKS)}, {}, "holds images, such as masks"),
    "tar-of-tars": ({"a.tar": tar([("inner.tar", samples())])}, {}, "'inner.tar'. Unpack"),
    "gender": (images("{n}.png") | {"t.csv": table("file,gender", "{n},Male")}, {"task": "gender"}, "--label-column"),
    "no-such-task": (images("{n}.png") | {"t.csv": table("id,x,y", "{n},1,0")}, {"task": "x"}, "--file-column"),
    "readers": ({"0.png": png(0), "t.csv": "file,x\n0,1\n0,0"}, {"task": "x"}, "readers' majority"),
    "test-table": (images("{n}.png") | {"test.csv": "file\n0", "train.csv": "file,x\n0,1"}, {}, r"--labels \S+/train"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_fits_what_was_given(tmp_path, case):
    files, options, words = REFUSALS[case]
    source = lay_out(tmp_path / "source", files)
    with pytest.raises(ShardError, match=words) as refusal:
        pack(source, tmp_path / "out", labels=source / "t.csv" if "t.csv" in files else None, **options)
    assert "CelebA" not in str(refusal.value) and "--task" not in str(refusal.value)


def test_a_test_split_without_labels_is_named_as_the_cause(tmp_path):
    source = lay_out(tmp_path / "source", ["train/a/images/0.png", "test/images/1.png"])
    with pytest.raises(ShardError, match=r"own test split cannot be used.*--test-fraction"):
        options_for_test(source, None, None, {}, ["a"])
