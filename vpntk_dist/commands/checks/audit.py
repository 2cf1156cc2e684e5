"""`audit`: test the guarantee from outside, on made-up data. It can show a fault, but not prove there is none."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, count
from pathlib import Path

import numpy as np
import torch
from scipy.stats import beta
from torch import Tensor

from vpntk_dist.commands import command
from vpntk_dist.commands.checks import neighbours
from vpntk_dist.commands.checks.settings import AuditResult, AuditSettings
from vpntk_dist.commands.checks.watching import watched_release
from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.reader import Reader
from vpntk_dist.engine.rounds import exact_rounds
from vpntk_dist.engine.weights import save_random_extractor
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee
from vpntk_dist.privacy.register import public_data
from vpntk_shards import open_shards

_BATCH, _PERSON_IMAGES = 16, 4
#: Allowances for rounding: in the sums, and in an extractor that meets an image at another place in its batch.
_SUMMING, _MOVING = 1e-4, 2e-2
#: A correct run strays this many standard errors about once in 10⁹ times.
_ALARM = 6


@dataclass(frozen=True)
class _Evidence:
    feature_map: FeatureMap
    #: The noise of each release, and whether each number of each got exactly one draw.
    noises: list[Tensor]
    drawn_once: bool
    #: What each extreme unit changes, and how far that is from what it adds when it is alone.
    changes: list[Tensors]
    leaks: list[float]


@command(AuditSettings)
def audit(settings: AuditSettings) -> AuditResult:
    """Pack and embed neighbouring data sets, and measure what the guarantee rests on. `passed` is the verdict."""
    guarantee, trials = settings.guarantee(), settings.trials
    with tempfile.TemporaryDirectory() as scratch, public_data():
        found = _gather(settings, (Path(scratch) / str(number) for number in count()))
    changes, (first, second, *_) = [_flat(change) for change in found.changes], found.noises
    added, largest = _movement(changes, "add-remove"), _movement(changes, guarantee.adjacency)
    stated = all(
        _movement([change[name] for change in found.changes], guarantee.adjacency)
        <= view.spec.scale * view.sensitivity(guarantee.adjacency) * (1 + _MOVING)
        for name, view in found.feature_map.views.items()
    )
    noise = torch.cat(found.noises)
    measured, repeated = float(noise.square().mean().sqrt()), float(torch.cosine_similarity(first, second, 0))
    lower = epsilon_lower_bound(noise[:trials], noise[trials : 2 * trials] + largest, guarantee, settings.confidence)
    bound = found.feature_map.recipe.largest_norm
    checks = {
        f"one unit adds a norm of at most {bound:.3g}": added <= bound + _SUMMING,
        "each view keeps to its sensitivity": stated,
        "no unit affects another": max(found.leaks) <= _MOVING,
        "the noise is as calibrated": abs(measured / guarantee.noise_std - 1) <= _ALARM / math.sqrt(2 * len(noise)),
        "the noise does not repeat": abs(repeated) <= _ALARM / math.sqrt(len(first)),
        "no round is drawn twice": found.drawn_once,
        "the attack stays within ε": lower <= guarantee.epsilon,
    }
    return AuditResult(
        passed=all(checks.values()),
        checks=checks,
        **asdict(guarantee),
        rounds=len(found.feature_map.recipe.rounds),
        largest_contribution=added,
        largest_change=largest,
        sensitivity=SENSITIVITY[guarantee.adjacency],
        largest_effect_on_others=max(found.leaks),
        measured_noise_std=measured,
        noise_std=guarantee.noise_std,
        correlation_between_releases=repeated,
        epsilon_lower_bound=lower,
        confidence=settings.confidence,
        trials=trials,
    )


def _gather(settings: AuditSettings, folders: Iterator[Path]) -> _Evidence:
    unit, ranks = settings.guarantee().unit, Ranks.alone()
    each = _PERSON_IMAGES if unit == "person" else 1
    crowd, extractor = neighbours.crowd(settings.size, each), settings.extractor or save_random_extractor(next(folders))
    options = EmbedOptions.among(
        settings.keywords() | {"extractor": extractor, "unit": unit, "batch_size": _BATCH, "workers": 0}
    )
    base = neighbours.packed(crowd, next(folders))
    release, drawn_once = watched_release(base, next(folders), options, interrupt=True)
    feature_map = FeatureMap(release.recipe, 2, Compute(ranks.device, settings.backend, settings.precision), extractor)

    def exact(shards: Path) -> Tensors:
        return exact_rounds(Reader(open_shards(shards), feature_map, _BATCH, 0), unit, ranks)

    feature_map.adapt_all(release)
    without, changes, leaks = exact(base), [], []
    for canary in neighbours.canaries(settings.size, each).values():
        among, alone = (exact(neighbours.packed(units, next(folders))) for units in ([*crowd, canary], [canary]))
        changes.append({name: among[name] - without[name] for name in without})
        leaks.append(float((_flat(changes[-1]) - _flat(alone)).norm()))
    noises = [_flat(release.sums) - _flat(without)]
    while len(noises) < 2 or len(noises) * len(noises[0]) < 2 * settings.trials:
        release, once = watched_release(base, next(folders), options)
        feature_map.adapt_all(release)
        noises.append(_flat(release.sums) - _flat(exact(base)))
        drawn_once &= once
    return _Evidence(feature_map, noises, drawn_once, changes, leaks)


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


def _movement(changes: list[Tensor], adjacency: str) -> float:
    """The furthest that adding one of these units moves the sums, or that swapping two of them does."""
    moves = changes if adjacency == "add-remove" else [a - b for a, b in combinations(changes, 2)]
    return max(float(move.norm()) for move in moves)


def _flat(sums: Tensors) -> Tensor:
    return torch.cat([sums[name].flatten() for name in sorted(sums)])
