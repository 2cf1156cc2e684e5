"""The `vpntk` preset as commit 925e16c wrote it, through two very small random extractors that are stored with it.

The model was fitted with a bank and a prompt network. Each unfinished job was killed after two of its rounds.
"""

import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from support import charges
from vpntk_dist import embed, fit, predict, sample
from vpntk_dist.common import seeds
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import open_feature_map, signal_names
from vpntk_dist.release.release import Release
from vpntk_shards import decode_square, open_shards

RELEASES = {"release": "model/release", "release-one": "release-one"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vpntk")
    with tarfile.open(Path(__file__).parent / "v2/vpntk.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


@pytest.fixture
def extractors(stored):
    return {"extractor": str(stored / "first"), "second_extractor": str(stored / "second")}


def drawn(model, out, **options):
    """Each sample's mean colour, and its label."""
    sample(model, out, count=4, **options)
    rows = list(open_shards(out).read(0))
    colours = torch.stack([torch.tensor(decode_square(row.data, 8)).float().mean((0, 1)) for row in rows])
    return colours, [row.label for row in rows]


@pytest.mark.parametrize("name", RELEASES)
@torch.no_grad()
def test_a_release_keeps_its_feature_map(name, stored, extractors):
    """Each view's sums over four images are stored as four random projections."""
    release = Release.load(stored / RELEASES[name])
    outputs = read_tensors(stored / "outputs.safetensors")
    feature_map = open_feature_map(release, Compute(torch.device("cpu")), extractors)
    views = release.recipe.views
    signals = feature_map.signals((seeds.uniform((4, 3, 8, 8), "stored") + 1) / 2, signal_names(views))
    for view, sums in feature_map.sums(views, signals, torch.tensor([1, 0, 0, 1]), torch.ones(4)).items():
        projected = sums.flatten().float() @ seeds.normal((sums.numel(), 4), "probe")
        assert torch.allclose(projected, outputs[f"{name}.{view}"], rtol=0, atol=2e-2), view


def test_a_release_fits_samples_and_predicts(stored, extractors, tmp_path):
    first = extractors["extractor"]
    fit(stored / "release-one", tmp_path / "model", extractor=first)
    colours, labels = drawn(tmp_path / "model", tmp_path / "set", extractor=first, effort=0.1)
    assert colours.argmax(1).tolist() == labels
    shards = stored / "unfinished-vpntk"
    assert predict(stored / "release-one", shards, out=tmp_path / "labels.csv", extractor=first)["accuracy"] > 0.9


def test_a_model_samples_from_its_bank_and_the_release_inside_it(stored, extractors, tmp_path):
    colours, labels = drawn(stored / "model", tmp_path / "set", effort=0.1, **extractors)
    assert colours.argmax(1).tolist() == labels


@pytest.mark.parametrize(("preset", "size"), [("vpntk", 64), ("features", 112), ("default", 64)])
def test_an_unfinished_job_goes_on_with_its_own_views_and_no_second_charge(preset, size, stored, extractors, tmp_path):
    shards = shutil.copytree(stored / f"unfinished-{preset}", tmp_path / "shards")
    (job,) = shards.glob(".partial-*")
    saved = {name: sums for file in job.glob("*.safetensors") for name, sums in read_tensors(file).items()}
    (before,) = charges(shards)
    options = extractors if preset == "vpntk" else {"extractor": extractors["extractor"]}
    named = {} if preset == "default" else {"preset": preset}
    embed(shards, tmp_path / "release", epsilon=1, workers=0, **named, **options)
    release = Release.load(tmp_path / "release")
    (after,) = charges(shards)
    assert after["id"] == before["id"] == release.record["id"]
    assert (release.recipe.preset, release.recipe.size) == (named.get("preset", "images"), size)
    assert saved and all(torch.equal(sums, release.sums[name]) for name, sums in saved.items())
