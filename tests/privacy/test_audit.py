from dataclasses import replace

import numpy as np
import pytest
import torch

from vpntk_dist import audit
from vpntk_dist.commands.checks import neighbours
from vpntk_dist.commands.checks.audit import epsilon_lower_bound
from vpntk_dist.engine import views
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing import job, presets
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.noise import add_noise
from vpntk_dist.release.recipe import Preset, ViewSpec

QUICK = {"preset": "two-rounds", "size": 16, "extractor": "none", "trials": 1000}
TWO_ROUNDS = [[ViewSpec("first", "mean", 1)], [ViewSpec("second", "mean", 1, centre="first")]]


@pytest.fixture
def two_rounds(monkeypatch):
    """A preset of few numbers, and only the canaries that the planted faults need."""
    canaries = neighbours.canaries
    kept = ("white", "black", "in several classes")
    assert "two-rounds" in presets.PRESETS.names()
    monkeypatch.setitem(presets.PRESETS.entries, "two-rounds", Preset(lambda setup: TWO_ROUNDS, prompt="convnet"))
    monkeypatch.setattr(neighbours, "canaries", lambda *shape: {name: canaries(*shape)[name] for name in kept})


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
    patch.setattr("vpntk_dist.commands.embed.jobs_of", lambda *_: [])


def an_understated_sensitivity(patch):
    patch.setattr(views.Mean, "sensitivity", lambda self, adjacency: 0.5)


def half_the_noise_in_a_small_view(patch):
    patch.setattr(job, "add_noise", lambda sums, std: add_noise(sums, std / (2 if sums.shape[1] == 1 else 1)))


def no_noise_in_a_small_view(patch):
    patch.setattr(job, "add_noise", lambda sums, std: add_noise(sums, std) if sums.shape[1] > 1 else sums)


def too_long_where(patch, condition):
    sums = views.Mean.sums
    patch.setattr(views.Mean, "sums", lambda self, *given: sums(self, *given) * (1 + condition(self, given[1])))


def a_fault_in_grey(patch):
    too_long_where(patch, lambda view, target: view.shape[0] == 1)


def a_fault_with_many_classes(patch):
    too_long_where(patch, lambda view, target: target.count > 10)


def a_fault_with_classes_of_very_different_sizes(patch):
    adapt = views.Mean.adapt

    def weigh(self, earlier):
        adapt(self, earlier)
        counts = earlier.counts() if earlier.sums else torch.ones(1)
        self.is_uneven = bool(counts.max() > 50 * counts.min())

    patch.setattr(views.Mean, "adapt", weigh)
    too_long_where(patch, lambda view, target: view.is_uneven)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (half_the_noise, "the noise is as calibrated"),
        (no_noise_in_a_small_view, "each view has its noise"),
        (half_the_noise_in_a_small_view, "each view has its noise"),
        (a_fault_in_grey, "one unit adds a norm of at most 1"),
        (a_fault_with_many_classes, "one unit adds a norm of at most 1"),
        (a_fault_with_classes_of_very_different_sizes, "one unit adds a norm of at most 1"),
        (seeded_noise, "the noise does not repeat"),
        (a_shard_read_twice, "one unit adds a norm of at most 1"),
        (no_normalisation, "one unit adds a norm of at most 1"),
        (a_round_drawn_twice, "no round is drawn twice"),
        (a_resumed_run_draws_again, "no round is drawn twice"),
        (an_understated_sensitivity, "each view keeps to its sensitivity"),
        (batch_statistics, "no unit affects another"),
    ],
)
def test_each_planted_fault_is_caught(fault, check, two_rounds, monkeypatch):
    fault(monkeypatch)
    result = audit(**QUICK)
    assert not result["passed"] and not result["checks"][check]


def test_a_person_who_is_weighed_class_by_class_is_caught(two_rounds, monkeypatch):
    pack = neighbours.pack

    def by_class(images, out, labels, **options):
        head, *rows = labels.read_text().splitlines()
        labels.write_text("\n".join([head, *(row + row.split(",")[1] for row in rows)]))
        pack(images, out, labels=labels, **options)

    terms = QUICK | {"unit": "person", "adjacency": "add-remove", "confidence": 1 - 1e-6}
    assert audit(**terms).passed
    monkeypatch.setattr(neighbours, "pack", by_class)
    assert not audit(**terms).checks["one unit adds a norm of at most 1"]


def test_the_real_pipeline_passes():
    result = audit(**QUICK | {"preset": "images", "size": 8, "confidence": 1 - 1e-6})
    assert result["passed"], result
    assert result["sensitivity"] / 2 < result["largest_change"] <= result["sensitivity"]


def test_the_attack_finds_missing_noise_and_accuses_no_correct_release():
    guarantee = Guarantee(1)
    first, second = torch.randn(2, 200_000, generator=torch.Generator().manual_seed(0)) * guarantee.noise_std
    assert 0.3 < epsilon_lower_bound(first, second + 2, guarantee, 0.95) < 1
    assert epsilon_lower_bound(first / 2, second / 2 + 2, guarantee, 0.95) > 1
    assert epsilon_lower_bound(first, second, guarantee, 0.95) == 0
