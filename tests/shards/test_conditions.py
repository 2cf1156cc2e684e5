"""Joint classes from several columns, and images without labels."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from shards.made_up import contents, lay_out, png, tar
from vpntk_shards import ShardError, class_columns, folder_name, open_shards, options_for_test, pack

ROWS = [("a", "N", 39.9), ("b", "S", 40), ("a", "N", "065Y"), ("a", "S", ""), ("b", "N", "64,5")]
TABLE = "file;label;Site no.;age\n" + "".join(f"{n};{a};{b};{c}\n" for n, (a, b, c) in enumerate(ROWS))
AGES = ["under 40", "40 to under 65", "65 and over"]


@pytest.fixture
def source(tmp_path):
    return lay_out(lay_out(tmp_path / "source", [f"{n}.png" for n in range(5)]), {"metadata.csv": TABLE})


def test_joint_classes(source, tmp_path):
    report = pack(source, tmp_path / "out", classes=["b", "a"], by=["site no.=S,N,W", "age:40,65"], drop_unknown=True)
    assert contents(tmp_path / "out") == {
        png(0): "a; site_no=N; age=under 40",
        png(1): "b; site_no=S; age=40 to under 65",
        png(2): "a; site_no=N; age=65 and over",
        png(4): "b; site_no=N; age=40 to under 65",
    }
    sites = [site for site in "SNW" for _ in AGES]
    assert class_columns(report.classes) == {"label": [*"b" * 9, *"a" * 9], "site_no": sites * 2, "age": AGES * 6}
    assert report.left_out == 1 and "There are 18 classes" in report.notes[0]
    assert [folder_name(name) for name in report.classes] == report.classes


@pytest.mark.parametrize(
    ("options", "is_declared"),
    [
        ({"classes": ["a", "b"], "by": ["Site no.:N,S"]}, True),
        ({"classes": ["a", "b"], "by": ["Site no."]}, False),
        ({"by": ["age:40"]}, False),
        ({"unlabelled": True, "by": ["age:40"]}, True),
        ({"unlabelled": True}, True),
    ],
)
def test_classes_are_declared_only_if_no_name_comes_from_the_data(source, tmp_path, options, is_declared):
    pack(source, tmp_path / "out", drop_unknown=True, **options)
    assert open_shards(tmp_path / "out").manifest.classes_declared == is_declared


@pytest.mark.parametrize(
    ("by", "message"),
    [
        (["sex"], "no column 'sex'. Give --by one of: file, label"),
        (["Site no.=N"], "line 3: .* holds 'S', which is not among its values"),
        (["Site no.:1,2"], "line 2: .* holds 'N', where its bins need a number"),
        (["age:65,40"], "must ascend"),
        (["age:"], "not understood"),
        (["age:40", "Age"], "each column once"),
        ([f"age:{','.join(map(str, range(5000)))}"], "the limit is 10,000"),
    ],
)
def test_mistakes_in_conditions(source, tmp_path, by, message):
    with pytest.raises(ShardError, match=message):
        pack(source, tmp_path / "out", by=by, drop_unknown=True)


def test_no_image_is_lost_to_an_empty_cell(source, tmp_path):
    with pytest.raises(ShardError, match=r"'age' is empty for 1 .*'3\.png'.*,unknown.*--drop-unknown"):
        pack(source, tmp_path / "out", by=["age:40"])
    report = pack(source, tmp_path / "bins", unlabelled=True, by=["age:40,unknown"])
    assert (report.classes[-1], report.class_counts) == ("age=unknown", [1, 3, 1])
    pack(source, tmp_path / "found", by=["age"])
    assert contents(tmp_path / "found")[png(3)] == "a; age=unknown"


def test_test_images_get_the_training_sets_classes(source, tmp_path):
    options = {"by": ["Site no.", "age:40,unknown"]}
    classes = pack(source, tmp_path / "train", **options).classes
    test = lay_out(tmp_path / "held", {"0.png": png(9), "metadata.csv": "file,label,Site no.,age\n0,b,s,70\n"})
    assert pack(test, tmp_path / "test", **options_for_test(source, test, None, options, classes)).classes == classes
    assert contents(tmp_path / "test") == {png(9): "b; Site_no=S; age=40 and over"}
    with pytest.raises(ShardError, match="--test-labels"):
        options_for_test(source, lay_out(tmp_path / "folders", ["a/0.png"]), None, options, classes)


def test_conditions_in_parquet_tars_and_celeba(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"image": [png(0), png(1)], "Young": [1, -1]}), tmp_path / "a.parquet")
    fields = [json.dumps({"Young": value}).encode() for value in (1, -1)]
    members = [pair for n in (0, 1) for pair in ((f"{n}.png", png(n)), (f"{n}.json", fields[n]))]
    lay_out(tmp_path, {"a.tar": tar(members), "celeba/list_attr_celeba.txt": "Male Young\n0.png 1 1\n1.png 1 -1\n"})
    lay_out(tmp_path / "celeba/img_align_celeba", ["0.png", "1.png"])
    for name in ("a.parquet", "a.tar", "celeba"):
        pack(tmp_path / name, tmp_path / f"{name}-out", unlabelled=True, by=["Young=-1,1"])
        assert contents(tmp_path / f"{name}-out") == {png(0): "Young=1", png(1): "Young=-1"}


def test_unlabelled_images_at_any_depth(tmp_path):
    source = lay_out(tmp_path / "source", ["0.png", "x/y/1.png"])
    np.savez(tmp_path / "a.npz", train_images=np.zeros((2, 8, 8), np.uint8))
    for number, given in enumerate((source, tmp_path / "a.npz")):
        report = pack(given, tmp_path / f"out{number}", unlabelled=True)
        assert (report.classes, report.class_counts) == (["unlabelled"], [2])
    with pytest.raises(ShardError, match="--unlabelled"):
        pack(source / "x/y", tmp_path / "out")


def test_a_measurement_as_the_label_is_pointed_out(tmp_path):
    source = lay_out(tmp_path / "source", [f"{n}.png" for n in range(12)])
    lay_out(source, {"t.csv": "file,age\n" + "".join(f"{n},{30 + n}\n" for n in range(12))})
    assert "--unlabelled --by age:40,65" in pack(source, tmp_path / "ages", label_column="age").notes[0]
    assert pack(source, tmp_path / "bins", unlabelled=True, by=["age:40,65"]).class_counts == [10, 2, 0]


def test_ordinary_classes_have_no_columns():
    assert class_columns(["a", "b"]) == class_columns(["=1+1", "x; y=1"]) == {}
