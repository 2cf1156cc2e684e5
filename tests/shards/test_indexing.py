import gzip
import json
import tarfile

import pytest

from shards.made_up import contents, lay_out, members, png, read_all, tar
from vpntk_shards import ShardError, index, open_shards

GOOD = tar(members(range(3)))  # Each sample takes 2048 bytes.
FAULTS = {
    "cut-in-a-member": ({"a.tar": GOOD[:2700]}, "cut, damaged or compressed"),
    "cut-between-samples": ({"a.tar": GOOD[:4096]}, "end marker is missing"),
    "damaged-header": ({"a.tar": GOOD[:2048] + b"x" + GOOD[2049:]}, "no valid header at byte 2048"),
    "zeroed-header": ({"a.tar": GOOD[:2048] + bytes(2048) + GOOD[4096:]}, "no valid header at byte 2048"),
    "compressed": ({"a.tar": gzip.compress(GOOD)}, "decompress"),
    "key-adjacent": ({"a.tar": tar(members([0, 0]))}, "repeated key"),
    "key-apart": ({"a.tar": tar(members([0, 1, 0]))}, "repeated key"),
    "key-in-two-tars": ({"a.tar": GOOD, "b.tar": tar(members([2]))}, r"'2' is in a\.tar and again in b\.tar"),
    "dots-in-keys": ({"a.tar": tar(members([1, 2], prefix="a."))}, "ends at its first dot"),
    "no-label": ({"a.tar": tar(members([0])[:1])}, r"one KEY\.cls"),
    "label-too-high": ({"a.tar": tar([("0.png", png(0)), ("0.cls", b"2")])}, "not a class index from 0 to 1"),
    "no-tars": ({"notes.txt": b""}, r"no \*\.tar"),
}


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_existing_tars_are_indexed_in_place(tmp_path, format):
    extras = [("README.md", b"text"), ("dir/._0.png", b"fork"), ("__meta__/x.png", b""), ("x.pkl", b"not a pickle")]
    long_names = members(range(260), prefix="é" * 80 + "/")
    files = {"a.tar": tar(extras + long_names, format), "b.tar": tar(members([260])), "empty.tar": tar([])}
    source = lay_out(tmp_path / "tars", files)
    report = index(source, tmp_path / "out", classes=["even", "odd"])
    assert (report.count, report.class_counts) == (261, [131, 130])
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"manifest.json", "hashes.safetensors"}
    assert [block.count for block in open_shards(tmp_path / "out").blocks] == [256, 4, 1, 0]
    assert contents(tmp_path / "out") == {png(n): ("even", "odd")[n % 2] for n in range(261)}
    assert {path.name: path.read_bytes() for path in source.iterdir()} == files


def test_indexing_with_persons_and_findings(tmp_path):
    more = tar([("3.jpg", b"broken"), ("3.cls", b"0"), ("4.cls", b"0"), ("4.png", png(0))])
    lay_out(tmp_path, {"tars/a.tar": GOOD, "tars/b.tar": more, "p.csv": "key,person\n0,x\n1,y\n2.png,x\n3,x\n4,z\n"})
    report = index(tmp_path / "tars", tmp_path / "out", classes=["a", "b"], persons=tmp_path / "p.csv")
    assert (report.persons, report.unreadable, report.duplicates) == (3, ["3"], [["0", "4"]])
    assert [sample.person_images for sample in read_all(tmp_path / "out")] == [3, 1, 3, 3, 1]


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_tars_are_refused(tmp_path, fault):
    files, message = FAULTS[fault]
    source = lay_out(tmp_path / "tars", files)
    with pytest.raises(ShardError, match=message):
        index(source, tmp_path / "out", classes=["a", "b"])
    assert list(tmp_path.iterdir()) == [source]
    with pytest.raises(ShardError, match=message):
        open_shards(lay_out(source, {"manifest.json": '{"classes": ["a", "b"], "count": 3}'}))


def test_links_in_a_tar_are_refused(tmp_path):
    link = tarfile.TarInfo("9.png")
    link.type, link.linkname = tarfile.LNKTYPE, "0.png"
    with pytest.raises(ShardError, match="--hard-dereference"):
        index(lay_out(tmp_path / "tars", {"a.tar": link.tobuf() + GOOD}), tmp_path / "out", classes=["a", "b"])


def test_hand_made_shards(tmp_path):
    lay_out(tmp_path, {"a.tar": GOOD, "manifest.json": json.dumps({"classes": ["a", "b"], "count": 3})})
    assert [(sample.key, sample.label) for sample in read_all(tmp_path)] == [("0", 0), ("1", 1), ("2", 0)]
    assert not open_shards(tmp_path).manifest.classes_declared
    with pytest.raises(ShardError, match="count of 3, but the tars hold 4"):
        open_shards(lay_out(tmp_path, {"b.tar": tar(members([3]))}))
