"""Files that an earlier version wrote must open, and must mean what they meant."""

import shutil
from pathlib import Path

import pytest
import torch

from support import SMALL, charges, flat, sum_all_rounds
from vpntk_dist import embed, fit, inspect, sample
from vpntk_dist.common import seeds
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.embedding.feature_map import Compute
from vpntk_dist.embedding.reader import Reader
from vpntk_dist.embedding.release import Release
from vpntk_dist.synthesis.fit import open_feature_map
from vpntk_dist.synthesis.model import Model
from vpntk_shards import open_shards

V1 = Path(__file__).parent / "v1"


@pytest.mark.parametrize("preset", ["images", "dp-ntk", "dp-hp", "pearl"])
def test_a_release_keeps_its_feature_map(preset, tmp_path):
    """The releases were made from the stored shards at ε = 1e8, so their noise is 1e-4."""
    release, ranks = Release.load(V1 / f"release-{preset}"), Ranks.alone()
    reader = Reader(open_shards(V1 / "shards"), open_feature_map(release, Compute(ranks.device)), 16, 0)
    exact = flat(sum_all_rounds(reader))
    assert torch.allclose(exact, flat(release.sums), rtol=0, atol=2e-3)
    assert fit(V1 / f"release-{preset}", tmp_path / "model", steps=1)["steps"] == 1


@pytest.mark.parametrize("name", ["painter", "convnet", "shift", "gaussian"])
def test_a_model_keeps_its_output(name, tmp_path):
    prompt = Model.load(V1 / f"model-{name}").prompt
    output = prompt(torch.tensor([0, 1]), seeds.normal((2, prompt.noise_dim), "stored"))
    assert torch.allclose(output, read_tensors(V1 / "outputs.safetensors")[name], rtol=0, atol=1e-4)
    assert sample(V1 / f"model-{name}", tmp_path / "synthetic", count=4)["count"] == 4


def test_a_ledger_keeps_its_charges(tmp_path):
    shards = shutil.copytree(V1 / "shards", tmp_path / "shards")
    before = charges(shards)
    assert inspect(shards / "ledger.json")["epsilon_spent"] == pytest.approx(1)
    embed(shards, tmp_path / "release", epsilon=1, **SMALL)
    assert charges(shards)[:-1] == before
    assert inspect(shards / "ledger.json")["epsilon_spent"] == pytest.approx(1.46517)
