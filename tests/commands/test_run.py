import shutil

import pytest
from selenium import webdriver

from support import charges

RUN = ("--epsilon", 1000, "--size", 8, "--steps", 2, "--count", 60, "--classes-are-public", "--fidelity", 0)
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
        assert str(tmp_path).encode() not in file.read_bytes() and b"accuracy" not in file.read_bytes().lower()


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
            assert len(browser.find_elements("id", "scores")) == (side == "private")
