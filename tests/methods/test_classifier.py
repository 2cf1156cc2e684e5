import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from support import make_shards
from vpntk_dist import embed
from vpntk_dist.classifier.forecast import try_classifier
from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.recall import class_recall
from vpntk_dist.classifier.rounds import CONFUSION, WAVELETS, classifier_rounds
from vpntk_dist.classifier.scattering import Scattering
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing.presets import resolve
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import Preset
from vpntk_dist.release.release import Release


def stripes(count, classes, seed, side=32):
    """Grey images whose class is the angle of their stripes. The phase is random, so pixels alone say nothing."""
    chance = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    angle, y, x = (labels * math.pi / classes)[:, None, None], torch.arange(side)[:, None], torch.arange(side)
    phase = 32 / side * (x * angle.cos() + y * angle.sin()) + 7 * torch.rand(count, 1, 1, generator=chance)
    return (0.35 + 0.1 * phase.sin() + 0.3 * torch.rand(count, side, side, generator=chance))[:, None], labels


def tried(images, labels, epsilon, units=None):
    classes = int(labels.max()) + 1
    preset = Preset(lambda setup: classifier_rounds(setup, 1), "")
    recipe, _ = resolve("own", preset, 32, None, 0, classes=classes, channels=1)
    feature_map = FeatureMap(recipe, classes, Compute(torch.device("cpu")))
    blank = Release(recipe, Guarantee(epsilon), tuple(map(str, range(classes))), {})
    units = torch.ones(len(labels)) if units is None else units
    return try_classifier(feature_map, blank, feature_map.signals(images, [WAVELETS]), labels, units)


@pytest.fixture(scope="module")
def release():
    return tried(*stripes(400, 4, 0), epsilon=1, units=torch.full((400,), 5.0))


@pytest.mark.parametrize(
    ("channels", "width", "expected"), [(1, 1360, [1.5222, -0.6794, 1.1523]), (3, 1488, [1.2446, 3.4318, 1.7357])]
)
def test_the_wavelets_that_stored_releases_name_never_change(channels, width, expected):
    steps = torch.arange(channels * 32 * 32, dtype=torch.float64)
    rows = Scattering(channels)((steps.square() % 251 / 250).view(1, channels, 32, 32))
    probes = (torch.arange(width) * torch.tensor([[0.0], [1.0], [2.5]])).cos()
    assert (probes @ rows[0]).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("side", [1, 7, 32, 50])
def test_wavelets_have_finite_gradients_at_any_size_even_on_flat_images(side):
    images = torch.stack([torch.zeros(3, side, side), torch.rand(3, side, side)]).requires_grad_()
    rows = Scattering(3)(images)
    rows.square().sum().backward()
    assert images.grad.isfinite().all() and images.grad[1].abs().sum() > 0
    torch.testing.assert_close(rows[1:], Scattering(3)(images[1:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", [32, 64])
def test_it_learns_textures_at_epsilon_one(release, side):
    images, labels = stripes(100, 4, 1, side)
    assert (Classifier.from_release(release)(images).argmax(1) == labels).float().mean() > 0.9


def test_its_config_and_state_restore_it(release):
    classifier, images = Classifier.from_release(release), stripes(4, 4, 1)[0].requires_grad_()
    copy = Classifier(classifier.config)
    copy.load_state_dict(classifier.state_dict())
    assert torch.equal(copy(images), classifier(images))
    torch.testing.assert_close(copy.features(images).norm(dim=1), torch.ones(4))
    assert torch.autograd.grad(copy(images)[:, 0].sum(), images)[0].abs().sum() > 0


@pytest.mark.parametrize(("units", "epsilon"), [(1e-6, 0.1), (1e5, 10)])
def test_the_step_size_holds_from_pure_noise_to_millions(units, epsilon):
    images, labels = stripes(120, 12, 0)
    logits = Classifier.from_release(tried(images, labels, epsilon, torch.full((120,), units)))(images)
    assert logits.isfinite().all()
    assert F.cross_entropy(logits, labels) < 0.3 if units > 1 else logits.abs().max() < 20


def test_uneven_classes_set_the_prior_and_balanced_drops_it():
    images, labels = stripes(200, 2, 0)
    release = tried(images, labels, 3, torch.where(labels == 0, 50.0, 2.5))
    usual, balanced = Classifier.from_release(release), Classifier.from_release(release, balanced=True)
    assert 2 < usual.prior[0] - usual.prior[1] < 3.3
    torch.testing.assert_close(usual(images) - usual.prior, balanced(images))
    assert (usual(images).argmax(1) == labels).float().mean() > 0.95


def test_recall_intervals_cover_the_truth_and_are_narrow(release):
    exact = torch.tensor([[1800.0, 100, 100, 0], [500, 500, 0, 0], [0, 0, 3000, 0], [3, 3, 3, 1]]).double()
    truth, chance, covered = exact.diagonal() / exact.sum(1), torch.Generator().manual_seed(0), 0
    for _ in range(100):
        sums = {
            view: t * release.recipe.view(view).scale + release.noise_std * torch.randn(t.shape, generator=chance)
            for view, t in ((CONFUSION, exact), ("count", exact.sum(1, keepdim=True)))
        }
        found = list(class_recall(replace(release, sums=sums)).values())
        covered += sum(row["low"] <= value <= row["high"] for row, value in zip(found, truth, strict=True))
        assert found[0]["high"] - found[0]["low"] < 0.15
    assert covered > 370


def test_a_dry_run_gives_a_verdict_for_each_class_and_epsilon(tmp_path):
    shards = make_shards(tmp_path / "shards", 90)
    red = embed(shards, epsilon=0.1, preset="images", size=8, dry_run=True)["classes"]["red"]
    assert red["units"] == 30 and red["signal_to_noise"] > 0 and red["verdict"] == red["by_epsilon"][0]["verdict"]
    assert [row["epsilon"] for row in red["by_epsilon"]] == [0.1, 0.3, 1, 3, 10]
    assert red["by_epsilon"][-1]["verdict"] == "good" and red["images_needed"] > 30
