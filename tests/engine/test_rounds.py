import json
import math
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import dp_accounting
import pytest
import torch
from torch import nn

from distributed.workers import killed, on_ranks
from support import charges, exact_sums, flat, make_shards, with_presets
from vpntk_dist import UserError, audit, embed, fit, inspect, sample
from vpntk_dist.engine.releasing import job, presets
from vpntk_dist.engine.views import View
from vpntk_dist.privacy.noise import add_noise
from vpntk_dist.release.recipe import Preset, ViewSpec
from vpntk_dist.release.release import Release


@pytest.fixture
def added(tmp_path, monkeypatch):
    """The folder of a preset that is one new file."""
    (folder := tmp_path / "presets").mkdir()
    shutil.copy(Path(__file__).with_name("three_rounds.py"), folder)
    monkeypatch.setitem(presets.PRESETS.entries, "three-rounds", runpy.run_path(folder / "three_rounds.py")["PLUGIN"])
    return folder


def use(monkeypatch, rounds):
    monkeypatch.setitem(presets.PRESETS.entries, "vpntk", Preset(lambda setup: rounds, prompt="convnet", size=2))


def chain(count):
    return [[ViewSpec(f"v{n}", "mean", 1 + n % 3, centre=f"v{n - 1}" if n else None)] for n in range(count)]


def test_a_new_preset_gives_the_same_sums_on_one_and_three_ranks(added, tmp_path):
    shards = make_shards(tmp_path / "shards", shard_size=10)
    for ranks in (1, 3):
        options = {"epsilon": 4e7, "budget": 1e8, "preset": "three-rounds"}
        assert on_ranks(ranks, with_presets, added, embed, shards, tmp_path / str(ranks), **options) == [0] * ranks
    one, three = (Release.load(tmp_path / name) for name in "13")
    assert len(one.recipe.rounds) == 3 and one.sums["third"].abs().max() > 0.1
    assert torch.allclose(flat(one.sums), flat(three.sums), rtol=0, atol=2e-3)
    assert torch.allclose(flat(three.sums), flat(exact_sums(shards, release=three)), rtol=0, atol=1e-3)
    assert [charge["draws"] for charge in charges(shards)] == [3, 3]


def test_a_view_with_a_gain_passes_the_audit_and_too_much_gain_is_refused(added, shards, tmp_path, monkeypatch):
    result = audit(preset="three-rounds", size=4, extractor="none", trials=100)
    assert result.passed and result.largest_change <= 2
    use(monkeypatch, [[ViewSpec("mean", "mean", 1, gain=1.1)]])
    with pytest.raises(UserError, match="the noise covers 2"):
        embed(shards, tmp_path / "release", epsilon=1)
    assert not charges(shards)


@pytest.mark.parametrize("adjacency", ["replace", "add-remove"])
def test_forty_rounds_cost_what_dp_accounting_says(adjacency, shards, tmp_path, monkeypatch):
    use(monkeypatch, chain(40))
    result = embed(shards, tmp_path / "release", epsilon=1, adjacency=adjacency)
    described = json.loads((tmp_path / "release/release.json").read_text())
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-5)
    for round in range(40):
        share = sum(view["share"] for view in described["views"] if view["round"] == round)
        moves = (2 if adjacency == "replace" else 1) * math.sqrt(share)
        accountant.compose(dp_accounting.GaussianDpEvent(described["noise_std"] / moves))
    assert result.epsilon_spent == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)
    assert [charge["draws"] for charge in charges(shards)] == [described["rounds"]] == [40]


def test_a_round_sees_only_the_noisy_sums_before_it(shards, tmp_path, monkeypatch):
    use(monkeypatch, chain(3))
    seen, adapt = {}, View.adapt
    monkeypatch.setattr(
        View, "adapt", lambda view, known: seen.update({view.spec.name: known.sums}) or adapt(view, known)
    )
    embed(shards, tmp_path / "release", epsilon=1)
    released = Release.load(tmp_path / "release").sums
    assert [sorted(seen[f"v{n}"]) for n in range(3)] == [[], ["count", "v0"], ["count", "v0", "v1"]]
    assert all(torch.equal(sums, released[name]) for name, sums in seen["v2"].items())


def test_a_fault_in_a_late_round_is_found_before_the_charge(shards, tmp_path, monkeypatch):
    use(monkeypatch, [*chain(2), [replace(chain(3)[2][0], centre="v2")]])
    with pytest.raises(KeyError):
        embed(shards, tmp_path / "release", epsilon=1)
    assert not charges(shards) and not list(shards.glob(".partial*"))


def test_a_killed_run_goes_on_at_its_round_and_keeps_its_noise(added, shards, tmp_path, monkeypatch):
    options, place = {"epsilon": 1, "preset": "three-rounds"}, "vpntk_dist.engine.releasing.rounds.sum_round"
    assert on_ranks(1, killed, 0, place, 3, with_presets, added, embed, shards, tmp_path / "out", **options) == [-9]
    saved = job.read_tensors(next(shards.glob(".partial-*/*-1.safetensors")))
    drawn = []
    monkeypatch.setattr(job, "add_noise", lambda sums, std: drawn.append(sums.shape) or add_noise(sums, std))
    embed(shards, tmp_path / "out", **options)
    release = Release.load(tmp_path / "out")
    assert drawn == [release.sums["third"].shape] and torch.equal(saved["second"], release.sums["second"])
    assert len(charges(shards)) == 1


def network(shape):
    return nn.Sequential(nn.Conv2d(shape[0], 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * (shape[1] - 2) ** 2, 1))


def test_the_users_own_network(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("support.own_network", network, raising=False)
    options = {"epsilon": 1000, "preset": "dp-ntk", "size": 4, "weights_are_public": True}
    with pytest.raises(UserError, match="--ntk-network support:nothing cannot be used"):
        embed(shards, tmp_path / "release", ntk_network="support:nothing", **options)
    embed(shards, tmp_path / "release", ntk_network="support:own_network", **options)
    release = Release.load(tmp_path / "release")
    assert release.sums["ntk"].shape == (3, 129) and sum(t.numel() for t in release.pinned.values()) == 129
    assert "own_network" not in (tmp_path / "release/release.json").read_text() and len(charges(shards)) == 1
    fit(tmp_path / "release", tmp_path / "model", steps=30, batch_size=12)
    losses = json.loads((tmp_path / "model/model.json").read_text())["losses"]
    assert losses[-1] < losses[0] / 2
    assert inspect(sample(tmp_path / "model", tmp_path / "set", count=3).synthetic)["count"] == 3
