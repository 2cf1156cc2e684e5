"""The audit of a release on the custodian's own images."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from support import CLASSES, SMALL, charges, flat, make_reader, make_shards, pictures, sum_all_rounds
from vpntk_dist import UserError, audit, embed, merge
from vpntk_dist.engine.releasing import job
from vpntk_dist.evaluation.evidence import evidence_html, gather_evidence
from vpntk_dist.evaluation.membership import contributions, draw_candidates, true_positive_rate
from vpntk_shards import open_shards, pack, write_folders, write_shards


@pytest.fixture
def sets(tmp_path):
    return {"members": make_shards(tmp_path / "members", 90), "others": make_shards(tmp_path / "others", 90, seed=1)}


def test_members_are_found_at_a_huge_epsilon_and_not_at_one(sets, tmp_path):
    embed(sets["members"], tmp_path / "weak", epsilon=1e5, budget=2e5, preset="images", size=8)
    found = audit(release=tmp_path / "weak", **sets, candidates=20)
    assert found.passed and found.candidates == {"members": 20, "others": 20}
    assert found.attacks["sums"]["true_positive_rate"] > 0.9 and found.attacks["classifier"]["bound"] == 1
    assert found.measured_noise_std == pytest.approx(found.noise_std, rel=0.05)
    assert "split off at random" in found.notes[0] and json.dumps(found, allow_nan=False)
    assert Path(found.report).stat().st_mode & 0o777 == 0o600 and len(charges(sets["members"])) == 1
    embed(sets["members"], tmp_path / "strong", epsilon=1, **SMALL)
    found = audit(release=tmp_path / "strong", **sets)
    assert found.attacks["sums"]["bound"] == pytest.approx(0.0198, abs=1e-4) and found.attacks["sums"]["auc"] < 0.8


@pytest.mark.parametrize("preset", ["images", "vpntk"])
def test_the_candidates_add_up_to_the_sums_of_the_private_pass(preset, extractor, tmp_path):
    shards = make_shards(tmp_path / "shards", 6)
    reader = make_reader(shards, preset, extractor if preset == "vpntk" else "none")
    candidates = draw_candidates(open_shards(shards), CLASSES, "image", 6, np.ones(6, bool), True)
    with torch.no_grad():
        added = torch.cat(list(contributions(reader.feature_map, candidates)))
    assert added.norm(dim=1).max() <= 1 and len(added.unique(dim=0)) == 6
    assert (added.sum(0) - flat(sum_all_rounds(reader))).norm() < 0.02


def test_a_release_without_its_noise_fails(sets, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "add_noise", lambda sums, std: sums)
    embed(sets["members"], tmp_path / "release", epsilon=1, **SMALL)
    found = audit(release=tmp_path / "release", **sets)
    assert found.passed is False and "ABOVE THE BOUND" in Path(found.report).read_text()


def test_persons_are_attacked_whole_and_a_site_is_found_in_a_merged_release(tmp_path):
    for seed, name in enumerate(["north", "south", "others"]):
        (folder := tmp_path / f"{name}-images").mkdir()
        write_folders(pictures(60, seed=seed), folder, CLASSES)
        rows = [f"{file.name},{name}{number % 20}\n" for number, file in enumerate(sorted(folder.rglob("*.png")))]
        (tmp_path / "persons.csv").write_text("file,person\n" + "".join(rows))
        pack(folder, tmp_path / name, classes=CLASSES, persons=tmp_path / "persons.csv")
        if name != "others":
            embed(tmp_path / name, tmp_path / f"{name}-release", epsilon=1e6, unit="person", **SMALL)
    merge([tmp_path / "north-release", tmp_path / "south-release"], tmp_path / "both")
    for site in ("north", "south"):
        found = audit(release=tmp_path / "both", members=tmp_path / site, others=tmp_path / "others")
        assert found.candidates == {"members": 20, "others": 20} and found.attacks["sums"]["auc"] == 1
    with pytest.raises(UserError, match="--persons"):
        audit(release=tmp_path / "both", members=tmp_path / "north", others=make_shards(tmp_path / "bare", seed=5))


def test_a_copy_heads_the_sheet_and_no_others_means_no_attack(sets, tmp_path):
    embed(sets["members"], tmp_path / "release", epsilon=1, preset="dp-merf", size=8)
    (made := tmp_path / "made").mkdir()
    write_shards([*pictures(9, seed=2), list(pictures(90))[70]], made, CLASSES)
    nearest = gather_evidence(tmp_path / "release", **sets, synthetic=made, candidates=2)["nearest"]
    first, second, *_ = (pair["distance"] for pair in nearest["synthetic"]["closest"])
    assert first == 0 and second > 0.03 and nearest["others"]["least"] > 0.03 and nearest["by_chance"] == 0.5
    found = gather_evidence(tmp_path / "release", sets["members"], None, made, brief=True)
    page = evidence_html(found)
    assert not found["attacks"] and "No attack was run" in page and page.count("data:image/png") == 10


def test_others_that_are_all_members_do_not_stop_a_report(sets, tmp_path):
    embed(sets["members"], tmp_path / "release", epsilon=1, preset="dp-merf", size=2)
    found = gather_evidence(tmp_path / "release", sets["members"], sets["members"], sets["others"], brief=True)
    assert found["passed"] is None and "others" not in found["nearest"] and "No attack was run" in evidence_html(found)


def test_mistakes_are_named(sets, tmp_path):
    release = embed(sets["members"], tmp_path / "release", epsilon=1, preset="dp-merf", size=2).release
    renamed = make_shards(tmp_path / "renamed", classes=["a", "b"], seed=3)
    for message, options in {
        "Name one with --release": sets,
        "needs --members": {"release": release, "others": sets["others"]},
        "--epsilon is for": {"release": release, **sets, "epsilon": 2},
        "not made from": {"release": release, **sets, "members": renamed},
        "the release lacks": {"release": release, **sets, "others": renamed},
        "not among them": {"release": release, **sets, "others": sets["members"], "synthetic": sets["others"]},
        "already exists": {"release": release, **sets, "out": sets["members"] / "manifest.json"},
    }.items():
        with pytest.raises(UserError, match=message):
            audit(**options)


@pytest.mark.parametrize(("count", "shift", "true_rate"), [(1000, 0, 0.01), (1000, 2.3263, 0.5), (50, 2.3263, 0.5)])
def test_the_interval_covers_the_true_rate(count, shift, true_rate):
    rng = np.random.default_rng(0)
    found = np.array([true_positive_rate(rng.normal(shift, 1, count), rng.normal(0, 1, count)) for _ in range(40)])
    _, low, high = found.T
    assert (low <= true_rate).mean() >= 0.95 and (high >= true_rate).mean() >= 0.95
    assert count < 1000 or np.median(high - low) < 0.35
