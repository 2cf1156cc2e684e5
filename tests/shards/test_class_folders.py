import dataclasses
import json
import os
import pickle
import subprocess
import sys
import tarfile

import pytest

from shards.made_up import contents, lay_out, png, read_all
from vpntk_shards import ShardError, image_files, is_celeba, open_shards, pack, splits


@pytest.fixture
def source(tmp_path):
    return lay_out(tmp_path / "source", ["cat/a.png", "cat/b.png", "dog/deep/c.png"])


def test_class_folders(source, tmp_path):
    out = tmp_path / "out"
    report = pack(str(source), str(out), shard_size=2)
    assert (report.count, report.classes, report.class_counts, report.persons) == (3, ["cat", "dog"], [2, 1], None)
    assert json.loads(json.dumps(dataclasses.asdict(report)))["count"] == 3
    assert contents(out) == {png(0): "cat", png(1): "cat", png(2): "dog"}
    assert not open_shards(out).manifest.classes_declared
    assert out.stat().st_mode & 0o777 == 0o700
    assert (is_celeba(source), splits(source)) == (False, set())
    with tarfile.open(out / "shard-000001.tar") as archive:
        assert archive.getnames() == ["000000002.png", "000000002.cls"]


def test_declared_classes_keep_their_order_and_empty_ones(source, tmp_path):
    assert pack(source, tmp_path / "out", classes=["dog", "bird", "cat"]).class_counts == [1, 0, 2]
    assert open_shards(tmp_path / "out").manifest.classes_declared


def test_numbered_folders_are_in_numeric_order(tmp_path):
    source = lay_out(tmp_path / "source", ["10/a.png", "2/a.png"])
    assert pack(source, tmp_path / "out").classes == ["2", "10"]


def test_awkward_names_and_stray_files(tmp_path):
    images = ["<script>/a.1.png", "<script>/a.2.png", "=1+1/é b.JPG", "cafe\u0301/{1..3}#?.PNG", "x/\udcff.png"]
    strays = [".DS_Store", "__MACOSX/x/a.png", "cover.png", "notes/read me.txt", "x/._a.png", "x/Thumbs.db"]
    source = lay_out(tmp_path / "source", images + strays)
    report = pack(source, tmp_path / "pipe:{a,b}#?*::x")
    assert report.classes == ["<script>", "=1+1", "café", "x"]
    assert report.skipped == [".DS_Store", "__MACOSX", *strays[2:]]
    assert [sample.data for sample in read_all(tmp_path / "pipe:{a,b}#?*::x")] == [png(n) for n in range(5)]
    assert image_files(source) == [source / name for name in sorted([*images, "cover.png"])]


def test_links_are_followed_but_not_in_circles(source, tmp_path):
    (source / "bird").symlink_to(lay_out(tmp_path / "elsewhere", {"d.png": png(9)}))
    (source / "cat" / "up").symlink_to(source)
    (source / "cat" / "gone.png").symlink_to("nowhere")
    os.mkfifo(source / "cat" / "pipe.png")
    report = pack(source, tmp_path / "out")
    assert (report.class_counts, report.skipped) == ([1, 2, 1], ["cat/gone.png", "cat/pipe.png", "cat/up"])


def test_unreadable_images_and_duplicates_are_packed_and_reported(source, tmp_path):
    lay_out(source, {"cat/cut.png": png(5)[:100], "cat/empty.jpg": b"", "cat/same.png": png(0)})
    report = pack(source, tmp_path / "out")
    assert report.unreadable == ["cat/cut.png", "cat/empty.jpg"]
    assert report.duplicates == [["cat/a.png", "cat/same.png"]]
    assert report.count == len(read_all(tmp_path / "out")) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["cat"]}, "'dog', which is not among the classes"),
        ({"classes": ["cat", "cat", "dog"]}, "listed 2 times"),
        ({"classes": ["cat", "dog", ""]}, "not a class name"),
        ({"classes": "cat,dog"}, "must be a list"),
        ({"classes": [str(n) for n in range(10_001)]}, "the limit is 10,000"),
        ({"split": "test"}, "It has none: leave --split out"),
        ({"task": "gender"}, "--task needs a table"),
        ({"labels": "absent.csv"}, "Cannot read the table absent.csv"),
        ({"shard_size": 0}, "at least 1"),
        ({"test_fraction": 0.2}, "go together"),
        ({"test_fraction": float("nan"), "test_out": "test"}, "between 0 and 1"),
        ({"test_fraction": 0.5, "test_out": "new/out/test"}, "overlap"),
        ({"test_fraction": 1e-9, "test_out": "test"}, "one side empty"),
    ],
)
def test_mistakes_leave_nothing_behind(source, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ShardError, match=message) as caught:
        pack(source, "new/out", **options)
    assert list(tmp_path.iterdir()) == [source]
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args


@pytest.mark.parametrize(("name", "message"), [("absent", "does not exist"), ("cat", "no class folders")])
def test_a_wrong_source(source, tmp_path, name, message):
    with pytest.raises(ShardError, match=message):
        pack(source / name, tmp_path / "out")


def test_only_an_empty_output_is_replaced(source, tmp_path):
    (tmp_path / "out").mkdir()
    pack(source, tmp_path / "out")
    for taken in (tmp_path / "out", source / "cat" / "a.png"):
        with pytest.raises(ShardError, match="never overwritten"):
            pack(source, taken)
    assert len(read_all(tmp_path / "out")) == 3


def test_a_full_disk_leaves_nothing_behind(source, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ShardError, match="No space left"):
        pack(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_the_ledger_is_only_recorded(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pack(source, "with", ledger="ledger.json")
    pack(source, "without")
    assert open_shards("with").manifest.ledger == str(tmp_path / "ledger.json")
    assert not (tmp_path / "ledger.json").exists()
    assert open_shards("with").manifest.fingerprint == open_shards("without").manifest.fingerprint


def test_packing_and_opening_import_no_heavy_package(source, tmp_path):
    script = (
        "import sys, vpntk_shards as s; s.pack(*sys.argv[1:]); s.plan(s.open_shards(sys.argv[2]), 2);"
        "print({'torch', 'pyarrow', 'webdataset', 'vpntk_dist', 'vpntk_kernels'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script, source, tmp_path / "out"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n", "")


def test_a_file_counts_once_however_it_is_linked(source, tmp_path):
    (source / "a-cat").symlink_to("cat")
    (source / "dog" / "again").symlink_to("deep")
    (source / "cat" / "soft.png").symlink_to("a.png")
    (source / "cat" / "z.png").hardlink_to(source / "cat" / "b.png")
    report = pack(source, tmp_path / "out")
    assert (report.classes, report.class_counts, report.duplicates) == (["cat", "dog"], [2, 1], [])
    assert len(report.linked) == 7 and "dog/again/c.png" in report.linked


def test_earlier_shards_inside_the_source_add_no_image(source):
    first, second = (pack(source, source / name) for name in ("first", "second"))
    assert (second.classes, second.count) == (first.classes, first.count)
