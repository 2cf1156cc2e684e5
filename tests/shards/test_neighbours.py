"""Changing one row changes at most one unit: two neighbouring sources are refused, or agree on every other image."""

import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shards.made_up import contents, dicom, lay_out, pixels, png
from vpntk_shards import ShardError, pack
from vpntk_shards.persons import PersonIds
from vpntk_shards.sources import Options, open_source

FOLDERS = ("", "train/", "valid/", "test/", "more/")
OTHERS = range(1, 6)
# The ways of writing a column. All rows but the first share one, so that a guess from them has something to go by.
FLAGS = [("1", "-1"), ("1", "0"), ("x", ""), ("1", "0", "-1", ""), ("yes", "no"), ("1", "-1", ""), ("1", "NA")]
NAMES = [("a", "b"), ("0", "1"), ("café", "thé"), ("a", "b", "a, b"), ("a|b", "b"), ("a", 'b 5"'), ("A", "b")]
PERSONS = [("7", "8"), ("007", "008"), ("p7", "p8"), ("P7", "7.0")]
SPLITS = [("train",), ("train", "test"), ("",), ("valid",), ("train", "")]
PREFIXES = ["", "/old/", "set/images/", "set/others/", "/old/gone/"]
KEYS = [("file", "label"), ("path", "class")]


def units(source, **options):
    """Each packed image's class and the other images of its person, or None if the source is refused."""
    try:
        found = open_source(source, Options.of(options))
        persons = list(map(PersonIds(options.get("person_ids")).person, found.persons or found.names))
    except ShardError:
        return None
    return {name: (label, person) for name, label, person in zip(found.names, found.labels, persons, strict=True)}


def assert_neighbours(first, second):
    """Only image 0 may differ."""
    if first is not None and second is not None:
        first, second = ({name: its for name, its in side.items() if "n0" not in name} for side in (first, second))
        assert first == second


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    names = [f"{folder}{folder[:2]}n{number}.png" for folder in FOLDERS for number in (0, *OTHERS)]
    return lay_out(tmp_path_factory.mktemp("set") / "images", dict.fromkeys(names, b""))


@st.composite
def styles(draw, labels):
    return {
        "prefix": draw(st.sampled_from(PREFIXES)),
        "folders": draw(st.lists(st.sampled_from(FOLDERS), min_size=1, max_size=2)),
        "is_moved": draw(st.booleans()),
        "labels": draw(st.sampled_from(labels)),
        "person": draw(st.sampled_from(PERSONS)),
        "split": draw(st.sampled_from(SPLITS)),
        "keys": draw(st.sampled_from(KEYS)),
        "further": draw(st.sets(st.sampled_from(["person", "split"]))),
        "encoding": draw(st.sampled_from(["utf-8", "cp1252"])),
        "quote": "",
        "turn": draw(st.integers(0, 3)),
    }


def line(number, style, suffix, header):
    def cell(name):
        return style[name][(number + style["turn"]) % len(style[name])]

    folder = cell("folders")
    file = f"{style['prefix']}{'' if style['is_moved'] else folder}{folder[:2]}n{number}.png"
    if suffix == ".jsonl":
        record = dict(zip(style["keys"], (file, cell("labels")), strict=True))
        text = json.dumps(record | {key: cell(key) for key in style["further"]}, ensure_ascii=False)
    else:
        text = ";".join([file, style["quote"] + cell("labels"), *map(cell, header)])
    return f"{text}\n".encode(style["encoding"])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize("kind", ["flags", "names"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_changing_one_row_changes_at_most_one_unit(images, suffix, kind, data):
    labels = FLAGS if kind == "flags" else NAMES
    usual = data.draw(styles(labels))
    odd = data.draw(styles(labels)) | {"quote": '"'}
    options = {"task": "label"} if kind == "flags" else {}
    options |= data.draw(st.sampled_from([{}, {"split": "train"}, {"split": "all"}, {"person_ids": "exact"}]))
    header = sorted(usual["further"])
    head = ";".join(["file", "label", *header]).encode() + b"\n" if suffix == ".csv" else b""
    others = b"".join(line(number, usual, suffix, header) for number in OTHERS)
    table = images.parent / f"labels{suffix}"

    def read(first_row):
        table.write_bytes(head + first_row + others)
        return units(images, labels=table, **options)

    # The first row is absent, usual, or odd in one way.
    rows = [b"", *(line(0, usual | change, suffix, header) for change in ({}, *({key: odd[key]} for key in odd)))]
    accepted = [found for found in map(read, dict.fromkeys(rows)) if found is not None]
    for found in accepted[1:]:
        assert_neighbours(accepted[0], found)


LAYOUTS = [
    ["a", "b"],
    ["train/a", "train/b"],
    ["train/a", "train/b", "test/a"],
    ["set/train/a", "set/train/b", "set/test/b"],
    ["a/train", "b/train", "a/test"],
    ["set/a", "set/b"],
    ["a/train/b", "a/train/a"],
]


@pytest.mark.parametrize("layout", LAYOUTS, ids="+".join)
def test_one_more_file_moves_no_other_among_declared_classes(tmp_path, layout):
    source = lay_out(tmp_path, {f"{folder}/n{number}.png": b"" for number, folder in enumerate(layout, 1)})
    before = units(source, classes=["a", "b"])
    assert before
    for folder in {".", "extra", "test", *(folder for other in LAYOUTS for folder in other)}:
        lay_out(source, {f"{folder}/n0.png": b""})
        assert_neighbours(before, units(source, classes=["a", "b"]))
        (source / folder / "n0.png").unlink()


@pytest.fixture
def counts(tmp_path):
    """Pack ten images under a table, and give the counts of the classes."""
    source = lay_out(tmp_path / "images", [f"{folder}/{number}.png" for number in range(5) for folder in ("a", "b")])

    def run(table, name="t.csv", **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return pack(source, tmp_path / "out", labels=lay_out(tmp_path, {name: table}) / name, **options).class_counts

    return run


def column(name, *cells):
    return f"file,{name}\n" + "".join(f"a/{number}.png,{cell}\n" for number, cell in enumerate(cells))


def test_one_zero_among_signs_asks_what_means_no(counts):
    assert counts(column("Edema", 1, -1, -1, -1, -1), task="Edema") == [4, 1]
    mixed = column("Edema", 1, 0, -1, -1, "")
    with pytest.raises(ShardError, match="--negative 0,-1"):
        counts(mixed, task="Edema")
    with pytest.raises(ShardError, match="-1 beside empty cells"):
        counts(column("Edema", 1, -1, ""), task="Edema")
    declared = {"0": [1, 1], "-1": [2, 1], "0,-1": [3, 1], "0,blank": [2, 1]}
    assert {cells: counts(mixed, task="Edema", negative=cells.split(",")) for cells in declared} == declared


def test_tables_without_a_doubt_need_no_flag(counts):
    assert counts(column("Edema", 1, 0, 0, "", "NA"), task="Edema") == [2, 1]
    assert counts(column("Edema", 1, -1, -1, "NA"), task="Edema") == [2, 1]
    assert counts(column("Edema,Mass", "1,-1", "0,0"), task="Edema", label_column="Edema,Mass") == [1, 1]
    assert counts("file,label\na/0.png,x\nb/0.png,y\nc/0.png,y\n") == [1, 1]


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("t.csv", column("label", "é", "è").encode() + "b/0.png,é\n".encode("cp1252"), "Save all of it as UTF-8"),
        ("t.csv", column("label", '"x', "y", 'z"'), "line 3: the row of 'a/1.png' lies within a quoted cell"),
        ("t.csv", column("label,split", "x,", "y,"), "--split all"),
        ("t.jsonl", '{"file": "a/0", "class": "x"}\n{"file": "a/1", "label": "y"}', "--label-column"),
        ("t.jsonl", '{"file": "a/0", "label": "x"}\n{"file": "a/1", "label": "y", "split": "train"}', "--split all"),
    ],
    ids=["encodings", "quote", "no-splits", "keys", "one-split"],
)
def test_a_row_that_would_change_the_others_is_refused(counts, name, table, message):
    with pytest.raises(ShardError, match=message):
        counts(table, name)


def test_a_quoted_note_may_have_several_lines(counts):
    assert counts(column("label,note", 'x,"first, and\nsecond, line"', "y,")) == [1, 1]


def test_an_image_beside_the_splits_asks_which_to_pack(tmp_path):
    source = lay_out(tmp_path / "source", ["a/train/0.png", "b/train/1.png", "a/test/2.png", "a/3.png"])
    with pytest.raises(ShardError, match="--split all"):
        pack(source, tmp_path / "out")
    assert [pack(source, tmp_path / split, split=split).count for split in ("train", "test", "all")] == [2, 1, 4]


def test_a_folder_that_may_be_a_split_asks_for_the_classes(tmp_path):
    source = lay_out(tmp_path / "source", ["train/a/0.png", "train/b/1.png", "extra/2.png"])
    with pytest.raises(ShardError, match="--classes"):
        pack(source, tmp_path / "out")
    assert pack(source, tmp_path / "split", classes=["a", "b"]).class_counts == [1, 1]
    assert pack(source, tmp_path / "class", classes=["train", "extra"]).class_counts == [2, 1]


def test_ids_that_may_be_one_person_or_two(tmp_path):
    source = lay_out(
        tmp_path / "source", {f"a/{id_}.dcm": dicom(pixels(len(id_))[..., 0], PatientID=id_) for id_ in ("7", "007")}
    )
    with pytest.raises(ShardError, match=r"'007' and '7' may be one person or two.*--person-ids"):
        pack(source, tmp_path / "out")
    assert [pack(source, tmp_path / ids, person_ids=ids).persons for ids in ("loose", "exact")] == [1, 2]


def test_copies_and_links_in_two_classes_are_no_single_unit(tmp_path):
    source = lay_out(tmp_path / "source", {"a/0.png": png(0), "b/0.png": png(0), "b/1.png": png(1)})
    with pytest.raises(ShardError, match="same picture in two classes"):
        pack(source, tmp_path / "out")
    assert pack(source, tmp_path / "without", copies_as_one=True).class_counts == [0, 1]
    (source / "a/1.png").hardlink_to(source / "b/1.png")
    with pytest.raises(ShardError, match="links to one file, in two classes"):
        pack(source, tmp_path / "out")
    pack(source, tmp_path / "out", exclude=["b/0.png", "a/1.png"])
    assert contents(tmp_path / "out") == {png(0): "a", png(1): "b"}


def test_an_eleventh_namesake_moves_no_row_across_the_test_split(tmp_path):
    rows = [{"bytes": png(n), "path": "scan.png" if n < 11 else f"{n}.png"} for n in range(24)]
    for first in (0, 1):
        table = pyarrow.table({"image": rows[first:], "label": [0] * (24 - first)})
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        pack(tmp_path / "a.parquet", tmp_path / f"train{first}", test_fraction=0.5, test_out=tmp_path / f"test{first}")
    assert set(contents(tmp_path / "test0")) - {png(0)} == set(contents(tmp_path / "test1"))
