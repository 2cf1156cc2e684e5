import pytest

from shards.made_up import contents, lay_out, png, read_all
from vpntk_shards import ShardError, open_shards, pack

NAMES = [f"{'ab'[n % 2]}/{n:02d}.png" for n in range(40)]


def test_a_person_is_counted_over_classes_and_shards(tmp_path):
    source = lay_out(tmp_path / "source", NAMES[:4])
    lay_out(tmp_path, {"persons.txt": "00.png ７\n01.png 007\nb/03.png 7.0\n02.png secret\n99.png 7\n"})
    pack(source, tmp_path / "out", persons=tmp_path / "persons.txt", person_ids="loose", shard_size=1)
    weights = {sample.data: sample.person_images for sample in read_all(tmp_path / "out")}
    assert weights == {png(0): 3, png(1): 3, png(2): 1, png(3): 3}
    assert open_shards(tmp_path / "out").manifest.persons == 2
    assert not any(b"secret" in path.read_bytes() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,person\n00.png,x\n", r"no person for 1 of the images, such as 'b/01\.png'"),
        ("file,person\n00.png,x\n01.png,x\n00.png,y\n", "line 4.*second person"),
        ("\n", "is empty"),
    ],
)
def test_every_image_needs_one_person(tmp_path, table, message):
    source = lay_out(tmp_path / "source", NAMES[:2])
    with pytest.raises(ShardError, match=message):
        pack(source, tmp_path / "out", persons=lay_out(tmp_path, {"persons.csv": table}) / "persons.csv")


def test_adding_images_moves_no_other_across_the_split(tmp_path):
    source = lay_out(tmp_path / "source", NAMES)
    report = pack(source, tmp_path / "train", test_fraction=0.25, test_out=tmp_path / "test")
    train, test = set(contents(tmp_path / "train")), set(contents(tmp_path / "test"))
    assert (report.count, report.test_count) == (len(train), len(test))
    assert len(train | test) == 40 == len(train) + len(test) and 4 <= len(test) <= 16
    lay_out(source, {"a/0.png": png(100)})
    pack(source, tmp_path / "train2", test_fraction=0.25, test_out=tmp_path / "test2")
    assert set(contents(tmp_path / "test2")) - {png(100)} == test


def test_no_person_is_on_both_sides(tmp_path):
    source = lay_out(tmp_path / "source", NAMES)
    lay_out(tmp_path, {"p.csv": "file;person\n" + "".join(f"{name};{n // 4}\n" for n, name in enumerate(NAMES))})
    pack(source, tmp_path / "train", persons=tmp_path / "p.csv", test_fraction=0.5, test_out=tmp_path / "test")
    person = {png(n): n // 4 for n in range(40)}
    train, test = ({person[data] for data in contents(tmp_path / side)} for side in ("train", "test"))
    assert not train & test and len(train | test) == 10
    assert open_shards(tmp_path / "test").manifest.persons == len(test)
