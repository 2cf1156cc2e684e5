"""`run --publish-scores`: one charge, to the test images alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy.stats import binomtest

from support import CLASSES, charges, make_shards, pictures
from vpntk_dist.commands.run import publishing
from vpntk_dist.engine.releasing import job
from vpntk_dist.evaluation.judges import Predictions
from vpntk_dist.evaluation.metrics import of_noisy_counts
from vpntk_shards import open_shards, pack

QUICK = ("--preset", "dp-merf", "--size", 8, "--steps", 1, "--count", 9, "--fidelity", 0, "--classes-are-public")
QUICK += ("--classifier", "linear", "--judge-extractor", "none", "--also-judge", "none")


def stop(*arguments):
    raise KeyboardInterrupt


def table_of(folder, persons, splits, images=None):
    folder.mkdir()
    rows = ["file,label,person,split"]
    for number, (image, label) in enumerate(images or pictures(len(persons))):
        Image.fromarray(image).save(folder / f"{number}.png")
        rows.append(f"{number}.png,{CLASSES[label]},P-{persons[number]},{splits[number]}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return (folder, "--labels", folder / "labels.csv")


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


@pytest.mark.parametrize(("module", "name"), [(job, "add_noise"), (publishing, "write_json")])
def test_a_kill_between_the_charge_and_the_file_pays_once(module, name, vpntk, folders, tmp_path, monkeypatch):
    out = tmp_path / "run"
    words = ("run", folders, "--out", out, "--epsilon", 1, *QUICK, "--test-fraction", 0.3, "--budget", 9)
    vpntk(*words)
    with monkeypatch.context() as patch:
        patch.setattr(module, name, stop)
        vpntk(*words, "--publish-scores", 2, status=130)
    (charge,) = charges(out / "private/test")
    assert "publish-scores (2.0)" in vpntk(*words, "--publish-scores", 3, status=2)
    vpntk(*words, "--publish-scores", 2)
    assert json.loads((out / "public/test-counts.json").read_text())["record"]["id"] == charge["id"]
    assert len(charges(out / "private/test")) == 1


@pytest.mark.parametrize(("adjacency", "moves"), [("replace", 2), ("add-remove", 2**0.5)])
def test_the_noise_covers_both_tables(adjacency, moves, vpntk, shards, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(job, "add_noise", lambda sums, std: drawn.append((sums, std)) or sums)
    test = make_shards(tmp_path / "test", 12, seed=1)
    words = ("run", shards, "--out", tmp_path / "run", "--test", test, "--epsilon", 1, *QUICK, "--preset", "images")
    monkeypatch.setattr("vpntk_dist.commands.run.run.export", lambda *arguments, **options: None)
    vpntk(*words, "--extractor", "none", "--adjacency", adjacency, "--publish-scores", 1)
    counts = json.loads((tmp_path / "run/public/test-counts.json").read_text())
    assert counts["noise_std"] == pytest.approx(moves * 3.7306316348)
    for (sums, std), table in zip(drawn[-2:], counts["confusion"].values(), strict=True):
        assert np.sum(table) == pytest.approx(12) and std / sums.sum() == pytest.approx(counts["noise_std"] / 12)


def test_a_person_counts_once_and_an_unreadable_image_not_at_all(tmp_path):
    folder, _, labels = table_of(tmp_path / "scans", "aaab", ["train"] * 4)
    pack(folder, tmp_path / "test", labels=labels, classes=CLASSES)
    test = open_shards(tmp_path / "test")
    places = torch.from_numpy(test.person_images() == 3).nonzero()[:, 0]
    found = Predictions(torch.eye(3)[[1, 1, 0]], torch.tensor([0, 0, 0]), places, CLASSES[::-1])
    table = publishing.confusion_table(test, found, CLASSES, "person")
    assert table[2].tolist() == pytest.approx([0, 2 / 3, 1 / 3]) and table.sum() < 1


def test_a_training_person_among_the_test_images_is_refused_before_any_charge(vpntk, tmp_path):
    source = table_of(tmp_path / "scans", [number % 10 for number in range(30)], ["train"] * 24 + ["test"] * 6)
    words = ("run", *source, "--out", tmp_path / "run", "--epsilon", 1, *QUICK, "--publish-scores", 50)
    for unit in ("person", "image"):
        assert "6 test images" in vpntk(*words, "--unit", unit, status=2)
    assert not (tmp_path / "run/public").exists() and not list(tmp_path.glob("run/private/*/ledger.json"))


def test_a_training_picture_is_dropped_from_the_test_images_or_refused(vpntk, tmp_path):
    images = list(pictures(30))
    source = table_of(tmp_path / "scans", range(31), ["train"] * 24 + ["test"] * 7, [*images, images[0]])
    words = ("--epsilon", 1, *QUICK, "--unit", "person", "--publish-scores", 50)
    pack(source[0], tmp_path / "test", labels=source[2], classes=CLASSES, split="test")
    assert "--without" in vpntk("run", *source, "--out", tmp_path / "a", "--test", tmp_path / "test", *words, status=2)
    assert vpntk("run", *source, "--out", tmp_path / "b", *words)["test_images"] == 6


def test_scores_beyond_a_budget_are_refused_before_the_charge(vpntk, folders, tmp_path):
    words = ("run", folders, "--epsilon", 1, *QUICK, "--publish-scores", 1.1)
    assert "needs test images" in vpntk(*words, "--out", tmp_path / "a", status=2)
    words += ("--test-fraction", 0.3)
    assert "budget" in vpntk(*words, "--out", tmp_path / "b", "--budget", 1, status=2)
    words += ("--out", tmp_path / "c", "--ledger", tmp_path / "ledger.json")
    for budget in ((), ("--budget", 1.2)):
        assert "Allow more with --budget" in vpntk(*words, *budget, status=2)
    assert not list(tmp_path.rglob("ledger.json"))
    assert "2 releases" in Path(vpntk(*words, "--budget", 2)["report"]).read_text()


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
