"""Every documented command that takes a preset, or what a preset made, works with each."""

import pytest

from support import CLASSES, PRESETS, charges, make_shards
from vpntk_dist.classifier import forecast, rounds
from vpntk_dist.commands.run import run


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(forecast, "EPSILONS", ())
    monkeypatch.setattr(forecast, "FOLDS", 2)
    monkeypatch.setattr(rounds, "FEWEST_STEPS", 2)
    monkeypatch.setattr(rounds, "MOST_ROWS", 2)
    monkeypatch.setattr(run, "export", lambda *arguments, **options: None)  # It is slow, and is called once below.


@pytest.mark.parametrize("preset", PRESETS)
def test_every_command(preset, vpntk, extractor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shards, test = make_shards(tmp_path / "shards", 12), make_shards(tmp_path / "test", 6, seed=1)
    terms = ("--preset", preset, "--epsilon", 1, "--size", 8, "--extractor", extractor)
    judge = ("--classifier", "linear", "--fidelity", 0)
    whole = ("run", shards, "--out", "study", "--test", test, *terms, *judge, "--steps", 1, "--count", 3)
    if preset not in ("features", "paper"):
        whole += ("--judge-extractor", "none", "--also-judge", "none", "--bank", 2)
    if preset == "paper":
        assert "no other size or model" in vpntk(*whole, "--judge-extractor", "none", "--also-judge", "none", status=2)
    if preset == "vpntk":
        whole += ("--effort", 0.01)

    vpntk("plan", "--out", "plan.json", "--classes", ",".join(CLASSES), *terms)
    outlook = vpntk("embed", shards, "--plan", "plan.json", "--extractor", extractor, "--dry-run")
    assert set(outlook["classes"]) == set(CLASSES) and len(outlook["summary"]) < 15
    outlook = vpntk(*whole, "--dry-run")
    assert outlook["estimated_seconds"] > 0 and outlook["estimated_bytes"] > 0 and len(outlook["summary"]) < 15
    assert not charges(shards) and not (tmp_path / "study/public").exists()

    result = vpntk(*whole)  # It is pack, embed, fit, sample and evaluate.
    assert result["test_images"] == 6 and len(result["summary"]) == 10 and len(charges(shards)) == 1
    for made in ("release", "model", "synthetic"):
        assert made in vpntk("inspect", f"study/public/{made}")["kind"].replace("feature set", "synthetic")
    release = "study/public/release"
    audit = vpntk("audit", "--release", release, "--members", shards, "--others", test, "--candidates", 3)
    assert "sums" in audit["attacks"]
    if result["classifier_accuracy"] is None:
        assert "no classifier" in vpntk("predict", release, test, "--out", "labels.csv", status=2)
        assert "no classifier" in vpntk("export", release, "--out", "classifier", status=2)
    else:
        assert vpntk("predict", release, test, "--out", "labels.csv")["accuracy"] == result["classifier_accuracy"]
        assert vpntk("export", release, "--out", "classifier")["classes"] == list(CLASSES)
