import pytest

from shards.made_up import ATTRIBUTES, FLAGS, IDENTITIES, PARTITION, contents, lay_out, png, read_all
from vpntk_shards import ShardError, is_celeba, open_shards, pack, splits

NAMES = [f"{n + 1:06d}.jpg" for n in range(8)]


def rows(names, separator):
    values = [[" 1" if flag == "1" else "-1" for flag in flags] for flags in FLAGS]
    return "".join(separator.join([name, *row]) + "\r\n" for name, row in zip(names, values, strict=True))


def pairs(values, separator=" "):
    return "".join(f"{name}{separator}{value}\r\n" for name, value in zip(NAMES, values, strict=True))


def images(folder, names=NAMES):
    return {f"{folder}/{name}": png(n) for n, name in enumerate(names)}


TEXT = "8\r\n" + " ".join(ATTRIBUTES) + " \r\n" + rows(NAMES, " ")
CSV = ",".join(["image_id", *ATTRIBUTES]) + "\n" + rows(NAMES, ",").replace(" ", "")
HQ_NAMES = [f"{n}.jpg" for n in range(8)]
LAYOUTS = {
    "text": {"list_attr_celeba.txt": TEXT, "list_eval_partition.txt": pairs(PARTITION), **images("img_align_celeba")},
    "official": {
        "Anno/list_attr_celeba.txt": TEXT,
        "Eval/list_eval_partition.txt": pairs(PARTITION),
        **images("Img/img_align_celeba_png", [name.replace("jpg", "png") for name in NAMES]),
    },
    "kaggle": {
        "list_attr_celeba.csv": CSV,
        "list_eval_partition.csv": "image_id,partition\n" + pairs(PARTITION, ","),
        **images("img_align_celeba/img_align_celeba"),
    },
    "hq": {
        "CelebAMask-HQ-attribute-anno.txt": "8\n" + " ".join(ATTRIBUTES) + "\n" + rows(HQ_NAMES, " "),
        "CelebA-HQ-to-CelebA-mapping.txt": "idx  orig_idx  orig_file\n"
        + "".join(f"{n}    {n}    {name}\n" for n, name in enumerate(NAMES)),
        "list_eval_partition.txt": pairs(PARTITION),
        **images("CelebA-HQ-img", HQ_NAMES),
    },
}


def whole(tmp_path, attributes=TEXT):
    return lay_out(tmp_path / "celeba", {"list_attr_celeba.txt": attributes, **images("img_align_celeba")})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    root = lay_out(tmp_path / "celeba", {**LAYOUTS[layout], "identity_CelebA.txt": pairs(IDENTITIES)})
    assert is_celeba(root) and splits(root) == {"train", "valid", "test"}
    report = pack(root, tmp_path / "train", task="hair", persons=root / "identity_CelebA.txt")
    assert (report.count, report.left_out, report.persons) == (4, 1, 2)
    assert contents(tmp_path / "train") == {png(0): "black", png(1): "black", png(2): "blond", png(3): "brown"}
    assert [sample.person_images for sample in read_all(tmp_path / "train")] == [3, 3, 3, 1]
    assert pack(root, tmp_path / "test", task="gender", split="test").persons == 1
    assert pack(root, tmp_path / "declined", task="gender", no_persons=True).persons is None
    assert contents(tmp_path / "test") == {png(6): "male", png(7): "female"}
    assert open_shards(tmp_path / "test").manifest.classes_declared


@pytest.mark.parametrize(
    ("task", "counts"),
    [
        ("gender", {"female": 5, "male": 3}),
        ("hair", {"black": 3, "blond": 1, "brown": 2}),
        ("wearing hat", {"not_wearing_hat": 7, "wearing_hat": 1}),
    ],
)
def test_tasks(tmp_path, task, counts):
    root = whole(tmp_path)
    report = pack(root, tmp_path / "out", task=task)
    assert list(zip(report.classes, report.class_counts, strict=True)) == list(counts.items())
    assert splits(root) == set()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace(",", ";"),
        CSV.upper().replace(",", "\t").encode("utf-16"),
        "Attributes, exported\n,,,,,\n" + CSV.replace("\r\n", "\r\n,,,,,\r\n"),
        CSV.replace("-1", "FALSE").replace(",1", ",TRUE"),
        TEXT.replace("-1", "0").replace("\r\n", "\r"),
        "".join(",".join(line.split(",")[::-1]) + "\n" for line in CSV.splitlines()),
        CSV.removeprefix("image_id"),
    ],
    ids=["semicolons", "unicode-text", "title", "booleans", "zeros", "column-order", "unnamed-index"],
)
def test_attribute_spellings(tmp_path, text):
    assert pack(whole(tmp_path, text), tmp_path / "out", task="hair").class_counts == [3, 1, 2]


def test_a_partial_copy(tmp_path):
    root = lay_out(tmp_path / "celeba", {**LAYOUTS["text"], "img_align_celeba/other.jpg": png(20)})
    for name in NAMES[2:]:
        (root / "img_align_celeba" / name).unlink()
    report = pack(root, tmp_path / "out", task="hair")
    assert (report.class_counts, report.missing, report.skipped) == ([2, 0, 0], 3, ["other.jpg"])
    assert splits(root) == {"train"}
    with pytest.raises(ShardError, match="2 are not on disk"):
        pack(root, tmp_path / "test", task="hair", split="test")


@pytest.mark.parametrize(
    ("attributes", "options", "message"),
    [
        (TEXT, {}, "Choose its classes with --task"),
        (TEXT, {"task": "Beard"}, "no attribute 'Beard'.*Wearing_Hat"),
        (TEXT, {"task": "hair", "split": "test"}, "no split 'test'"),
        (TEXT[:-8], {"task": "hair"}, "line 10: 3 values instead of 5"),
        (TEXT.replace("000002.jpg  1", "000002.jpg  7"), {"task": "hair"}, "line 4: Black_Hair is '7'"),
        (TEXT.replace("000003", "000002"), {"task": "hair"}, "line 5: '000002.jpg' is listed again"),
        (TEXT.replace("Wearing_Hat", "Wearing Hat"), {"task": "hair"}, "line 2: these names do not fit"),
        ("", {"task": "hair"}, "not a list of attributes"),
    ],
    ids=["no-task", "attribute", "split", "cut", "value", "twice", "shifted", "empty"],
)
def test_celeba_mistakes(tmp_path, attributes, options, message):
    with pytest.raises(ShardError, match=message):
        pack(whole(tmp_path, attributes), tmp_path / "out", **options)


def test_images_without_their_label_file_are_not_one_class(tmp_path):
    with pytest.raises(ShardError, match="no CelebA label file"):
        pack(lay_out(tmp_path / "celeba", images("img_align_celeba")), tmp_path / "out")


def test_an_image_without_a_partition_is_refused(tmp_path):
    root = lay_out(whole(tmp_path), {"list_eval_partition.txt": "000001.jpg 0\n"})
    with pytest.raises(ShardError, match=r"no row for '000002\.jpg'"):
        pack(root, tmp_path / "out", task="gender")
