"""What a recipient gets, read with the recipient's own tools."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
from datasets import load_dataset
from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt
from torchvision.datasets import ImageFolder

import vpntk_dist
from support import CLASSES, make_shards, pictures
from vpntk_dist.commands.evaluate_settings import EvaluateOptions
from vpntk_dist.commands.run.handover import write_run_readme
from vpntk_dist.engine.drawing.card import Custodian, as_markdown
from vpntk_dist.evaluation import finetune
from vpntk_shards import folder_name, write_folders

RECIPIENT = Path(__file__).parents[2] / "experiments" / "recipient.py"
QUICK = ("--preset", "dp-merf", "--size", 8, "--steps", 1, "--count", 9, "--fidelity", 0, "--classes-are-public")
JOINT = ("benign; site=Nörd; age=under 40", "benign; site=NA; age=007", "None; site=NA; age=007")


def synthetic(tmp_path, classes, format, **card):
    shards = make_shards(tmp_path / "shards", 30, classes)
    vpntk_dist.embed(shards, tmp_path / "release", epsilon=1000, preset="dp-merf", size=4)
    vpntk_dist.fit(tmp_path / "release", tmp_path / "model", steps=0)
    vpntk_dist.sample(tmp_path / "model", tmp_path / "set", count=12, format=format, **card)
    return tmp_path / "set"


def rows_of(folder):
    """With the names of classes in place of their numbers."""
    data = load_dataset(str(folder), split="train", cache_dir=str(folder.with_name("hub")))
    names = {column: getattr(feature, "names", None) for column, feature in data.features.items()}
    return [{column: names[column][v] if names[column] else v for column, v in row.items()} for row in data]


@pytest.mark.parametrize("classes", [("test", "../x: 'y'", "no"), ("only",)])
@pytest.mark.parametrize(("format", "image", "label"), [("shards", "png", "cls"), ("folders", "image", "label")])
def test_hugging_face_gives_every_image_with_its_class(classes, format, image, label, tmp_path):
    folder = synthetic(tmp_path, classes, format)
    rows = rows_of(folder)
    assert Counter(row[label] for row in rows) == dict.fromkeys(classes, 12 // len(classes))
    assert {row[image].size for row in rows} == {(4, 4)}
    assert len({row[label] for row in rows[:4]}) > 1 or len(classes) == 1
    if format == "folders":
        found = ImageFolder(folder)
        assert len(found) == 12 and set(found.classes) == set(map(folder_name, classes))


@pytest.mark.parametrize(("format", "joint", "suffix"), [("shards", "cls", ".txt"), ("folders", "class", "")])
def test_each_condition_is_a_column(format, joint, suffix, tmp_path):
    folder = synthetic(tmp_path, JOINT, format)
    rows = rows_of(folder)
    assert len(rows) == 12 and {row[joint] for row in rows} == set(JOINT)
    for row in rows:
        assert row[joint] == "{}; site={}; age={}".format(*(row[name + suffix] for name in ("label", "site", "age")))
    found = vpntk_dist.evaluate(folder, test=tmp_path / "shards", classifier="linear", extractor="none", fidelity=0)
    assert found.train_images == 12 and set(found.recall) == set(JOINT)


@pytest.mark.parametrize(
    ("licence", "head"),
    [("CC BY 4.0", ("cc-by-4.0", None)), ("Our DUA, v2", ("other", "our-dua-v2")), (None, ("unknown", None))],
)
def test_a_licence_is_named_as_the_hub_wants_it(licence, head, tmp_path):
    card = DatasetCard.load(synthetic(tmp_path, CLASSES, "shards", card_license=licence) / "README.md")
    assert (card.data.license, card.data.get("license_name")) == head and "is not anatomy" in card.text


@pytest.mark.parametrize(("format", "image"), [("shards", "png"), ("folders", "image")])
def test_two_hand_overs_of_one_name_load_in_turn(format, image, tmp_path):
    first = synthetic(tmp_path, CLASSES, format)
    pixels = [[row[image].tobytes() for row in rows_of(first)]]
    shutil.rmtree(first)
    vpntk_dist.sample(tmp_path / "model", first, count=12, format=format, seed=1)
    pixels.append([row[image].tobytes() for row in rows_of(first)])
    assert pixels[0] != pixels[1]


@pytest.mark.parametrize("text", ["Title\n===", "Title\n  ---", "# Title", "a\u2028-", "1. one\n+ two", "> q\n\n***"])
def test_the_custodians_words_stay_plain_text(text):
    assert set(re.findall(r"<(\w+)", MarkdownIt().render(as_markdown(text)))) == {"p"}


@pytest.mark.parametrize("name", ["readme.md", "preview.png"])
def test_a_class_that_cannot_be_a_folder_is_refused_before_drawing(name, tmp_path):
    with pytest.raises(vpntk_dist.UserError, match="cannot be a folder"):
        synthetic(tmp_path, (name, "other"), "folders")
    assert not list(tmp_path.glob("*set*"))


@pytest.mark.parametrize("format", ["shards", "folders"])
def test_the_shipped_script_trains_what_the_judge_does(format, small_model, tmp_path, monkeypatch, capsys):
    """The images are grey, and the real ones so wide that they are padded."""
    for name, count in (("scans", 30), ("real", 9)):
        (tmp_path / name).mkdir()
        write_folders(((image[:9], label) for image, label in pictures(count, seed=count)), tmp_path / name, CLASSES)
    vpntk_dist.pack(tmp_path / "scans", tmp_path / "shards", classes=CLASSES, grey=True)
    public = tmp_path / "public"
    vpntk_dist.embed(tmp_path / "shards", public / "release", epsilon=1000, preset="dp-merf", size=4)
    vpntk_dist.fit(public / "release", public / "model", steps=0)
    vpntk_dist.sample(public / "model", public / "synthetic", count=12, format=format)
    write_run_readme(public, Custodian(), EvaluateOptions(seed=5, extractor=small_model))
    assert small_model not in (public / "finetune.py").read_text()

    script = runpy.run_path(public / "finetune.py")["main"]
    monkeypatch.setitem(script.__globals__, "LEAST_STEPS", 3)
    words = ["finetune.py", "--model", small_model, "--out", tmp_path / "tuned", "--test", tmp_path / "real"]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    script()
    theirs = timm.create_model(f"local-dir:{tmp_path / 'tuned'}", pretrained=True)

    made = []
    monkeypatch.setattr(finetune, "LEAST_STEPS", 3)
    monkeypatch.setattr(finetune, "new_model", lambda *a, new=finetune.new_model: made.append(new(*a)) or made[-1])
    options = {"classifier": "finetune", "extractor": small_model, "fidelity": 0, "seed": 5}
    found = vpntk_dist.evaluate(public / "synthetic", test=tmp_path / "real", **options)
    torch.testing.assert_close(theirs.state_dict(), made[0].state_dict())
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(found.accuracy)
    assert theirs.pretrained_cfg["label_names"] == list(CLASSES)


def test_a_recipient_follows_the_readme_without_vpntk(vpntk, tmp_path):
    for name, count in (("scans", 60), ("real", 30)):
        (tmp_path / name).mkdir()
        write_folders(pictures(count, seed=count), tmp_path / name, CLASSES)
    (tmp_path / "study.toml").write_text(
        'source = "scans"\ntest = "real"\nout = "run"\nepsilon = 1000\nsize = 8\ncount = 12\nsteps = 2\nfidelity = 0\n'
        'preset = "images"\nextractor = "none"\nclasses_are_public = true\n'
        '[card]\nlicence = "cc0-1.0"\ncontact = "a_b@example.org"\n'
        'description = """<script>\n```python\nraise SystemExit(1)\n```"""'
    )
    result = vpntk("run", "--config", tmp_path / "study.toml", "--publish-scores", 1000)
    public = tmp_path / "run/public"
    assert result["classifier_accuracy"] > 0.9 and "the release&#39;s classifier" in Path(result["report"]).read_text()
    for page in ((public / name).read_text() for name in ("README.md", "synthetic/README.md")):
        assert all(text in page for text in ("is not anatomy", "cc0-1.0", "a_b@example.org", r"\<script\>"))
    published = json.loads((public / "test-counts.json").read_text())["scores"]
    assert published["classifier"]["accuracy"] == pytest.approx(result["classifier_accuracy"], abs=0.05)
    assert published["synthetic"]["accuracy"] == pytest.approx(result["accuracy"], abs=0.05)

    environment = os.environ | {"HF_HOME": str(tmp_path / "hub")}
    words = [sys.executable, RECIPIENT, public, tmp_path / "real"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["samples"] == found["rows"] == 12 and found["classifier"] > 0.9


def test_one_class_has_no_recall(tmp_path):
    vpntk_dist.embed(
        make_shards(tmp_path / "shards", 40, ("only",)), tmp_path / "release", epsilon=0.1, preset="images", size=8
    )
    assert not vpntk_dist.inspect(tmp_path / "release").get("teacher_recall")
