from dataclasses import replace

import numpy as np
import pytest
import torch

from vpntk_dist import audit
from vpntk_dist.commands.checks.audit import epsilon_lower_bound
from vpntk_dist.engine import job, views
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.reader import Reader
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.noise import add_noise

QUICK = {"preset": "painter", "size": 16, "extractor": "none", "trials": 1000}


def half_the_noise(patch):
    patch.setattr(job, "add_noise", lambda sums, std: add_noise(sums, std / 2))


def seeded_noise(patch):
    patch.setattr(job, "add_noise", lambda sums, std: sums + std * np.random.standard_normal(sums.shape))


def a_shard_read_twice(patch):
    """In a way that the pass's own counts miss."""
    read = Reader.read

    def twice(self, blocks, names):
        for block, batches in read(self, blocks, names):
            yield block, [copy for b in batches for copy in [b, replace(b, count=0)][: 1 + (block == 0)]]

    patch.setattr(Reader, "read", twice)


def no_normalisation(patch):
    def sums(self, rows, target):
        return rows.new_zeros(target.count, self.dim).index_add(0, target.groups, rows * target.weights[:, None])

    patch.setattr(views.Mean, "sums", sums)


def batch_statistics(patch):
    signals = FeatureMap.signals
    patch.setattr(FeatureMap, "signals", lambda self, x, names: signals(self, x - x.mean(0) + 0.5, names))


def a_round_drawn_twice(patch):
    """The first result is thrown away, so that the release itself looks right."""
    release_round = job.Job.release_round

    def twice(self, round, sums):
        if round == 1:
            add_noise(next(iter(sums.values())).numpy(), self.guarantee.noise_std)
        release_round(self, round, sums)

    patch.setattr(job.Job, "release_round", twice)


def a_resumed_run_draws_again(patch):
    patch.setattr(job.Job, "paid", lambda *_: None)


def an_understated_sensitivity(patch):
    patch.setattr(views.Mean, "sensitivity", lambda self, adjacency: 0.5)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (half_the_noise, "the noise is as calibrated"),
        (seeded_noise, "the noise does not repeat"),
        (a_shard_read_twice, "one unit adds a norm of at most 1"),
        (no_normalisation, "one unit adds a norm of at most 1"),
        (a_round_drawn_twice, "no round is drawn twice"),
        (a_resumed_run_draws_again, "no round is drawn twice"),
        (an_understated_sensitivity, "each view keeps to its sensitivity"),
        (batch_statistics, "no unit affects another"),
    ],
)
def test_each_planted_fault_is_caught(fault, check, monkeypatch):
    fault(monkeypatch)
    result = audit(**QUICK)
    assert not result["passed"] and not result["checks"][check]


@pytest.mark.parametrize("terms", [{"preset": "images", "size": 8}, {"unit": "person", "adjacency": "add-remove"}])
def test_the_real_pipeline_passes(terms, extractor):
    result = audit(**QUICK | {"extractor": extractor, "confidence": 1 - 1e-6} | terms)
    assert result["passed"], result
    assert result["sensitivity"] / 2 < result["largest_change"] <= result["sensitivity"]


def test_the_attack_finds_missing_noise_and_accuses_no_correct_release():
    guarantee = Guarantee(1)
    first, second = torch.randn(2, 200_000, generator=torch.Generator().manual_seed(0)) * guarantee.noise_std
    assert 0.3 < epsilon_lower_bound(first, second + 2, guarantee, 0.95) < 1
    assert epsilon_lower_bound(first / 2, second / 2 + 2, guarantee, 0.95) > 1
    assert epsilon_lower_bound(first, second, guarantee, 0.95) == 0
