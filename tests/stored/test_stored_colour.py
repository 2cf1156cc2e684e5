"""The default preset as commit b43dc63 wrote it, at a realistic noise: 4,000 made-up colour images, 36 px, ε = 1.

With little noise, most of the constants by which a release is read have no effect. Here they all do.
"""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from support import charges
from vpntk_dist import embed, fit, merge, sample
from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common import seeds
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import open_feature_map, signal_names
from vpntk_dist.engine.releasing.presets import make_recipe
from vpntk_dist.methods.images import rounds
from vpntk_dist.methods.images.estimates import Estimates
from vpntk_dist.release.release import Release, describe_recipe
from vpntk_shards import decode_square, open_shards

SIZE = 36


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colour")
    with tarfile.open(Path(__file__).parent / "v2/colour.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


@pytest.fixture
def retuned(monkeypatch):
    """A later version that reads new releases by other constants."""
    monkeypatch.setattr(
        rounds, "TUNING", replace(rounds.TUNING, coefficients=4.0, directions=1.1, axis_weights=(1, 1, 1))
    )


def probes(stored):
    outputs = read_tensors(stored / "outputs.safetensors")
    return outputs.pop("images").permute(0, 3, 1, 2) / 255, outputs


def assert_same_samples(made, stored):
    """Another processor may round a few pixels the other way."""
    ours, theirs = (list(open_shards(folder).read(0)) for folder in (made, stored / "synthetic"))
    assert [s.label for s in ours] == [s.label for s in theirs]
    ours, theirs = (np.stack([decode_square(s.data, SIZE) for s in found]).astype(int) for found in (ours, theirs))
    assert np.abs(ours - theirs).max() <= 2 and np.abs(ours - theirs).mean() < 0.05


@torch.no_grad()
def test_a_release_keeps_its_feature_map_after_a_retuning(stored, retuned):
    """Each view's sums over four images are stored as four random projections."""
    release = Release.load(stored / "release")
    images, outputs = probes(stored)
    feature_map = open_feature_map(release, Compute(torch.device("cpu")))
    views = release.recipe.views
    signals = feature_map.signals(images, signal_names(views))
    for name, sums in feature_map.sums(views, signals, torch.tensor([1, 0, 0, 1]), torch.ones(4)).items():
        projected = sums.flatten().float() @ seeds.normal((sums.numel(), 4), "probe")
        assert torch.allclose(projected, outputs[f"sums.{name}"], rtol=0, atol=5e-3), name


def test_a_release_keeps_its_classifier(stored):
    images, outputs = probes(stored)
    logits = Classifier.from_release(Release.load(stored / "release"))(images)
    assert torch.allclose(logits, outputs["logits"], rtol=0, atol=1e-2)


def test_a_model_gives_the_same_samples_for_the_same_seed(stored, tmp_path):
    sample(stored / "model", tmp_path / "synthetic", count=6, seed=3)
    assert_same_samples(tmp_path / "synthetic", stored)


def test_a_release_gives_the_same_gaussians(stored, tmp_path):
    fit(stored / "release", tmp_path / "model", steps=0)
    ours, theirs = (read_tensors(folder / "model/model.safetensors") for folder in (tmp_path, stored))
    names = [name for name in theirs if name.startswith("sites.")]
    assert len(names) == 8
    for name in names:
        assert torch.allclose(ours[name], theirs[name], rtol=0, atol=1e-4), name


def test_a_new_release_stores_its_constants_and_is_read_by_them(stored, tmp_path, request):
    old = Release.load(stored / "release")
    today = make_recipe("images", SIZE, None, 0)[0]
    request.getfixturevalue("retuned")
    later = make_recipe("images", SIZE, None, 0)[0]
    assert describe_recipe(later) != describe_recipe(today), "a job that was begun under other constants would go on"
    for name, recipe in {"today": today, "later": later}.items():
        replace(old, recipe=recipe).save(tmp_path / name)
    views = json.loads((tmp_path / "today/release.json").read_text())["views"]
    assert any(view["options"].get("coefficients") == 8 for view in views)
    assert [len(Estimates(Release.load(tmp_path / name)).chosen) for name in ("today", "later")] == [106, 53]


def test_an_old_release_merges_with_a_new_one(stored, tmp_path):
    old = Release.load(stored / "release")
    recipe = replace(make_recipe("images", SIZE, None, 0)[0], reading=old.recipe.reading)
    sums = {name: 2 * tensor for name, tensor in old.sums.items()}
    replace(old, recipe=recipe, sums=sums, record={}).save(tmp_path / "new")
    assert merge([stored / "release", tmp_path / "new"], out=tmp_path / "merged").sites == 2


def test_a_half_finished_embed_goes_on_without_a_second_charge(stored, tmp_path):
    """It was killed after five of its rounds, with its rows cached."""
    shards = shutil.copytree(stored / "unfinished", tmp_path / "shards")
    (job,) = shards.glob(".partial-*")
    drawn = {name: sums for file in job.glob("*.safetensors") for name, sums in read_tensors(file).items()}
    (before,) = charges(shards)
    embed(shards, tmp_path / "release", epsilon=1, size=8, workers=0)
    release = Release.load(tmp_path / "release")
    (after,) = charges(shards)
    assert after["id"] == before["id"] == release.record["id"] and not job.exists()
    assert set(drawn) == {view.name for view in release.recipe.views if view.round < 5}
    assert all(torch.equal(sums, release.sums[name]) for name, sums in drawn.items())
