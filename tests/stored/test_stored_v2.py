"""Files of format 2, from the default preset, must mean what they meant."""

import shutil
from pathlib import Path

import pytest
import torch

from support import charges, flat, sum_all_rounds
from vpntk_dist import embed, fit, inspect
from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common import seeds
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.feature_map import Compute, open_feature_map
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards

V2 = Path(__file__).parent / "v2"
OUTPUTS = read_tensors(V2 / "outputs.safetensors")


def test_a_release_keeps_its_feature_map(tmp_path):
    """It was made from the stored shards at ε = 1e8."""
    release = Release.load(V2 / "release")
    reader = Reader(open_shards(V2 / "shards"), open_feature_map(release, Compute(Ranks.alone().device)), 16, 0)
    assert torch.allclose(flat(sum_all_rounds(reader)), flat(release.sums), rtol=0, atol=2e-3)
    assert fit(V2 / "release", tmp_path / "model", steps=1).steps == 1


def test_a_release_keeps_its_classifier():
    classifier = Classifier.from_release(Release.load(V2 / "release"))
    assert torch.allclose(classifier(OUTPUTS["steered"]), OUTPUTS["teacher"], rtol=0, atol=1e-2)


def test_a_model_keeps_its_output():
    prompt = Model.load(V2 / "model").prompt
    output = prompt(torch.tensor([0, 1]), seeds.normal((2, prompt.noise_dim), "stored"))
    assert torch.allclose(output, OUTPUTS["steered"], rtol=0, atol=2e-3)


def test_a_ledger_keeps_its_charges(tmp_path):
    shards = shutil.copytree(V2 / "shards", tmp_path / "shards")
    before = charges(shards)
    embed(shards, tmp_path / "release", epsilon=1, size=8, preset="pearl")
    assert len(before) == 1 and charges(shards)[:-1] == before
    assert inspect(shards / "ledger.json")["epsilon_spent"] == pytest.approx(1e8, rel=1e-3)
