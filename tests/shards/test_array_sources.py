import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from shards.made_up import ATTRIBUTES, FLAGS, IDENTITIES, contents, lay_out, pixels, png, read_all
from vpntk_shards import ShardError, decode_square, pack, splits


def write_parquet(path, numbers, metadata=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": png(n), "path": None} for n in numbers]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, **columns}, metadata=metadata), path, row_group_size=3)
    return path


def test_parquet_with_class_names(tmp_path):
    features = {"info": {"features": {"label": {"names": ["dog", "cat", "bird"], "_type": "ClassLabel"}}}}
    path = write_parquet(tmp_path / "a.parquet", range(4), {"huggingface": json.dumps(features)}, label=[1, -1, 0, 1])
    report = pack(path, tmp_path / "out")
    assert (report.classes, report.left_out) == (["dog", "cat", "bird"], 1)
    assert contents(tmp_path / "out") == {png(0): "cat", png(2): "dog", png(3): "cat"}


def test_parquet_celeba(tmp_path):
    for name, rows in {"train-0-of-2": range(2), "train-1-of-2": range(2, 6), "validation-0": range(6, 8)}.items():
        flags = {attribute: [FLAGS[n][at] == "1" for n in rows] for at, attribute in enumerate(ATTRIBUTES)}
        path = tmp_path / "set" / "img_align+identity+attr" / f"{name}.parquet"
        write_parquet(path, rows, celeb_id=[IDENTITIES[n] for n in rows], **flags)
    assert splits(tmp_path / "set") == {"train", "valid"}
    assert pack(tmp_path / "set", tmp_path / "train", task="hair", persons="celeb_id").class_counts == [2, 1, 1]
    assert [sample.person_images for sample in read_all(tmp_path / "train")] == [3, 3, 3, 1]
    assert pack(tmp_path / "set", tmp_path / "valid", task="gender", split="valid").persons == 1
    assert contents(tmp_path / "valid") == {png(6): "male", png(7): "female"}


def test_parquet_with_other_columns(tmp_path):
    table = pyarrow.table({"img": [png(0), None], "kind": ["b", "a"], "person": ["x", "x"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(ShardError, match=r"no column 'label'.*img, kind, person"):
        pack(tmp_path / "a.parquet", tmp_path / "out")
    report = pack(tmp_path / "a.parquet", tmp_path / "out", labels="kind", min_readable=0)
    assert (report.classes, report.persons, report.unreadable) == (["a", "b"], 1, ["a_1"])


def test_rows_without_names_are_split_by_content(tmp_path):
    for first in (0, 1):
        path = write_parquet(tmp_path / "a.parquet", range(first, 30), label=[0] * (30 - first))
        pack(path, tmp_path / f"train{first}", test_fraction=0.5, test_out=tmp_path / f"test{first}")
    assert set(contents(tmp_path / "test0")) - {png(0)} == set(contents(tmp_path / "test1"))


def test_two_versions_of_a_parquet_set_are_refused(tmp_path):
    for version in ("full", "cropped"):
        write_parquet(tmp_path / "set" / version / "train.parquet", [0], label=[0])
    with pytest.raises(ShardError, match="two versions"):
        pack(tmp_path / "set", tmp_path / "out")


@pytest.mark.parametrize("name", ["a.parquet", "a.npz"])
def test_damaged_array_files(tmp_path, name):
    with pytest.raises(ShardError, match="not a readable"):
        pack(lay_out(tmp_path, {name: b"version 1 of a pointer file"}) / name, tmp_path / "out")


@pytest.mark.parametrize("grey", [False, True])
def test_medmnist(tmp_path, grey):
    images = np.stack([pixels(n)[..., 0] if grey else pixels(n) for n in range(3)])
    labels = np.array([[0], [2], [1]], np.uint8)
    path = tmp_path / "set.npz"
    np.savez_compressed(path, train_images=images, train_labels=labels, val_images=images[:1], val_labels=labels[:1])
    assert splits(path) == {"train", "valid"}
    pack(path, tmp_path / "train", classes=["x", "y", "z"])
    samples = read_all(tmp_path / "train")
    assert [sample.label for sample in samples] == [0, 2, 1]
    assert all(
        (decode_square(s.data, 8) == np.atleast_3d(image)).all() for s, image in zip(samples, images, strict=True)
    )
    assert pack(path, tmp_path / "valid", split="valid").class_counts == [1, 0, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"train_labels": np.array([{}, {}], dtype=object)}, "is object"),
        ({"train_labels": np.zeros((2, 14), np.uint8)}, "several labels"),
        ({"train_labels": np.array([0])}, "2 train images but 1 labels"),
        ({"train_images": np.zeros((2, 8, 8, 8), np.uint8)}, "volumes as slices"),
        ({"train_images": np.zeros((2, 8, 8), np.float32)}, "must be uint8"),
    ],
)
def test_unusable_npz_files(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **{"train_images": np.zeros((2, 8, 8), np.uint8), "train_labels": [0, 1], **arrays})
    with pytest.raises(ShardError, match=message):
        pack(tmp_path / "a.npz", tmp_path / "out")


@pytest.mark.parametrize("name", [None, "3.png", "new.png"])
def test_a_row_with_any_name_moves_no_other(tmp_path, name):
    rows = [{"bytes": png(n), "path": f"{n}.png"} for n in range(30)]
    for side, images in enumerate([rows, [{"bytes": png(99), "path": name}, *rows]]):
        pyarrow.parquet.write_table(
            pyarrow.table({"image": images, "label": [0] * len(images)}), tmp_path / "a.parquet"
        )
        pack(tmp_path / "a.parquet", tmp_path / f"train{side}", test_fraction=0.5, test_out=tmp_path / f"test{side}")
    assert set(contents(tmp_path / "test1")) - {png(99)} == set(contents(tmp_path / "test0"))
