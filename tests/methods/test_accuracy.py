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


def released(digits, folder, preset, epsilon, extractor="none"):
    with public_data():
        embed(digits, folder / "release", epsilon=epsilon, preset=preset, size=SIDE, extractor=extractor, workers=0)
    return folder / "release"


@torch.no_grad()
def score_of_classifier(release):
    images = torch.from_numpy(IMAGES[IS_TEST]).permute(0, 3, 1, 2) / 255
    votes = Classifier.from_release(Release.load(release))(images).argmax(1)
    return np.mean(votes.numpy() == DIGITS.target[IS_TEST])


def score_of_samples(release, count=250, extractor=None, **options):
    """That of a logistic regression on their pixels."""
    fit(release, release.parent / "model", extractor=extractor, **options)
    sample(release.parent / "model", release.parent / "synthetic", count=count, extractor=extractor)
    samples = list(open_shards(release.parent / "synthetic").read(0))
    pixels = np.stack([decode_square(found.data, SIDE)[..., 0].flatten() for found in samples]) / 255
    judge = LogisticRegression(C=0.3, max_iter=300).fit(pixels, [found.label for found in samples])
    return judge.score(IMAGES[IS_TEST].reshape(-1, SIDE**2) / 255, DIGITS.target[IS_TEST])


def test_images_keeps_its_floors(digits, tmp_path):
    """The classifier scores 0.95 to 0.98, or 0.74 to 0.78 with a share of 0.05. The samples score 0.82 to 0.90."""
    release = released(digits, tmp_path, "images", epsilon=3)
    assert score_of_classifier(release) > 0.89
    assert score_of_samples(release, steps=2) > 0.65


def test_vpntk_keeps_its_floor(digits, extractor, tmp_path):
    """With an extractor of random weights, the samples score 0.90 to 0.92."""
    release = released(digits, tmp_path, "vpntk", epsilon=10, extractor=extractor)
    assert score_of_samples(release, count=80, extractor=extractor) > 0.75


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
