"""Each preset that makes images must keep a floor of accuracy at a realistic noise, on scikit-learn's digits.

The noise cannot be seeded, so each floor lies far below the mean of its scores.
"""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from vpntk_dist import embed, fit, sample
from vpntk_dist.classifier.model import Classifier
from vpntk_dist.methods.vpntk.canvas import Canvas
from vpntk_dist.privacy.register import public_data
from vpntk_dist.release.release import Release
from vpntk_shards import decode_square, open_shards, write_shards

SIDE = 8
DIGITS = load_digits()
IMAGES = (DIGITS.images * 255 / 16).round().astype(np.uint8)[..., None]
IS_TEST = np.arange(len(IMAGES)) % 4 == 0
#: The rivals' generator learns from scratch. This is a twelfth of its usual work.
BRIEF = {"steps": 100, "lr": 0.01, "batch_size": 40}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    rows = zip(IMAGES[~IS_TEST], DIGITS.target[~IS_TEST].tolist(), strict=True)
    write_shards(rows, folder, list("0123456789"), grey=True)
    return folder


def released(digits, folder, preset, epsilon):
    with public_data():
        embed(digits, folder / "release", epsilon=epsilon, preset=preset, size=SIDE, extractor="none", workers=0)
    return folder / "release"


@torch.no_grad()
def score_of_classifier(release):
    images = torch.from_numpy(IMAGES[IS_TEST]).permute(0, 3, 1, 2) / 255
    votes = Classifier.from_release(Release.load(release))(images).argmax(1)
    return np.mean(votes.numpy() == DIGITS.target[IS_TEST])


def score_of_samples(release, **options):
    """That of a logistic regression on their pixels."""
    fit(release, release.parent / "model", **options)
    sample(release.parent / "model", release.parent / "synthetic", count=250)
    samples = list(open_shards(release.parent / "synthetic").read(0))
    pixels = np.stack([decode_square(found.data, SIDE)[..., 0].flatten() for found in samples]) / 255
    judge = LogisticRegression(C=0.3, max_iter=300).fit(pixels, [found.label for found in samples])
    return judge.score(IMAGES[IS_TEST].reshape(-1, SIDE**2) / 255, DIGITS.target[IS_TEST])


def test_images_keeps_its_floors(digits, tmp_path):
    """The classifier scores 0.95 to 0.98, or 0.74 to 0.78 with a share of 0.05. The samples score 0.82 to 0.90."""
    release = released(digits, tmp_path, "images", epsilon=3)
    assert score_of_classifier(release) > 0.89
    assert score_of_samples(release, steps=2) > 0.65


def stripes(count, side=64):
    """Class 0 slants one way, and class 1 the other. They are too fine for the starting images to hold."""
    rng = np.random.default_rng(0)
    rows, columns = np.indices((side, side))
    for number in range(count):
        places = rows + (1 - 2 * (number % 2)) * columns
        waves = np.sin(places * rng.uniform(1.8, 2.1) + rng.uniform(0, 2 * np.pi))
        yield (128 + 60 * waves + rng.normal(0, 15, waves.shape)).clip(0, 255).astype(np.uint8)[..., None], number % 2


def score_of_slants(model, out):
    """The mean logarithm of how much rougher an image is across its class's stripes than along them."""
    sample(model, out, count=16, effort=2)
    rows = open_shards(out).read(0)
    x = np.stack([decode_square(row.data, 64)[..., 0] for row in rows]).astype(float)
    falling, rising = x[:, 1:, 1:] - x[:, :-1, :-1], x[:, 1:, :-1] - x[:, :-1, 1:]
    slants = np.log(rising.var((1, 2)) / falling.var((1, 2)))
    return np.mean(slants * [2 * row.label - 1 for row in rows])


def test_vpntk_keeps_a_floor_that_it_misses_without_its_descent(extractor, tmp_path, monkeypatch):
    """Ten releases scored 0.19 to 0.24 with the descent, and 0.01 to 0.04 without."""
    monkeypatch.setattr("vpntk_dist.methods.vpntk.pixels.EXAMPLES", 64)
    (tmp_path / "shards").mkdir()
    write_shards(stripes(500), tmp_path / "shards", ["rising", "falling"], grey=True)
    with public_data():
        embed(tmp_path / "shards", tmp_path / "release", epsilon=30, size=64, extractor=extractor, workers=0)
    fit(tmp_path / "release", tmp_path / "model")
    assert score_of_slants(tmp_path / "model", tmp_path / "descended") > 0.1
    monkeypatch.setattr(Canvas, "step", lambda self: None)
    assert score_of_slants(tmp_path / "model", tmp_path / "started") < 0.1


@pytest.mark.parametrize(
    ("preset", "epsilon", "options", "floor"),
    [  # With the range of five runs. Chance is 0.1.
        ("dp-ntk", 10, BRIEF, 0.35),  # 0.58 to 0.66
        ("dp-merf", 10, BRIEF, 0.6),  # 0.79 to 0.83
        ("dp-hp", 10, BRIEF, 0.18),  # 0.40 to 0.58
        ("pearl", 10, BRIEF, 0.6),  # 0.77 to 0.82
    ],
)
def test_a_preset_keeps_its_floor(preset, epsilon, options, floor, digits, tmp_path):
    assert score_of_samples(released(digits, tmp_path, preset, epsilon), **options) > floor
