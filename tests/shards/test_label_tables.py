import pytest

from shards.made_up import contents, lay_out, png, read_all
from vpntk_shards import ShardError, pack

TABLE = "file,label,person\na.1.png,café,p1\nb é.png,sea lake,p1\nsub/c.png,café,p2\n"
SPELLINGS = {
    "plain": TABLE,
    "byte-order-mark": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "windows-1252": TABLE.encode("cp1252"),
    "utf-16-tabs": TABLE.replace(",", "\t").encode("utf-16"),
    "semicolons": TABLE.replace(",", ";"),
    "padded": TABLE.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in TABLE.splitlines()),
    "letter-case": TABLE.replace("file,label,person", "File Name,LABEL,Person").replace(".png", ".PNG"),
    "empty-rows": TABLE.replace("\n", "\n\n,,\n"),
    "title": 'The file and label list;;\n"unclosed\n\n' + TABLE.replace(",", ";"),
    "header-and-row-twice": TABLE + TABLE,
    "odd-spaces": TABLE.replace("sea lake", "sea\u00a0 lake\u200b").replace("b é", "b\u00a0é"),
    "numbered-persons": TABLE.replace("p1", "1204", 1).replace("p1", '"1,204.0"'),
    "backslashes": TABLE.replace("sub/", ".\\sub\\"),
    "with-the-folder": TABLE.replace("sub/", "images/sub/"),
    "bare-names": TABLE.replace("sub/", "").replace(".png", ""),
    "decomposed-accents": TABLE.replace("é", "e\u0301"),
    "other-columns": "".join(f"{n},{','.join(line.split(',')[::-1])}\n" for n, line in enumerate(TABLE.splitlines())),
}


@pytest.fixture
def pack_with(tmp_path):
    images = lay_out(tmp_path / "images", ["a.1.png", "b é.png", "sub/c.png"])

    def run(table, **options):
        lay_out(tmp_path, {"labels.csv": table})
        return pack(images, tmp_path / "out", labels=tmp_path / "labels.csv", **options)

    return run


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_table_spellings(pack_with, tmp_path, spelling):
    assert pack_with(SPELLINGS[spelling]).persons == 2
    assert contents(tmp_path / "out") == {png(0): "café", png(1): "sea lake", png(2): "café"}
    assert [sample.person_images for sample in read_all(tmp_path / "out")] == [2, 2, 1]


def test_a_cell_cannot_reach_outside_the_folder(pack_with, tmp_path):
    lay_out(tmp_path, {"x.png": png(9)})
    report = pack_with(f"file,label\n../x.png,a\n{tmp_path}/x.png,a\n{tmp_path}/images/a.1.png,../x\n")
    assert (report.classes, report.missing, report.skipped) == (["../x"], 2, ["b é.png", "sub/c.png"])
    assert report.persons is None


@pytest.mark.parametrize("labels", [("DOG", "cat", "Dog"), ("1", "0", "1")])
def test_declared_classes_match_in_any_case_or_by_index(pack_with, labels):
    table = "file,label\na.1.png,{}\nb é.png,{}\nsub/c.png,{}\n".format(*labels)
    assert pack_with(table, classes=["cat", "dog"]).class_counts == [1, 2]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("a.1.png,cat\n", "no column 'file'"),
        ("file,label,Label\na.1.png,a,b\n", "2 columns named 'label'"),
        (TABLE + "a.1.png,dog,p1\n", "line 5: 'a.1.png' is listed again"),
        (TABLE.replace("p2", "#N/A"), "line 4: 'sub/c.png' has no person"),
        (TABLE.replace("sea lake", "sea, lake"), "line 3: 4 cells under 3 columns"),
        (TABLE.replace("sea lake", '"sea lake'), "Check the quotes"),
        (TABLE.replace("sea lake", "Café"), "'Café' and 'café'"),
        (b"PK\x03\x04" + bytes(50), "Save it as CSV"),
    ],
    ids=["header", "columns", "twice", "person", "separator", "quote", "case", "excel"],
)
def test_ambiguous_tables_are_refused(pack_with, table, message):
    with pytest.raises(ShardError, match=message):
        pack_with(table)


def test_a_name_that_fits_two_files_is_refused(pack_with, tmp_path):
    lay_out(tmp_path / "images", ["other/c.png"])
    with pytest.raises(ShardError, match=r"could be 'other/c\.png' or 'sub/c\.png'"):
        pack_with("file,label\nc.png,cat\n")
