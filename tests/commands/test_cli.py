import subprocess
import sys

import pytest

from support import charges
from vpntk_dist.commands.cli import as_text, main
from vpntk_dist.commands.run import demo

SMALL = ("--preset", "images", "--size", 8, "--extractor", "none")


def test_the_demo_needs_no_download_with_the_images_preset(vpntk, tmp_path, monkeypatch):
    monkeypatch.setitem(demo.BRIEF, "images", {"count": 200, "extractor": "none", "steps": 1})
    monkeypatch.setattr(demo, "SIDE", 8)
    assert "--preset images" in vpntk("demo", "--out", tmp_path / "demo", "--preset", "vpntk", status=2)
    assert vpntk("demo", "--out", tmp_path / "demo", "--preset", "images")["classifier_accuracy"] > 0.8


def test_help_answers_without_torch():
    words = [sys.executable, "-X", "importtime", "-m", "vpntk_dist", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "embed" in done.stdout and " torch" not in done.stderr


def test_help_puts_a_first_study_on_top_and_the_rivals_under_compare(capsys):
    texts = {}
    for name in ("run", "compare"):
        with pytest.raises(SystemExit):
            main([name, "--help"])
        texts[name] = capsys.readouterr().out
    first, rest = texts["run"].split("which --preset suits whom")
    assert "--epsilon" in first and first.count("\n  --") <= 12 and "--kappa" in rest
    assert "pearl" in texts["compare"] and "pearl" not in texts["run"] and "painter" not in "".join(texts.values())


def test_the_five_steps_and_inspect(vpntk, folders, tmp_path, extractor, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert vpntk("pack", folders, "--out", "shards", "--test-fraction", 0.3, "--test-out", "test")["test_count"] > 10
    vpntk("embed", "shards", "--out", "release", "--epsilon", 1000, "--classes-are-public", *SMALL)
    vpntk("fit", "release", "--out", "model", "--steps", 2)
    for format in ("shards", "folders"):
        vpntk("sample", "model", "--out", f"as-{format}", "--count", 60, "--format", format)
        scores = vpntk("evaluate", f"as-{format}", "--test", "test", "--fidelity-extractor", extractor)
        assert scores["accuracy"] > 0.9 > 0.6 > scores["majority_floor"] and scores["trained"] == "from scratch"
        assert set(scores["recall"]) > {"../x", "=1+1"} and scores["fidelity"]["frechet_distance"] > 0
    probe = vpntk("evaluate", "as-shards", "--test", "test", "--classifier", "linear", "--extractor", extractor)
    assert probe["trained"] == "through a pretrained extractor" and probe["auroc"] > 0.8
    places = ["shards", "shards/ledger.json", "release", "model", "as-shards", "as-folders"]
    kinds = ["shards", "ledger", "release", "model", "synthetic shards", "synthetic folders"]
    assert [vpntk("inspect", place)["kind"] for place in places] == kinds
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pack nowhere --out new", "nowhere"),
        ("pack . --labels none.csv --out new", "--labels"),
        ("embed nowhere --out new --epsilon 1", "nowhere"),
        ("embed shards --out new", "--epsilon"),
        ("embed shards --out new --epsilon 0", "--epsilon"),
        ("embed shards --out new --epsilon nan", "--epsilon"),
        ("embed shards --out new --epsilon 1 --delta 1", "--delta"),
        ("embed shards --out new --epsilon 1 --preset best", "dp-merf"),
        ("embed shards --out new --epsilon 1 --preset painter --extractor none", "no longer offered"),
        ("embed shards --out new --epsilon 1 --size 0", "--size"),
        ("embed shards --out shards --epsilon 1", "already exists"),
        ("fit shards --out new", "no release"),
        ("sample shards --out new --count 1", "no model"),
        ("evaluate shards --test nowhere", "nowhere"),
        ("run shards --out new --epsilon 1 --generator nonsense", "Unknown generator"),
        ("run shards --out new --epsilon 1 --lr -1", "--lr"),
        ("inspect nowhere", "does not exist"),
        ("sweep none.toml", "none.toml"),
        ("bench --out new --only all", "--only"),
        ("audit --trials 1", "--trials"),
    ],
)
def test_a_mistake_gets_status_2_and_costs_nothing(line, cause, vpntk, shards, monkeypatch):
    monkeypatch.chdir(shards.parent)
    assert cause in vpntk(*line.split(), status=2)
    assert [path.name for path in shards.parent.iterdir()] == ["shards"] and not charges(shards)


def test_names_cannot_steer_the_terminal():
    assert "\x1b" not in as_text({"recall": {"\x1b[2J": 1.0}, "rows": [{"class": "\x1b[2J"}]})


def test_bench(vpntk, tmp_path, shards):
    result = vpntk("bench", "--out", tmp_path, "--quick", "--profile", "--only", "private-pass,fit", "--shards", shards)
    rates = result["private_pass"]["images_per_s"] | {f"fit {k}": v for k, v in result["fit"]["steps_per_s"].items()}
    assert set(rates) == {"vpntk", "usual", "decode_alone", "extractor_alone", "fit vpntk", "fit eager"}
    assert min(rates.values()) > 0 and not charges(shards)
    assert "private pass" in (tmp_path / "trace.json").read_text() and (tmp_path / "bench.png").exists()
