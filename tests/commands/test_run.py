import json
import os
import shutil
from pathlib import Path

import pytest
from selenium import webdriver

from support import charges, make_shards
from vpntk_dist import embed
from vpntk_dist.commands import dry_run
from vpntk_dist.engine.releasing import job
from vpntk_dist.release.release import Release

RUN = ("--epsilon", 1000, "--size", 8, "--steps", 2, "--count", 60, "--classes-are-public", "--fidelity", 0)
RUN += ("--preset", "images")
PIXELS = (*RUN, "--extractor", "none", "--test-fraction", 0.3)


def test_a_rerun_goes_on_and_spends_nothing_more(vpntk, folders, tmp_path):
    out = tmp_path / "run"
    first = vpntk("run", folders, "--out", out, *PIXELS)
    assert first["accuracy"] > 0.9 and first["real_accuracy"] > 0.9
    assert (out / "private").stat().st_mode & 0o777 == 0o700
    for made in ("public/model", "public/synthetic"):
        shutil.rmtree(out / made)
    (out / "private/scores.json").unlink()
    assert vpntk("run", folders, "--out", out, *PIXELS) == first
    assert "epsilon" in vpntk("run", folders, "--out", out, *PIXELS, "--epsilon", 5, status=2)
    assert len(charges(out / "private/shards")) == 1
    for file in (out / "public").rglob("*.*"):
        assert str(tmp_path).encode() not in file.read_bytes()
        assert b"accuracy" not in file.read_bytes().lower() or file.name == "finetune.py"


def test_a_killed_run_keeps_its_options_and_its_preset(vpntk, shards, tmp_path, monkeypatch):
    """The budget would allow a second release."""
    words = ("run", shards, "--out", tmp_path / "run", "--epsilon", 1, "--budget", 5, "--size", 4, "--steps", 0)
    words += ("--count", 3)

    def stop(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(job, "add_noise", stop)
        vpntk(*words, "--preset", "dp-merf", status=130)
    assert "seed (0)" in vpntk(*words, "--seed", 1, status=2)
    assert "preset ('dp-merf')" in vpntk(*words, "--preset", "dp-hp", status=2)
    assert "paid for" in vpntk(*words, "--dry-run")["summary"][0]
    assert vpntk(*words)["verdict"] == "not measured" and len(charges(shards)) == 1
    assert Release.load(tmp_path / "run/public/release").recipe.preset == "dp-merf"


def test_the_report_gives_the_true_total_and_the_log_one_estimate(vpntk, shards, tmp_path, caplog):
    terms = {"epsilon": 1, "preset": "dp-merf", "size": 4}
    embed(shards, tmp_path / "earlier", budget=2, **terms)
    words = [word for name, value in terms.items() for word in (f"--{name}", value)]
    result = vpntk("run", shards, "--out", tmp_path / "run", *words, "--steps", 6, "--count", 3)
    assert "ε = 1.47 at δ = 1e-05, for 2 releases. The budget is 2." in Path(result["report"]).read_text()
    assert caplog.text.index("whole run takes") < caplog.text.index("is complete") < caplog.text.index("Next: attacks")


def test_an_unlabelled_study_on_a_mount_point_ends_with_its_report(vpntk, folders, tmp_path, monkeypatch):
    out = tmp_path / "mounted"
    (out / "lost+found").mkdir(parents=True)
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode, **more: Path(path) != tmp_path and access(path, mode, **more))
    result = vpntk("run", folders, "--out", out, *PIXELS, "--unlabelled")
    assert result["verdicts"]["synthetic data"]["verdict"] == "not measured" and Path(result["report"]).exists()
    assert list(json.loads((out / "private/scores.json").read_text())["evidence"]["attacks"]) == ["sums"]


@pytest.mark.parametrize("classes", [("unlabelled",), ("site=A", "site=B")])
def test_a_forecast_without_labels_tells_of_variety(classes, tmp_path):
    shards = make_shards(tmp_path / "shards", 40, classes)
    options = {"preset": "dp-merf", "size": 8, "dry_run": True}
    found = [embed(shards, epsilon=epsilon, **options)["classes"][classes[0]] for epsilon in (0.1, 1e8)]
    assert [one["verdict"] for one in found] == ["poor", "good"] and found[0]["variety"] == 0


def test_a_long_pass_names_the_flag_that_shortens_it(release_of, monkeypatch):
    monkeypatch.setattr(dry_run, "QUICK_SIDE", 16)
    recipes = [Release.load(release_of(preset)).recipe for preset in ("features", "dp-merf")]
    named = [["--extractor-size" in dry_run.quicker_pass(recipe, time) for time in (9, 900)] for recipe in recipes]
    assert named == [[False, True], [False, False]]


def test_further_judges_reach_the_private_report(vpntk, folders, small_model, tmp_path, monkeypatch):
    monkeypatch.setattr("vpntk_dist.evaluation.finetune.LEAST_STEPS", 2)
    words = ("run", folders, "--out", tmp_path / "run", *PIXELS, "--preset", "dp-merf", "--count", 9)
    assert "hub did not" in vpntk(*words, "--also-judge", "linear", "--judge-extractor", "a/b", status=2)
    page = Path(vpntk(*words, "--also-judge", "finetune", "--judge-extractor", small_model)["report"]).read_text()
    assert page.count("<th>9 synthetic samples</th>") == 2 and page.count("<th>9 real images</th>") == 1


def test_the_count_suits_the_device_and_stays_on_another(vpntk, folders, tmp_path, monkeypatch, caplog):
    words = ("run", folders, "--out", tmp_path / "run", "--epsilon", 1, "--classes-are-public", "--preset", "dp-merf")
    for usual in (7, 8):
        monkeypatch.setattr("vpntk_dist.engine.prompts.USUAL_COUNT", usual)
        vpntk(*words, "--size", 4, "--steps", 1)
        assert vpntk("inspect", tmp_path / "run/public/synthetic")["count"] == 7
    assert "makes 7 samples" in caplog.text


def test_a_run_that_yields_features(vpntk, folders, tmp_path, extractor):
    words = ("--preset", "features", "--extractor", extractor, "--test", folders)
    result = vpntk("run", folders, "--out", tmp_path / "run", *RUN, *words)
    assert result["classifier"] == "linear" and result["accuracy"] > 0.9
    assert vpntk("inspect", tmp_path / "run/public/synthetic")["count"] == 60


@pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium")
def test_the_reports_in_a_browser(vpntk, folders, tmp_path):
    vpntk("run", folders, "--out", tmp_path / "run", *PIXELS)
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"):
        options.add_argument(argument)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        for side in ("public", "private"):
            alone = shutil.copy(tmp_path / "run" / side / "report.html", tmp_path / f"{side}.html")
            browser.get(alone.as_uri())
            names = [element.text for element in browser.find_elements("css selector", ".name")]
            assert names == ["../x", "<script>document.title='run'</script>", "=1+1"]
            assert browser.title.startswith("vpntk report")
            widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
            assert all(widths) and len(widths) == {"public": 4, "private": 52}[side]  # With the audit's 24 pairs.
            assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
            assert "1000" in browser.find_element("id", "guarantee").text
            assert len(browser.find_elements("id", "verdict")) == (side == "private")
