import csv
import json
import re
import subprocess
import sys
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


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("library", ["wavelets", "transformers"])
def test_an_export_is_an_ordinary_module_on_any_device(library, sites, shards, tmp_path, monkeypatch):
    release = sites / "0"
    if library == "transformers":
        from transformers import Dinov2Config, Dinov2Model

        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
        Dinov2Model(Dinov2Config(**sizes)).save_pretrained(tmp_path / "dino")
        release = tmp_path / "release"
        embed(shards, release, epsilon=1000, preset="features", size=12, extractor=str(tmp_path / "dino"))
    size = export(release, tmp_path / "export").size
    monkeypatch.chdir(tmp_path / "export")
    space = {}
    with warnings.catch_warnings(action="ignore"):  # Loading is PyTorch's own business.
        exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], space)
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = Classifier.from_release(Release.load(release))(images)
    torch.testing.assert_close(space["classifier"].train().eval()(images), expected, atol=1e-2, rtol=1e-3)
    logits = space["classifier"].to("meta")(images.to("meta"))
    assert (logits.device.type, logits.shape) == ("meta", (3, 3))


def test_plain_pytorch_runs_an_export(sites, release_of, extractor, tmp_path):
    releases = {"wavelets": sites / "0", "extractor": release_of("features")}
    expected = {}
    for name, release in releases.items():
        result = export(release, tmp_path / name, extractor=extractor)
        images = torch.rand(3, 3, result.size, result.size, generator=torch.Generator().manual_seed(0))
        expected[name] = Classifier.from_release(Release.load(release), extractor)(images)
        with zipfile.ZipFile(result.classifier) as archive:
            for member in archive.namelist():
                data = archive.read(member)
                assert not data.startswith((b"PK\x03\x04", b"\x80\x02c", b"\x80\x02}")), member
                assert b'"use_pickle": true' not in data and bytes(Path(__file__).parents[2]) not in data, member
    script = """
import json, sys, torch
sys.modules.update(dict.fromkeys(["vpntk_dist", "vpntk_kernels", "vpntk_shards", "timm"]))
found = {}
for name in ("wavelets", "extractor"):
    size = json.load(open(f"{name}/classifier.json"))["size"]
    images = torch.rand(3, 3, size, size, generator=torch.Generator().manual_seed(0))
    classifier = torch.export.load(f"{name}/classifier.pt2").module()
    found[name] = torch.cat([classifier(images[:1]), classifier(images[1:])]).tolist()
print(json.dumps(found))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for name, logits in json.loads(done.stdout).items():
        torch.testing.assert_close(torch.tensor(logits), expected[name], atol=1e-2, rtol=1e-3)
