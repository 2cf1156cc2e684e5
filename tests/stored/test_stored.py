"""Files that an earlier version wrote must open, and must mean what they meant."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch

from support import SMALL, charges, exact_sums, flat, sum_all_rounds
from vpntk_dist import UserError, embed, fit, inspect, run, sample
from vpntk_dist.common import seeds
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import digest
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.feature_map import Compute, open_feature_map
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.evaluation import cnn
from vpntk_dist.release.release import Release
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


def test_an_unfinished_embed_goes_on_without_a_second_charge(tmp_path):
    """It was stopped between its two rounds. Its folder's name covered where the release and the ledger lay."""
    shards, out = shutil.copytree(V1 / "unfinished/shards", tmp_path / "shards"), tmp_path / "release"
    named = [json.loads((V1 / "unfinished/configuration.json").read_text()), str(out), str(shards / "ledger.json")]
    job = shutil.copytree(V1 / "unfinished/job", shards / f".partial-{digest(named)}")
    first = read_tensors(next(job.glob("*-0.safetensors")))
    result = embed(shards, out, epsilon=1e8, size=8, extractor="none")
    release = Release.load(out)
    assert result.releases == 1 and release.recipe.preset == "painter" and not job.exists()
    assert all(torch.equal(sums, release.sums[name]) for name, sums in first.items())
    assert torch.allclose(flat(exact_sums(shards, release=release)), flat(release.sums), rtol=0, atol=2e-3)


def test_a_runs_folder_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(cnn, "STEPS", 2)
    scans, out = (
        shutil.copytree(V1 / "run" / name, tmp_path / name, copy_function=shutil.copy) for name in ("scans", "out")
    )
    record = out / "private/run.json"
    record.write_text(record.read_text().replace("{root}", str(tmp_path)))
    options = {"epsilon": 1, "size": 8, "extractor": "none", "steps": 1, "count": 4, "test_fraction": 0.5}
    options |= {"classes": ["red", "green"], "fidelity": 0}
    stored = json.loads((out / "private/scores.json").read_text())
    assert len(inspect(out)["done"]) == 6 and run(scans, out, **options).accuracy == stored["synthetic"]["accuracy"]
    for made in ("model", "synthetic"):
        shutil.rmtree(out / "public" / made)
    (out / "private/scores.json").unlink()
    run(scans, out, **options)
    assert inspect(out / "public/model")["prompt"] == "painter" and len(charges(out / "private/shards")) == 1
    os.utime(next(scans.rglob("*.png")), (time.time() + 60,) * 2)
    with pytest.raises(UserError, match="changed"):
        run(scans, out, **options)


def test_an_edited_epsilon_is_noticed_without_a_checksum(tmp_path):
    file = shutil.copytree(V1 / "release-pearl", tmp_path / "release") / "release.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"epsilon": 1}))
    for use in (inspect, Release.load):
        with pytest.raises(UserError, match="needs noise of"):
            use(file.parent)
