import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import vpntk_shards as s
from shards.made_up import contents, encoded, lay_out, members, pictures, pixels, png, tar

V1 = Path(__file__).parents[1] / "stored" / "v1" / "shards"


def packed(tmp_path, name, files, **options):
    s.pack(lay_out(tmp_path / f"{name}-source", files), tmp_path / name, **options)
    return s.open_shards(tmp_path / name)


def test_a_picture_has_one_hash_in_any_format_and_any_kind_of_shards(tmp_path):
    files = {"a/0.bmp": encoded(pixels(0), "BMP"), "a/1.tif": encoded(pixels(1), "TIFF"), "a/2.png": png(2)}
    ours = packed(tmp_path, "packed", files)
    tars = lay_out(tmp_path / "tars", {"a.tar": tar(members([2, 1, 0]))})
    s.index(tars, tmp_path / "indexed", classes=["a", "b"])
    lay_out(tars, {"manifest.json": json.dumps({"classes": ["a", "b"], "count": 3})})
    other = lay_out(tmp_path / "other", {"0.webp": encoded(pixels(0), "WEBP", lossless=True), "1.png": png(9)})
    hashes = s.file_hashes([*s.image_files(other), tmp_path / "absent.png"])
    for shards in (ours, s.open_shards(tmp_path / "indexed"), s.open_shards(tars)):
        assert s.shard_hashes(shards).holds(hashes).tolist() == [True, False, False]
        assert pictures(shards.location) == pictures(ours.location)


def test_version_1_shards_are_hashed_and_keep_their_fingerprint(tmp_path):
    old = s.open_shards(V1)
    assert old.manifest.fingerprint == "6de537bf6f60d6444b4156e24915eef82eb85936dfc1c53b7465e360f8a7fbb4"
    again = packed(tmp_path, "again", {f"a/{n}.png": data for n, data in enumerate(contents(V1))})
    assert pictures(V1) == pictures(again.location) and (old.manifest.grey, old.manifest.fit) == (False, "crop")
    found = s.overlap(again, old)
    assert found.by_content.all() and found.by_person is None


def test_overlap_by_content_and_by_person(tmp_path):
    lay_out(tmp_path, {"p.csv": "file,person\n0,7\n1,8\nx,9\ny,007\nz,10\n"})
    train = packed(tmp_path, "train", {"a/0.png": png(0), "a/1.png": png(1)}, persons=tmp_path / "p.csv")
    test = packed(
        tmp_path, "test", {"a/x.png": png(1), "a/y.png": png(2), "a/z.png": png(3)}, persons=tmp_path / "p.csv"
    )
    found = s.overlap(test, train)
    assert np.array_equal([found.by_content, found.by_person, found.either], [[1, 0, 0], [0, 1, 0], [1, 1, 0]])
    (tmp_path / "train" / "hashes.safetensors").write_bytes(b"damaged")
    assert s.overlap(test, train).either.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("options", "is_same"), [({}, True), ({"person_ids": "exact"}, True), ({"id_scope": "trial"}, False)]
)
def test_persons_compare_between_packings_of_one_scope(tmp_path, options, is_same):
    first = packed(tmp_path, "first", {"a/patient7/0.png": png(0)})
    second = packed(tmp_path, "second", {"a/PATIENT7/1.png": png(1), "a/PATIENT7/2.png": b"cut"}, **options)
    assert s.overlap(second, first).by_person.tolist() == [is_same, False] and s.person_hashes(second)[1] == 0


def test_the_pictures_of_other_shards_can_be_left_out(tmp_path):
    train = packed(tmp_path, "train", {"a/0.png": png(0)})
    packed(tmp_path, "test", {"a/x.bmp": encoded(pixels(0), "BMP"), "a/y.png": png(1)}, without=train.location)
    assert contents(tmp_path / "test") == {png(1): "a"}


def test_copies_stay_on_one_side_of_a_test_split(tmp_path):
    files = {f"a/{n}-{copy}.png": png(n) for n in range(12) for copy in range(3)}
    packed(tmp_path, "train", files, keep=["copies"], test_fraction=0.5, test_out=tmp_path / "test")
    assert not pictures(tmp_path / "train") & pictures(tmp_path / "test")


def test_copies_under_two_persons_are_refused_unless_they_are_blank(tmp_path):
    blank = encoded(0 * pixels(0))
    files = {f"a/patient{n}/{name}.png": data for n in (1, 2) for name, data in (("0", blank), ("1", png(n)))}
    assert (
        s.most_copies(packed(tmp_path, "out", files, classes=["a"])) == 1
        and s.open_shards(tmp_path / "out").manifest.count == 4
    )
    with pytest.raises(s.ShardError, match=r"under two persons.*--exclude /a/patient2/2\.png.*--keep copies"):
        packed(tmp_path, "other", files | {"a/patient2/2.png": png(1)}, classes=["a"], copies_as_one=True)


@pytest.mark.parametrize(
    "lost", [{"b/0.png": b"cut"}, {"b/0.nii.gz": b"volume"}, {"metadata.csv": "file,label\n0,a\n9,b"}]
)
def test_a_class_without_a_readable_file_is_refused(tmp_path, lost):
    with pytest.raises(s.ShardError, match="of the class 'b'"):
        packed(tmp_path, "out", {"a/0.png": png(0), "a/1.png": png(1)} | lost, classes=["a", "b"])


def test_copies_are_counted_or_packed_once(tmp_path):
    files = {"a/0.png": png(0), "a/1.bmp": encoded(pixels(0), "BMP"), "a/2.png": png(0), "b/3.png": png(3)}
    assert s.most_copies(packed(tmp_path, "all", files, keep=["copies"])) == 3
    report = s.pack(tmp_path / "all-source", tmp_path / "once")
    assert (report.count, report.most_copies, report.copies_dropped) == (2, 1, 2)
    assert contents(tmp_path / "once") == {png(0): "a", png(3): "b"}


@pytest.mark.parametrize("good", [0, 1])
def test_a_source_with_few_readable_images_is_refused(tmp_path, good):
    files = {f"a/{n}.png": png(n) if n < good else b"text" for n in range(3)}
    with pytest.raises(s.ShardError, match=f"{3 - good} of the 3 images cannot be read"):
        packed(tmp_path, "out", files)
    assert s.unreadable_classes(packed(tmp_path, "out", files, min_readable=0)) == ([] if good else ["a"])


def test_other_shards_without_a_readable_image_are_known(tmp_path):
    broken = tar([("0.png", b"text"), ("0.cls", b"0")])
    lay_out(tmp_path, {"a.tar": broken, "manifest.json": '{"classes": ["a"], "count": 1}'})
    assert s.unreadable_classes(s.open_shards(tmp_path)) == ["a"]


def test_the_state_follows_images_labels_and_persons_and_nothing_else(tmp_path):
    source = lay_out(tmp_path / "source", ["a/0.png", "b/1.png"])
    options = {"labels": tmp_path / "l.csv", "persons": tmp_path / "p.csv"}
    lay_out(tmp_path, {"l.csv": "0,a", "p.csv": "0,x"})
    changes = [
        lambda: lay_out(source, {"a/2.png": png(2)}),
        lambda: (source / "a/2.png").rename(source / "b/2.png"),
        lambda: os.utime(lay_out(source, {"b/2.png": png(3)}) / "b/2.png", (1, 1)),
        lambda: lay_out(tmp_path, {"l.csv": "0,b"}),
        lambda: lay_out(tmp_path, {"p.csv": "0,y"}),
        lambda: lay_out(source, {"metadata.csv": "0,a"}),
    ]
    states = [s.source_state(source, options)]
    for change in changes:
        change()
        states.append(s.source_state(source, options))
    assert len(set(states)) == len(states)
    lay_out(source, {".DS_Store": "", "out/preview.png": png(5)})
    lay_out(tmp_path, {"p.csv": "0,y"})
    moved = shutil.move(source, tmp_path / "moved")
    assert s.source_state(moved, options, ignore=[tmp_path / "moved" / "out"]) == states[-1]
