"""What a recipient gets, read with the recipient's own tools."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from datasets import load_dataset
from huggingface_hub import DatasetCard
from scipy.stats import binomtest
from torchvision.datasets import ImageFolder

import vpntk_dist
from support import CLASSES, charges, make_shards, pictures
from vpntk_dist.evaluation.metrics import of_noisy_counts
from vpntk_shards import folder_name, open_shards, write_folders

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


def test_a_recipient_follows_the_readme_without_vpntk(vpntk, tmp_path):
    for name, count in (("scans", 60), ("real", 30)):
        (tmp_path / name).mkdir()
        write_folders(pictures(count, seed=count), tmp_path / name, CLASSES)
    (tmp_path / "study.toml").write_text(
        'source = "scans"\ntest = "real"\nout = "run"\nepsilon = 1000\nsize = 8\ncount = 12\nsteps = 2\nfidelity = 0\n'
        'classes_are_public = true\n[card]\nlicence = "cc0-1.0"\ncontact = "a_b@example.org"\n'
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
    assert found["samples"] == found["rows"] == 12 and min(found["trained"], found["classifier"]) > 0.9


def test_scores_are_published_once_and_charged_to_the_test_images(vpntk, folders, tmp_path):
    out = tmp_path / "run"
    words = ("run", folders, "--out", out, "--epsilon", 1, *QUICK, "--test-fraction", 0.3)
    vpntk(*words, "--card-contact", "the custodian")
    assert "No score on real test images" in (out / "public/README.md").read_text()
    assert not charges(out / "private/test")
    vpntk(*words, "--publish-scores", 2)
    counts = (out / "public/test-counts.json").read_text()
    vpntk(*words, "--publish-scores", 2)
    assert "charged again" in vpntk(*words, "--publish-scores", 3, status=2)
    assert (out / "public/test-counts.json").read_text() == counts
    assert [[c["epsilon"] for c in charges(out / "private" / side)] for side in ("shards", "test")] == [[1], [2]]
    cells = torch.tensor(json.loads(counts)["confusion"]["synthetic"])
    assert not torch.equal(cells, cells.round()) and cells.sum() != open_shards(out / "private/test").manifest.count
    assert "Published scores" in (out / "public/report.html").read_text()
    assert all(text in (out / "public/README.md").read_text() for text in ("95% interval", "the custodian"))


def test_scores_of_a_set_in_folders_keep_their_classes_and_its_pixels_are_read_as_they_are(vpntk, tmp_path):
    """The classes are declared against their order by name, and the real images have a band that samples lack."""
    for number, (image, label) in enumerate(pictures(60, classes=2)):
        if label == 0 or number % 6 == 1:
            (folder := tmp_path / "scans" / "za"[label]).mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(folder / f"{number}.tif", np.dstack([image, image[..., 0]]), photometric="rgb")
    words = ("run", tmp_path / "scans", "--out", tmp_path / "run", "--epsilon", 1000, *QUICK, "--classes", "z,a")
    vpntk(*words, "--bands", "4,3,2", "--format", "folders", "--test-fraction", 0.4, "--publish-scores", 1e6)
    counts = json.loads((tmp_path / "run/public/test-counts.json").read_text())
    many, few = map(sum, counts["confusion"]["synthetic"])
    assert counts["classes"] == ["z", "a"] and many > few + 2


def test_scores_that_cannot_be_published_are_refused_before_the_charge(vpntk, folders, tmp_path):
    words = ("run", folders, "--epsilon", 1, *QUICK, "--publish-scores", 1, "--ledger", tmp_path / "ledger.json")
    assert "needs test images" in vpntk(*words, "--out", tmp_path / "a", status=2)
    assert "its budget" in vpntk(*words, "--out", tmp_path / "b", "--test-fraction", 0.3, "--budget", 1.2, status=2)
    assert not charges(tmp_path)


def test_published_intervals_cover_the_truth():
    rng = torch.Generator().manual_seed(0)
    chances = torch.tensor([0.2, 0.05, 0.05, 0.1, 0.3, 0.0, 0.1, 0.1, 0.1])
    covered = []
    for _ in range(300):
        exact = torch.multinomial(chances, 400, True, generator=rng).bincount(minlength=9).view(3, 3).double()
        found = of_noisy_counts(exact + 8 * torch.randn(3, 3, generator=rng), 8, "abc")["intervals"]
        bounds = ((found["accuracy"], 0.6), (found["recall"]["b"], 0.75))
        covered.append([low <= truth <= high for (low, high), truth in bounds])
    assert all(0.92 < share < 0.98 for share in torch.tensor(covered).double().mean(0))
    exact = of_noisy_counts(torch.tensor([[7.0, 3.0], [0.0, 5.0]]), 0, "ab")["intervals"]["recall"]["a"]
    assert exact == pytest.approx(binomtest(7, 10).proportion_ci(method="wilson"), abs=2e-3)


def test_further_judges_reach_the_private_report(vpntk, folders, extractor, tmp_path, monkeypatch):
    monkeypatch.setattr("vpntk_dist.evaluation.finetune.LEAST_STEPS", 2)
    words = ("run", folders, "--out", tmp_path / "run", "--epsilon", 1, *QUICK, "--test-fraction", 0.3)
    assert "hub did not" in vpntk(*words, "--also-judge", "linear", "--judge-extractor", "a/b", status=2)
    report = vpntk(*words, "--also-judge", "linear,finetune", "--judge-extractor", extractor)["report"]
    assert Path(report).read_text().count("<th>9 synthetic samples</th><th>9 real images</th>") == 2


@pytest.mark.parametrize("classes", [("unlabelled",), ("site=A", "site=B")])
def test_a_forecast_without_labels_tells_of_variety(classes, tmp_path):
    shards = make_shards(tmp_path / "shards", 40, classes)
    options = {"size": 8, "dry_run": True}
    found = [vpntk_dist.embed(shards, epsilon=epsilon, **options)["classes"][classes[0]] for epsilon in (0.1, 1e8)]
    assert [one["verdict"] for one in found] == ["poor", "good"] and found[0]["variety"] == 0


def test_one_class_has_no_recall(tmp_path):
    vpntk_dist.embed(make_shards(tmp_path / "shards", 40, ("only",)), tmp_path / "release", epsilon=0.1, size=8)
    assert not vpntk_dist.inspect(tmp_path / "release").get("teacher_recall")
