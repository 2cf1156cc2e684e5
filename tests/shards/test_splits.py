import pyarrow
import pyarrow.parquet
import pytest

from shards.made_up import contents, lay_out, png
from vpntk_shards import ShardError, options_for_test, pack, splits

TWINS = ["train/0.png", "train/1.png", "test/0.png"]
# Name: (images, tables, pack's options). The first two images are the training split, and the third the test split.
LAYOUTS = {
    "folders": (["train/a/0.png", "train/b/1.png", "test/b/0.png", "val/c/3.png"], {}, {}),
    "other-names": (["Training/a/0.png", "Training/b/1.png", "Testing/b/0.png"], {}, {}),
    "with-words": (["seg_train/a/0.png", "seg_train/b/1.png", "seg_test/b/0.png", "seg_pred/3.png"], {}, {}),
    "wrapped": (["set/train/a/0.png", "set/train/b/1.png", "set/test/b/0.png"], {}, {}),
    "within-classes": (["a/train/0.png", "b/train/1.png", "b/test/0.png"], {}, {}),
    "metadata": (
        TWINS,
        {
            "train/metadata.csv": "file_name,label\n0.png,a\n1.png,b\n",
            "test/metadata.jsonl": '{"file": 0, "label": "b"}',
        },
        {},
    ),
    "one-metadata": (TWINS, {"metadata.csv": "file_name,label\ntrain/0.png,a\ntrain/1.png,b\ntest/0.png,b\n"}, {}),
    "column": (
        ["0.png", "1.png", "2.png"],
        {"t.csv": "file,label,Split\n0,a,train\n1,b,TRAIN\n2,b,test\n"},
        {"labels": "t.csv"},
    ),
    "column-and-namesakes": (
        TWINS,
        {"t.csv": "id,dx,set\n0,a,train\n1,b,train\n0,b,test\n"},
        {"labels": "t.csv", "file_column": "id", "label_column": "dx", "split_column": "set"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_split_layouts(tmp_path, monkeypatch, layout):
    images, tables, options = LAYOUTS[layout]
    source = lay_out(lay_out(tmp_path / "source", images), tables)
    monkeypatch.chdir(source)
    report = pack(source, tmp_path / "train", **options)
    assert contents(tmp_path / "train") == {png(0): "a", png(1): "b"} and report.classes == ["a", "b"]
    assert "Only the split 'train'" in report.notes[0] and (options or splits(source) >= {"train", "test"})
    assert pack(source, tmp_path / "test", **options_for_test(source, None, None, options, report.classes)).count == 1
    assert contents(tmp_path / "test") == {png(2): "b"}


def test_a_class_may_be_called_train(tmp_path):
    source = lay_out(tmp_path / "source", ["train/freight/0.png", "car/1.png", "test tube/2.png"])
    assert pack(source, tmp_path / "out").classes == ["car", "test tube", "train"]


def test_splits_without_classes_are_refused(tmp_path):
    with pytest.raises(ShardError, match="no class folders"):
        pack(lay_out(tmp_path / "source", TWINS), tmp_path / "out")


def test_an_unlabelled_test_folder_is_no_test_split(tmp_path):
    source = lay_out(tmp_path / "source", ["train/a/0.png", "test/1.png"])
    assert pack(source, tmp_path / "out").count == 1
    assert options_for_test(source, None, None, {}, ["a"]) is None


def test_a_table_for_each_split(tmp_path):
    source = lay_out(tmp_path / "source", ["train/0.png", "valid/0.png"])
    lay_out(source, {"train.csv": "id,dx\n0,a\n", "valid.csv": "id,dx\n0,b\n"})
    options = {"labels": source / "train.csv", "file_column": "id", "label_column": "dx"}
    pack(source, tmp_path / "train", **options)
    pack(source, tmp_path / "test", **options_for_test(source, source, source / "valid.csv", options, ["a", "b"]))
    assert (contents(tmp_path / "train"), contents(tmp_path / "test")) == ({png(0): "a"}, {png(1): "b"})


def test_a_parquet_column_of_splits_is_obeyed(tmp_path):
    columns = {"image": [png(0), png(1)], "label": [1.0, 0.0], "split": ["train", "val"], "who": [3, 4]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert pack(tmp_path / "a.parquet", tmp_path / "train", person_column="who").persons == 1
    pack(tmp_path / "a.parquet", tmp_path / "valid", split="valid")
    assert (contents(tmp_path / "train"), contents(tmp_path / "valid")) == ({png(0): "1"}, {png(1): "0"})


@pytest.mark.parametrize(("name", "persons"), [("7", 1), ("0", None), ("unlisted", None)])
def test_another_test_folder_gets_the_reading_and_only_persons_that_are_its_own(tmp_path, name, persons):
    lay_out(lay_out(tmp_path, ["train/0.png", f"test/a/{name}.png"]), {"t.csv": "id,dx,who\n0,a,x\n7,a,y\n"})
    options = {"labels": tmp_path / "t.csv", "persons": tmp_path / "t.csv", "label_column": "dx", "grey": True}
    options |= {"file_column": "id", "person_column": "who"}
    chosen = options_for_test(tmp_path / "train", tmp_path / "test", None, options, ["a"])
    assert chosen["grey"] and pack(tmp_path / "test", tmp_path / "out", **chosen).persons == persons
