import csv
import json
import re
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from PIL import Image

from distributed.scoring import predict_and_evaluate
from distributed.workers import on_ranks
from support import CLASSES, pictures
from vpntk_dist import ShardError, UserError, embed, export, inspect, predict
from vpntk_dist.classifier.linear import LinearClassifier, open_classifier
from vpntk_dist.classifier.model import Classifier
from vpntk_dist.commands.predict import as_text
from vpntk_dist.release.release import Release


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_nested_folders_odd_names_and_unreadable_files(sites, tmp_path):
    names = ["=SUM(A1).png", 'a,"b".jpg', "deep/er/é.png"]
    (tmp_path / "in/deep/er").mkdir(parents=True)
    for name, (pixels, _) in zip(names, pictures(3, size=20, seed=9), strict=True):
        Image.fromarray(pixels).save(tmp_path / "in" / name)
    (tmp_path / "in/z.png").write_bytes(b"not a picture")
    result = predict(sites / "0", tmp_path / "in", tmp_path / "out.csv")
    *good, bad = rows_of(tmp_path / "out.csv")
    assert [row["file"] for row in good] == ["'=SUM(A1).png", *names[1:]]
    assert [row["label"] for row in good] == list(CLASSES) and list(bad) == ["file", "label", *CLASSES]
    assert all(sum(float(row[name]) for name in CLASSES) == pytest.approx(1, abs=1e-5) for row in good)
    assert (bad["file"], bad["label"], result.unreadable, result.accuracy) == ("z.png", "", ["z.png"], None)
    assert predict(sites / "0", tmp_path / "in" / names[2], tmp_path / "one.csv").labels["blue"] == 1
    with pytest.raises(UserError, match="can be read"):
        predict(sites / "0", tmp_path / "in/z.png", tmp_path / "none.csv")
    assert not (tmp_path / "none.csv").exists()


def test_an_oversized_file_gets_a_row_without_a_label(sites, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("vpntk_shards.limits.MAX_PIXELS", 400)
    (tmp_path / "in").mkdir()
    for side in (21, 20):
        Image.new("RGB", (side, side), "red").save(tmp_path / f"in/{side}.png")
    assert predict(sites / "0", tmp_path / "in", tmp_path / "out.csv").unreadable == ["21.png"]
    assert [bool(row["label"]) for row in rows_of(tmp_path / "out.csv")] == [True, False]
    assert "the limit is 400" in caplog.text


def test_three_ranks_write_and_score_what_one_does(sites, extractor, tmp_path):
    folders = [tmp_path / "one", tmp_path / "three"]
    predict_and_evaluate(sites, extractor, folders[0])
    assert not any(on_ranks(3, predict_and_evaluate, sites, extractor, folders[1]))
    tables = [(folder / "labels.csv").read_bytes() for folder in folders]
    scores = [json.loads((folder / "scores.json").read_text()) for folder in folders]
    assert tables[0] == tables[1] and tables[0].count(b"\n") == 91
    assert scores[0] == scores[1] and scores[0][1]["as_many_real"]["train_images"] == 40


@pytest.mark.parametrize(("cell", "shown"), [("-1", "-1"), ("+1.5", "+1.5"), ("-1+A1", "'-1+A1"), ("@x", "'@x")])
def test_formulas_become_text_and_numbers_stay(cell, shown):
    assert as_text(cell) == shown


def test_shards_are_scored_and_the_release_shows_its_own_recall(sites, tmp_path):
    result = predict(sites / "0", sites / "shards1", tmp_path / "out.csv")
    assert result.count == 90 and result.accuracy > 0.95 and set(result.recall) == set(CLASSES)
    assert inspect(sites / "0")["teacher_recall"]["red"]["high"] > 0.9


def test_mistakes_are_named(sites, release_of, tmp_path):
    with pytest.raises(UserError, match="holds no classifier"):
        predict(release_of("dp-merf"), sites / "shards0", tmp_path / "out.csv")
    with pytest.raises(ShardError, match="does not exist"):
        predict(sites / "0", tmp_path / "nothing", tmp_path / "out.csv")
    with pytest.raises(UserError, match="already exists"):
        predict(sites / "0", sites / "shards0", sites / "plan.json")


def followed(folder, monkeypatch):
    """The names that its README's code defines."""
    monkeypatch.chdir(folder)
    space = {}
    with warnings.catch_warnings(action="ignore"):  # Loading is PyTorch's own business.
        exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], space)
    return space


@pytest.mark.parametrize("library", ["timm", "transformers", "torch"])
def test_an_export_loads_by_path_and_agrees_with_predict(library, extractor, shards, tmp_path, monkeypatch):
    """The classifier that transformers has for BEiT ignores the class token, so that becomes a program."""
    from transformers import BeitConfig, BeitModel, Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    if library != "timm":
        torch.manual_seed(0)
        model = Dinov2Model(Dinov2Config(**sizes)) if library == "transformers" else BeitModel(BeitConfig(**sizes))
        model.save_pretrained(extractor := tmp_path / "model")
    embed(shards, tmp_path / "release", epsilon=1000, preset="features", size=12, extractor=str(extractor))
    out = Path(export(tmp_path / "release", tmp_path / "export").classifier)
    assert out == tmp_path / "export" / ("classifier.pt2" if library == "torch" else "")
    assert (tmp_path / "export/model.safetensors").exists() == (library != "torch")
    assert not any(str(extractor).encode() in file.read_bytes() for file in (tmp_path / "export").iterdir())
    (tmp_path / "in").mkdir()
    for (pixels, label), height in zip(pictures(3, size=20, seed=9), (20, 18, 15), strict=True):
        Image.fromarray(pixels[:height]).save(tmp_path / f"in/{label}.png")
    predict(tmp_path / "release", tmp_path / "in", tmp_path / "out.csv")
    rows = rows_of(tmp_path / "out.csv")
    images = [Image.open(tmp_path / "in" / row["file"]) for row in rows]
    space = followed(tmp_path / "export", monkeypatch)
    assert space["classify"](images) == [row["label"] for row in rows] and rows[0]["label"] == "red"
    theirs = space["logits"](list(map(space["prepared"], images))).softmax(1)
    ours = torch.tensor([[float(row[name]) for name in CLASSES] for row in rows])
    torch.testing.assert_close(theirs, ours, atol=0.02, rtol=0)


def test_the_linear_form_labels_as_the_trained_head_does(release_of):
    release = Release.load(release_of("features"))
    images = torch.stack([torch.from_numpy(pixels) for pixels, _ in pictures(30, seed=4)]).permute(0, 3, 1, 2) / 255
    linear, trained = open_classifier(release), Classifier.from_release(release)
    assert isinstance(linear, LinearClassifier)
    assert linear(images).argmax(1).tolist() == trained(images).argmax(1).tolist() == [0, 1, 2] * 10


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_program_is_an_ordinary_module_on_any_device(sites, tmp_path, monkeypatch):
    size = export(sites / "0", tmp_path / "export").size
    space = followed(tmp_path / "export", monkeypatch)
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = Classifier.from_release(Release.load(sites / "0"))(images)
    torch.testing.assert_close(space["classifier"].train().eval()(images), expected, atol=1e-2, rtol=1e-3)
    logits = space["classifier"].to("meta")(images.to("meta"))
    assert (logits.device.type, logits.shape) == ("meta", (3, 3))
    with zipfile.ZipFile("classifier.pt2") as archive:
        for member in archive.namelist():
            data = archive.read(member)
            assert not data.startswith((b"PK\x03\x04", b"\x80\x02c", b"\x80\x02}")), member
            assert b'"use_pickle": true' not in data and bytes(Path(__file__).parents[2]) not in data, member
