"""`audit`: test the guarantee from outside, on made-up data. It can show a fault, but not prove there is none."""

from vpntk_dist.privacy.register import public_data
from vpntk_dist.embedding.rounds import exact_rounds
import math
import random
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from itertools import combinations, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import beta
from torch import Tensor

from vpntk_dist.api import command
from vpntk_dist.api.audit import AuditResult, AuditSettings
from vpntk_dist.checks import neighbours
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.embedding.embed import embed
from vpntk_dist.embedding.feature_map import Compute, FeatureMap
from vpntk_dist.embedding.private_pass import sum_round
from vpntk_dist.embedding.reader import Reader
from vpntk_dist.embedding.release import Release
from vpntk_dist.embedding.weights import save_random_extractor
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee
from vpntk_shards import open_shards

_BATCH, _PERSON_IMAGES = 16, 4
#: Allowances for rounding: in the sums, and in an extractor that meets an image at another place in its batch.
_SUMMING, _MOVING = 1e-4, 2e-2
#: A correct run strays this many standard errors about once in 10⁹ times.
_ALARM = 6


@command(AuditSettings)
def audit(settings: AuditSettings) -> AuditResult:
    """Pack and embed neighbouring data sets, and measure what the guarantee rests on. `passed` is the verdict."""
    guarantee, size, trials, confidence = settings.guarantee(), settings.size, settings.trials, settings.confidence
    epsilon, unit, adjacency, extractor = guarantee.epsilon, guarantee.unit, guarantee.adjacency, settings.extractor
    preset, seed, backend, precision = settings.preset, settings.seed, settings.backend, settings.precision
    each = _PERSON_IMAGES if unit == "person" else 1
    crowd, ranks = neighbours.crowd(size, each), Ranks.alone()
    with tempfile.TemporaryDirectory() as scratch, public_data():
        folders = (Path(scratch) / str(number) for number in count())
        extractor = extractor or save_random_extractor(next(folders))
        options = {"preset": preset, "size": size, "extractor": extractor, "seed": seed, **asdict(guarantee)}
        base = neighbours.packed(crowd, next(folders))

        def release() -> Release:
            return _released(base, next(folders), backend=backend, precision=precision, batch_size=_BATCH, **options)

        first = release()
        feature_map = FeatureMap(first.recipe, 2, Compute(ranks.device, backend, precision), extractor)

        def exact(shards: Path, centred_by: Release) -> Tensor:
            feature_map.adapt_all(centred_by)
            return _flat(exact_rounds(Reader(open_shards(shards), feature_map, _BATCH, 0), unit, ranks))

        def noise_of(made: Release) -> Tensor:
            return _flat(made.sums) - exact(base, made)

        noises = [noise_of(first), noise_of(release())]
        noises += [noise_of(release()) for _ in range(math.ceil(2 * trials / len(noises[0])) - 2)]
        without, changes, leaks = exact(base, first), [], []
        for canary in neighbours.canaries(size, each).values():
            changes.append(exact(neighbours.packed([*crowd, canary], next(folders)), first) - without)
            leaks.append(float((changes[-1] - exact(neighbours.packed([canary], next(folders)), first)).norm()))

    added = max(float(change.norm()) for change in changes)
    largest = added if adjacency == "add-remove" else max(float((a - b).norm()) for a, b in combinations(changes, 2))
    noise = torch.cat(noises)
    measured, repeated = float(noise.square().mean().sqrt()), float(torch.cosine_similarity(noises[0], noises[1], 0))
    lower = epsilon_lower_bound(noise[:trials], noise[trials : 2 * trials] + largest, guarantee, confidence)
    checks = {
        "one unit adds a norm of at most 1": added <= 1 + _SUMMING,
        "no unit affects another": max(leaks) <= _MOVING,
        "the noise is as calibrated": abs(measured / guarantee.noise_std - 1) <= _ALARM / math.sqrt(2 * len(noise)),
        "the noise does not repeat": abs(repeated) <= _ALARM / math.sqrt(len(noises[0])),
        "the attack stays within ε": lower <= epsilon,
    }
    return AuditResult(
        {
            "passed": all(checks.values()),
            "checks": checks,
            **asdict(guarantee),
            "largest_contribution": added,
            "largest_change": largest,
            "sensitivity": SENSITIVITY[adjacency],
            "largest_effect_on_others": max(leaks),
            "measured_noise_std": measured,
            "noise_std": guarantee.noise_std,
            "correlation_between_releases": repeated,
            "epsilon_lower_bound": lower,
            "confidence": confidence,
            "trials": trials,
        }
    )


def epsilon_lower_bound(without: Tensor, with_unit: Tensor, guarantee: Guarantee, confidence: float) -> float:
    """From a threshold attack's hits and false alarms, by Clopper and Pearson. It assumes nothing of the noise's shape.

    The thresholds are fixed in advance, and share the chance of error.
    """
    thresholds: Sequence[float] = (np.arange(0, 4.1, 0.5) * guarantee.noise_std).tolist()
    error, bound = (1 - confidence) / (2 * len(thresholds)), 0.0
    for threshold in thresholds:
        hits, alarms = (int((scores > threshold).sum()) for scores in (with_unit, without))
        if hits and alarms < len(without):
            least = beta.ppf(error, hits, len(with_unit) - hits + 1) - guarantee.delta
            most = beta.isf(error, alarms + 1, len(without) - alarms)
            bound = max(bound, math.log(max(least / most, 1)))
    return bound


def _released(shards: Path, out: Path, **options: Any) -> Release:
    """Each release starts from the same global seeds, so that noise which was drawn from them repeats."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                reseed(0)
            embed(shards, out, workers=0, **options)
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
    return Release.load(out)


def _flat(sums: dict[str, Tensor]) -> Tensor:
    return torch.cat([sums[name].flatten() for name in sorted(sums)])
