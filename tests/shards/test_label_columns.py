"""Label files with their own column names, ids and conventions, as public medical sets have them."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from shards.made_up import contents, lay_out, png, read_all
from vpntk_shards import ShardError, pack


def save(path, rows):
    records = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.active.append(["Notes on the study"])
        sheet = book.create_sheet("Cases")
        for row in [["Export of all cases"], [], *rows]:
            sheet.append([None, *row])
        book.save(path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n\n" for record in records))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(rows)
    return path


@pytest.fixture
def labels_of(tmp_path):
    """Pack the files under a table, and give each file's class, or None."""

    def run(rows, files=None, suffix=".csv", **options):
        files = files or [f"{n}.png" for n in range(len(rows) - 1)]
        source = lay_out(tmp_path / "images", files)
        run.report = pack(source, tmp_path / "out", labels=save(source / f"table{suffix}", rows), **options)
        return [contents(tmp_path / "out").get(png(n)) for n in range(len(files))]

    return run


def numbered(header, *rows):
    return [["file", *header], *([n, *row] for n, row in enumerate(rows))]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
def test_named_columns_in_each_format(labels_of, tmp_path, suffix):
    rows = [["Scan no.", "Grade, final", "Patient ID", "Set"], [7, 1.0, 5, "Train"], [8, 0.0, 5, "training"]]
    rows += [[9, None, None, "train"], [10, 1.0, 6, "test"]]
    columns = {"file_column": "scan no.", "label_column": "Grade, final", "person_column": "Patient ID"}
    files = ["x/007.png", "x/008.jpg", "y/009.png", "y/010.png"]
    assert labels_of(rows, files, suffix, **columns, split_column="Set") == ["1", "0", None, None]
    assert (labels_of.report.left_out, labels_of.report.persons, labels_of.report.skipped) == (1, 1, [])
    assert [sample.person_images for sample in read_all(tmp_path / "out")] == [2, 2]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx"])
def test_unknown_columns_are_listed_with_the_flags(labels_of, suffix):
    with pytest.raises(ShardError, match=r"--file-column.*--label-column.*It has: id_code, diagnosis\."):
        labels_of([["id_code", "diagnosis"], ["0", "x"]], suffix=suffix)


@pytest.mark.parametrize(
    "cell", ["Set-v1/train/p{}/view.jpg", "C:\\data\\train\\p{}\\view.jpg", "/mnt/x/train/p{}/view", "p{}/view.jpg"]
)
def test_ids_with_a_longer_or_shorter_path(labels_of, cell):
    rows = [["file", "label"], *([cell.format(n), "abc"[n]] for n in range(3))]
    assert labels_of(rows, ["train/p0/view.jpg", "train/p1/view.jpg"]) == ["a", "b"]
    assert labels_of.report.missing == 1


def test_files_that_were_moved_into_other_folders(labels_of):
    assert labels_of([["file", "label"], ["/old/a.png", "x"], ["/old/b.png", "y"]], ["1/a.png", "2/b.png"]) == [
        "x",
        "y",
    ]


def test_a_namesake_in_a_sibling_folder_labels_nothing(labels_of):
    rows = [["file", "label"], ["set/images/0.png", "a"], ["set/others/0.png", "b"], ["set/others/1.png", "b"]]
    with pytest.raises(ShardError, match="--path-prefix set/images"):
        labels_of(rows, ["0.png", "1.png"])
    assert labels_of(rows, ["0.png", "1.png"], path_prefix="set/images") == ["a", None]


def test_untidy_labels(labels_of):
    cells = ["2", "2.0", "２", "2,0", " 10.00", "2.5", "None", "NA", "n/a", "NaN", "#N/A", ""]
    assert labels_of(numbered(["label"], *zip(cells))) == ["2", "2", "2", "2", "10", "2.5", "None", *[None] * 5]
    assert labels_of.report.left_out == 5


def test_a_declared_class_may_look_untidy(labels_of):
    assert labels_of(numbered(["label"], ["NA"], ["a|b"], [1]), classes=["NA", "a|b", "1.0"]) == ["NA", "a|b", "1.0"]


def test_one_hot_columns(labels_of):
    rows = numbered(["MEL", "NV", "DF", "age"], [0.0, 1.0, 0.0, 50], ["TRUE", "", "", 60], [0, 0, 0, 70])
    assert labels_of(rows, label_column="NV, MEL,DF") == ["NV", "MEL", None]
    assert (labels_of.report.classes, labels_of.report.left_out) == (["NV", "MEL", "DF"], 1)


@pytest.mark.parametrize("cell", ["Mass|Effusion", "Mass; Effusion", "['Mass', 'Effusion']", ["Mass", "Effusion"]])
def test_a_list_of_findings_needs_a_task(labels_of, cell):
    rows = numbered(["label"], [cell], ["Effusion"], ["Mass"], ["Pleural Effusion"], [""])
    with pytest.raises(ShardError, match=r"several findings.*--task"):
        labels_of(rows, suffix=".jsonl")
    with pytest.raises(ShardError, match="--task takes one of: Effusion, Mass, Pleural Effusion"):
        labels_of(rows, suffix=".jsonl", task="Efusion")
    assert labels_of(rows, suffix=".jsonl", task="Effusion") == [*["Effusion"] * 2, *["not_Effusion"] * 2, None]


@pytest.mark.parametrize(
    ("cells", "negative", "right"),
    [
        ([1.0, 0.0, -1.0, ""], ["0"], ["Edema", "not_Edema", None, None]),
        ([1, -1], None, ["Edema", "not_Edema"]),
        (["x", ""], ["blank"], ["Edema", "not_Edema"]),
    ],
    ids=["uncertain", "signs", "ticks"],
)
def test_columns_of_findings_need_a_task(labels_of, cells, negative, right):
    rows = numbered(["Mass", "Edema"], *([1, cell] for cell in cells))
    with pytest.raises(ShardError, match=r"Mass and Edema.*--task"):
        labels_of(rows, label_column="Mass,Edema")
    if negative:
        with pytest.raises(ShardError, match=f"--negative {negative[0]}"):
            labels_of(rows, label_column="Mass,Edema", task="Edema")
    assert labels_of(rows, label_column="Mass,Edema", task="Edema", negative=negative) == right


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"person_column": "who"}, "no column 'who'. Give --person-column one of: file, label, age"),
        ({"label_column": "label,age"}, "holds 'a', where it needs 1 or 0"),
        ({"label_column": "label,age", "task": "b"}, "none of the label columns"),
        ({"file_column": "age"}, "such as '50', names one of its folders or images"),
        ({"split": "test"}, "has no split 'test'"),
    ],
)
def test_column_mistakes(labels_of, options, message):
    with pytest.raises(ShardError, match=message):
        labels_of(numbered(["label", "age"], ["a", 50]), **options)


def test_the_only_table_is_found_once_its_columns_are_named(tmp_path):
    source = lay_out(tmp_path / "source", ["scans/0.png"])
    save(source / "cases.xlsx", numbered(["dx"], ["a"]))
    assert "'cases.xlsx'" in pack(source, tmp_path / "folders").notes[0]
    assert pack(source, tmp_path / "table", label_column="dx").classes == ["a"]


def test_persons_in_a_spreadsheet_of_their_own(tmp_path):
    source = lay_out(tmp_path / "source", ["a/0.png", "b/1.png"])
    persons = save(tmp_path / "p.xlsx", [["Scan", "MRN"], [0, 12], [1, "12.0"]])
    assert pack(source, tmp_path / "out", persons=persons, file_column="Scan", person_column="MRN").persons == 1


def test_chestmnist_needs_a_task(tmp_path):
    labels = np.zeros((3, 14), np.uint8)
    labels[0, :3] = labels[1, 0] = 1
    np.savez(tmp_path / "chest.npz", train_images=np.zeros((3, 8, 8), np.uint8), train_labels=labels)
    with pytest.raises(ShardError, match=r"--task.*effusion"):
        pack(tmp_path / "chest.npz", tmp_path / "out")
    report = pack(tmp_path / "chest.npz", tmp_path / "out", task="Effusion")
    assert (report.classes, report.class_counts) == (["not_Effusion", "Effusion"], [2, 1])


@pytest.mark.parametrize(("gap", "separator"), [(" ", " "), ("+", "+"), (" and ", " and "), ("_", "|")])
def test_a_finding_within_a_cell_that_cannot_be_split_is_never_a_no(labels_of, gap, separator):
    rows = numbered(["label"], ["rust"], [f"scab{gap}rust"], ["crusty"])
    with pytest.raises(ShardError, match=r"'rust' is a word of the cell 'scab.*--separator"):
        labels_of(rows, task="rust")
    assert labels_of(rows, task="rust", separator=separator) == [
        "rust",
        "rust" if gap == separator else "not_rust",
        "not_rust",
    ]


def test_a_parquet_file_of_paths_is_followed_within_its_folder(tmp_path):
    source = lay_out(tmp_path, ["set/images/0.png", "set/images/1.png", "outside.png"]) / "set"
    paths = ["images/0.png", "/old/set/images/1.png", "../outside.png"]
    save(source / "train.parquet", [["image", "label"], *([{"bytes": b"", "path": path}, path[-5]] for path in paths)])
    for number, given in enumerate((source, source / "train.parquet")):
        assert pack(given, tmp_path / f"out{number}", min_readable=0).unreadable == ["../outside.png"]
        assert contents(tmp_path / f"out{number}") == {png(0): "0", png(1): "1", b"": "e"}
    (tmp_path / "alone").mkdir()
    with pytest.raises(ShardError, match="3 of the 3 images cannot be read"):
        pack((source / "train.parquet").rename(tmp_path / "alone" / "train.parquet"), tmp_path / "out")


def test_a_row_for_each_finding(labels_of):
    rows = [["file", "label"], [0, "Mass"], [0, "Edema"], [0, "Nodule"], [1, "Mass"], [1, ""]]
    with pytest.raises(ShardError, match=r"listed again.*--task"):
        labels_of(rows, ["0.png", "1.png"])
    assert labels_of(rows, ["0.png", "1.png"], task="Edema") == ["Edema", "not_Edema"]


def test_a_misspelt_split_is_understood_or_named(labels_of):
    rows = numbered(["label", "split"], ["a", "ｔｒａｉｎ"], ["a", "Train."], ["a", "trian"])
    assert labels_of(rows) == ["a", "a", None] and "1 in 'trian'" in labels_of.report.notes[0]


def test_utf_8_is_never_taken_for_another_encoding(tmp_path):
    label = "擂付膘兰" * 3
    source = lay_out(tmp_path / "source", {"0.png": png(0), "metadata.jsonl": f'{{"file": "0", "label": "{label}"}}'})
    assert pack(source, tmp_path / "out").classes == [label]
