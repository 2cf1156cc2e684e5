import gzip
import json
import lzma
import tarfile

import pytest

from shards.made_up import contents, lay_out, members, png, read_all, tar
from vpntk_shards import ShardError, index, open_shards, pack

GOOD = tar(members(range(3)))  # Each sample takes 2048 bytes.
FAULTS = {
    "cut-in-a-member": ({"a.tar": GOOD[:2700]}, "cut, damaged or compressed"),
    "cut-between-samples": ({"a.tar": GOOD[:4096]}, "end marker is missing"),
    "damaged-header": ({"a.tar": GOOD[:2048] + b"x" + GOOD[2049:]}, "no valid header at byte 2048"),
    "zeroed-header": ({"a.tar": GOOD[:2048] + bytes(2048) + GOOD[4096:]}, "no valid header at byte 2048"),
    "compressed": ({"a.tar": gzip.compress(GOOD)}, "decompress"),
    "key-adjacent": ({"a.tar": tar(members([0, 0]))}, "repeated key"),
    "key-apart": ({"a.tar": tar(members([0, 1, 0]))}, "repeated key"),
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
    lay_out(tmp_path, {"tars/a.tar": GOOD, "tars/b.tar": more, "p.csv": "key,person\n0,x\n1,y\n2.png,x\n3,x\n4,x\n"})
    report = index(tmp_path / "tars", tmp_path / "out", classes=["a", "b"], persons=tmp_path / "p.csv")
    assert (report.persons, report.unreadable, report.duplicates) == (2, ["3"], [["0", "4"]])
    assert [sample.person_images for sample in read_all(tmp_path / "out")] == [3, 1, 3, 3]


def test_a_copied_tar_counts_once(tmp_path):
    source = lay_out(tmp_path / "tars", {"a.tar": GOOD, "b.tar": GOOD})
    assert index(source, tmp_path / "out", classes=["a", "b"]).count == len(read_all(tmp_path / "out")) == 3
    with pytest.raises(ShardError, match=r"'0' is in a\.tar and again in b\.tar"):
        open_shards(lay_out(source, {"manifest.json": '{"classes": ["a", "b"], "count": 6}'}))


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


def sample(key, number, label):
    """A text goes into KEY.cls, and a dict into KEY.json, before the image."""
    if isinstance(label, str):
        return [(f"{key}.cls", label.encode()), (f"{key}.png", png(number))]
    return [(f"{key}.json", json.dumps(label).encode()), (f"{key}.png", png(number)), (f"{key}.txt", b"caption")]


def tar_of(labels, first=0):
    return tar([member for key, label in enumerate(labels) for member in sample(key, first + key, label)])


CLASSES = ["cat", "dog"]
CAT_DOG = {png(0): "cat", png(1): "dog"}
both_commands = pytest.mark.parametrize("command", [index, pack])


@both_commands
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["cat\r\n", "\ufeffDog"], {}),
        ([{"label": "cat"}, {"label": "dog", "exif": {"a": [1]}}], {}),
        ([{"label": 0}, {"label": 1.0}], {}),
        ([{"label": "dog", "kind": "cat"}, {"kind": "dog"}], {"label_column": "kind"}),
    ],
    ids=["names", "json", "json-numbers", "named-field"],
)
def test_labels_as_people_store_them(tmp_path, command, labels, options):
    source = lay_out(tmp_path / "tars", {"00000.tar": tar_of(labels), "00000_stats.json": "{}"})
    command(source, tmp_path / "out", classes=CLASSES, **options)
    assert contents(tmp_path / "out") == CAT_DOG


def test_how_a_label_is_read_does_not_depend_on_the_others(tmp_path):
    for number, other in enumerate(["0", "cat", {"label": "dog"}]):
        source = lay_out(tmp_path / f"tars{number}", {"a.tar": tar_of(["0", "1", other])})
        index(source, tmp_path / f"out{number}", classes=CLASSES)
        assert contents(tmp_path / f"out{number}").items() > CAT_DOG.items()


def test_json_stays_with_its_image_at_a_blocks_end(tmp_path):
    source = lay_out(tmp_path / "tars", {"a.tar": tar_of([{"label": n % 2} for n in range(258)])})
    index(source, tmp_path / "out", classes=CLASSES)
    assert [sample.label for sample in read_all(tmp_path / "out")] == [0, 1] * 129


@both_commands
def test_keys_that_start_again_and_their_persons(tmp_path, command):
    source = lay_out(tmp_path / "tars", {"a.tar": tar_of("01"), "b.tar": tar_of("010", first=2)})
    lay_out(tmp_path, {"p.csv": "key,person\na.tar/0,x\na.tar/1,y\nb.tar/0,y\nb.tar/1,y\nb.tar/2,z\n"})
    command(source, tmp_path / "out", classes=CLASSES, persons=tmp_path / "p.csv")
    assert [sample.person_images for sample in read_all(tmp_path / "out")] == [1, 3, 3, 3, 1]


@both_commands
def test_persons_in_json(tmp_path, command):
    source = lay_out(tmp_path / "tars", {"a.tar": tar_of([{"label": 0, "patient": who} for who in (7, "p8", 7)])})
    assert command(source, tmp_path / "out", classes=CLASSES, person_column="patient").persons == 2
    assert [sample.person_images for sample in read_all(tmp_path / "out")] == [2, 1, 2]


@both_commands
def test_a_pattern_takes_only_its_tars(tmp_path, command):
    source = lay_out(tmp_path / "tars", {f"{n:05}.tar": tar_of([str(n % 2)], first=n) for n in range(3)})
    command(f"{source}/{{00000..00001}}.tar", tmp_path / "out", classes=CLASSES)
    assert contents(tmp_path / "out") == CAT_DOG
    assert command(source / "00002.tar", tmp_path / "one", classes=CLASSES).count == 1
    for pattern, message in ("{00000..00003}", r"00003\.tar"), ("{0..9", "pair up"):
        with pytest.raises(ShardError, match=message):
            command(f"{source}/{pattern}.tar", tmp_path / "refused", classes=CLASSES)


@both_commands
@pytest.mark.parametrize(
    ("train", "valid"), [("set-train-00", "set-validation-00"), ("00000", "val_0"), ("train/0", "val/0")]
)
def test_tars_of_several_splits(tmp_path, command, train, valid):
    source = lay_out(tmp_path / "tars", {f"{train}.tar": tar_of("01"), f"{valid}.tar": tar_of("1", first=2)})
    report = command(source, tmp_path / "train", classes=CLASSES)
    assert contents(tmp_path / "train") == CAT_DOG and "--split" in report.notes[0]
    command(source, tmp_path / "valid", classes=CLASSES, split="valid")
    assert contents(tmp_path / "valid") == {png(2): "dog"}
    with pytest.raises(ShardError, match="Choose --split from: train, valid"):
        command(source, tmp_path / "test", classes=CLASSES, split="test")


@both_commands
@pytest.mark.parametrize("held_out", ["set-dev-00", "testset", "setVal"])
def test_tars_that_may_be_held_out_are_refused(tmp_path, command, held_out):
    source = lay_out(tmp_path / "tars", {"set.tar": tar_of("01"), f"{held_out}.tar": tar_of("1", first=2)})
    with pytest.raises(ShardError, match=f"'{held_out}.tar' may be a validation.*--split all"):
        command(source, tmp_path / "all", classes=CLASSES)
    assert command(source, tmp_path / "all", classes=CLASSES, split="all").count == 3
    (source / "valid").mkdir()
    (source / f"{held_out}.tar").rename(source / f"valid/{held_out}.tar")
    command(source, tmp_path / "train", classes=CLASSES)
    assert contents(tmp_path / "train") == CAT_DOG


@pytest.mark.parametrize(("suffix", "compress"), [("tar.gz", gzip.compress), ("tar.xz", lzma.compress)])
def test_index_sends_compressed_tars_to_pack_which_takes_them(tmp_path, suffix, compress):
    data = compress(tar_of(["cat", "dog", {"label": None}]))
    source = lay_out(tmp_path / "tars", {f"a.{suffix}": data})
    with pytest.raises(ShardError, match="vpntk pack"):
        index(source, tmp_path / "out", classes=CLASSES)
    assert pack(source, tmp_path / "out").left_out == 1 and contents(tmp_path / "out") == CAT_DOG
    with pytest.raises(ShardError, match="cut or damaged"):
        pack(lay_out(source, {f"a.{suffix}": data[:-20]}), tmp_path / "cut")
    with pytest.raises(ShardError, match="count twice"):
        pack(lay_out(source, {"a.tar": GOOD}), tmp_path / "twice")


@pytest.mark.parametrize("fault", ["cut-in-a-member", "cut-between-samples", "damaged-header", "key-apart"])
def test_pack_refuses_faulty_tars_too(tmp_path, fault):
    with pytest.raises(ShardError, match=r"cut or damaged|repeated key"):
        pack(lay_out(tmp_path / "tars", FAULTS[fault][0]), tmp_path / "out")


@both_commands
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tar([("cat/0.png", png(0)), ("dog/1.png", png(1))]), "unpack the tars"),
        (tar_of([{"caption": "x", "class": 1}]), "--label-column one of: caption, class"),
        (tar_of([{"label": [0, 1]}]), "one text or number"),
        (tar_of(["bird"]), "Add it to --classes"),
    ],
    ids=["class-folders", "other-field", "list", "other-class"],
)
def test_both_commands_name_the_same_way_out(tmp_path, command, data, message):
    with pytest.raises(ShardError, match=message):
        command(lay_out(tmp_path / "tars", {"a.tar": data}), tmp_path / "out", classes=CLASSES)


def test_packed_shards_are_not_packed_again_without_their_ledger(tmp_path):
    pack(lay_out(tmp_path / "tars", {"a.tar": GOOD}), tmp_path / "out")
    with pytest.raises(ShardError, match="already packed"):
        pack(tmp_path / "out", tmp_path / "again")
