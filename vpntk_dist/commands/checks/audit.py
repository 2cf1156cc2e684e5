"""`audit`: test the guarantee from outside. It can show a fault, but not prove that there is none."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations, count
from pathlib import Path

import numpy as np
import torch
from scipy.stats import beta
from torch import Tensor

from vpntk_dist.commands import command
from vpntk_dist.commands.checks import neighbours
from vpntk_dist.commands.checks.members import require_members
from vpntk_dist.commands.checks.neighbours import Unit, Watched, watched_release
from vpntk_dist.commands.checks.settings import AuditResult, AuditSettings
from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import require_new, write_bytes
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import open_feature_map
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.rounds import exact_rounds
from vpntk_dist.engine.weights import save_random_extractor
from vpntk_dist.evaluation.evidence import evidence_html, gather_evidence
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee
from vpntk_dist.privacy.register import public_data
from vpntk_dist.release.recipe import COUNT
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards

_BATCH = 16
_PERSON_IMAGES = 4
#: The second population: its classes, its canaries, and its largest and smallest class in units of the noise.
_MANY_CLASSES = 12
_FEW_CANARIES = ("white", "black", "in several classes")
_UNEVEN_COUNTS = (2000, 20)
#: The allowance for rounding in the sums.
_SUMMING = 1e-4
#: That for an extractor that meets an image at another place in its batch.
_MOVING = 2e-2
#: How far a view's noise may lie from the numbers that were drawn for it, in units of its deviation.
_NOISE_ERROR = 0.05
#: A correct run strays this many standard errors about once in 10⁹ times.
_ALARM = 6
#: Of the threshold attack, in units of the noise.
_THRESHOLDS = np.arange(0, 4.1, 0.5)


@command(AuditSettings)
def audit(settings: AuditSettings) -> AuditResult:
    """Attack a release with the images that it was made from, or else test the code on made-up data sets.

    `passed` is the verdict. Neither spends any privacy.
    """
    return _audit_code(settings) if settings.release is None else _audit_release(settings)


def _audit_release(settings: AuditSettings) -> AuditResult:
    page = _page(settings)
    record = Release.load(str(settings.release)).record
    require_members(record, open_shards(str(settings.members)), settings.ledger)
    found = gather_evidence(
        str(settings.release),
        str(settings.members),
        settings.others,
        settings.synthetic,
        extractor=settings.extractor,
        cache=settings.cache,
        compute=Compute(Ranks.alone().device, settings.backend, settings.precision),
        candidates=settings.candidates,
    )
    write_bytes(page, evidence_html(found, whole_page=True).encode(), mode=0o600)
    for part in (found["nearest"] or {}).values():
        if isinstance(part, dict):
            del part["closest"]  # The pictures are for the page.
    return AuditResult(found, report=str(page))


def _page(settings: AuditSettings) -> Path:
    """By default it lies beside the members, which are as private as it is."""
    if settings.out is not None:
        page = Path(settings.out)
    elif "://" in str(settings.members):
        raise UserError("The members are in an object store. Say where the private page goes with --out FILE.html.")
    else:
        members = Path(str(settings.members)).resolve()
        pages = (members.with_name(f"{members.name}-audit-{number}.html") for number in count(1))
        page = next(page for page in pages if not page.exists())
    if page.is_dir():
        raise UserError(f"{page} is a folder, and the audit writes one page. Give a new file as --out.")
    require_new(page)
    return page


@dataclass(frozen=True)
class _Population:
    """One kind of data set."""

    crowd: list[Unit]
    canaries: list[Unit]
    classes: int
    grey: bool


@dataclass
class _Findings:
    """Over all releases and populations."""

    #: The views whose noise was not what was drawn for them.
    badly_noised: set[str] = field(default_factory=set)
    #: Whether each number got exactly one draw, and each round one permit.
    drawn_once: bool = True
    #: The views that moved further than they say that they can.
    oversensitive: set[str] = field(default_factory=set)
    #: The most that one unit may add, and that one did add.
    largest_norm: float = 0.0
    largest_contribution: float = 0.0
    largest_change: float = 0.0
    #: How far a unit's change to a crowd was from what it adds when it is alone.
    largest_effect_on_others: float = 0.0


class _Trial:
    """Packs and embeds made-up data sets with the code that real releases use."""

    def __init__(self, settings: AuditSettings, folders: Iterator[Path]) -> None:
        self.found = _Findings()
        self._folders = folders
        self._guarantee = settings.guarantee()
        self._compute = Compute(Ranks.alone().device, settings.backend, settings.precision)
        self._extractor = settings.extractor or save_random_extractor(next(folders))
        fixed = {"extractor": self._extractor, "unit": self._guarantee.unit, "batch_size": _BATCH, "workers": 0}
        self._options = EmbedOptions.among(settings.keywords() | fixed)

    def release(self, population: _Population, interrupt: bool = False) -> tuple[Release, Tensor]:
        """A release of the crowd, and its noise."""
        shards = self._packed(population.crowd, population)
        watched = watched_release(shards, next(self._folders), self._options, interrupt)
        release = watched.release
        (exact,) = self._exact(release, [shards])
        noise = _minus(release.sums, exact)
        numbers = sum(draw.size for draw in watched.draws)
        self.found.drawn_once &= numbers == len(_flat(noise)) and watched.permits == len(release.recipe.rounds)
        self.found.badly_noised |= {name for name in noise if not _was_drawn(noise[name], watched)}
        return release, _flat(noise)

    def move(self, population: _Population, release: Release) -> None:
        """Add each canary to the crowd, under the views that follow from a release."""
        found = self.found
        adjacency = self._guarantee.adjacency
        crowd = population.crowd
        canaries = population.canaries
        sets = [crowd, *([*crowd, canary] for canary in canaries), *([canary] for canary in canaries)]
        without, *sums = self._exact(release, [self._packed(units, population) for units in sets])
        changes = [_minus(among, without) for among in sums[: len(canaries)]]
        for change, alone in zip(changes, sums[len(canaries) :], strict=True):
            effect = float(_flat(_minus(change, alone)).norm())
            found.largest_effect_on_others = max(found.largest_effect_on_others, effect)
        for name, view in open_feature_map(release, self._compute, self._extractor).views.items():
            stated = view.spec.scale * view.sensitivity(adjacency)
            if _movement([change[name] for change in changes], adjacency) > stated * (1 + _MOVING):
                found.oversensitive.add(name)
        moves = [_flat(change) for change in changes]
        found.largest_norm = max(found.largest_norm, release.recipe.largest_norm)
        found.largest_contribution = max(found.largest_contribution, _movement(moves, "add-remove"))
        found.largest_change = max(found.largest_change, _movement(moves, adjacency))

    def _packed(self, units: list[Unit], population: _Population) -> Path:
        return neighbours.packed(units, next(self._folders), population.classes, population.grey)

    def _exact(self, release: Release, packings: Sequence[Path]) -> list[Tensors]:
        feature_map = open_feature_map(release, self._compute, self._extractor)
        readers = (Reader(open_shards(shards), feature_map, _BATCH, 0) for shards in packings)
        return [exact_rounds(reader, self._guarantee.unit, Ranks.alone()) for reader in readers]


def _audit_code(settings: AuditSettings) -> AuditResult:
    guarantee = settings.guarantee()
    trials = settings.trials
    images_each = _PERSON_IMAGES if guarantee.unit == "person" else 1
    size = settings.size
    canaries = neighbours.canaries(size, images_each)
    colour = _Population(neighbours.crowd(size, images_each), list(canaries.values()), classes=2, grey=False)
    canaries = neighbours.canaries(size, images_each, _MANY_CLASSES)
    few = [canaries[name] for name in _FEW_CANARIES]
    grey = _Population(neighbours.crowd(size, images_each, _MANY_CLASSES), few, _MANY_CLASSES, grey=True)
    with tempfile.TemporaryDirectory() as scratch, public_data():
        trial = _Trial(settings, (Path(scratch) / str(number) for number in count()))
        release, noise = trial.release(colour, interrupt=True)
        trial.move(colour, release)
        noises = [noise]
        while len(noises) < 2 or len(noises) * len(noise) < 2 * trials:
            noises.append(trial.release(colour)[1])
        trial.move(grey, _uneven(trial.release(grey)[0]))
    found = trial.found
    pooled = torch.cat(noises)
    measured = float(pooled.square().mean().sqrt())
    repeated = float(torch.cosine_similarity(noises[0], noises[1], 0))
    with_unit = pooled[trials : 2 * trials] + found.largest_change
    lower = epsilon_lower_bound(pooled[:trials], with_unit, guarantee, settings.confidence)
    bound = found.largest_norm
    checks = {
        f"one unit adds a norm of at most {bound:.3g}": found.largest_contribution <= bound + _SUMMING,
        "each view keeps to its sensitivity": not found.oversensitive,
        "no unit affects another": found.largest_effect_on_others <= _MOVING,
        "the noise is as calibrated": abs(measured / guarantee.noise_std - 1) <= _ALARM / math.sqrt(2 * len(pooled)),
        "each view has its noise": not found.badly_noised,
        "the noise does not repeat": abs(repeated) <= _ALARM / math.sqrt(len(noise)),
        "no round is drawn twice": found.drawn_once,
        "the attack stays within ε": lower <= guarantee.epsilon,
    }
    return AuditResult(
        passed=all(checks.values()),
        checks=checks,
        faulty_views=sorted(found.badly_noised | found.oversensitive),
        **asdict(guarantee),
        rounds=len(release.recipe.rounds),
        largest_contribution=found.largest_contribution,
        largest_change=found.largest_change,
        sensitivity=SENSITIVITY[guarantee.adjacency],
        largest_effect_on_others=found.largest_effect_on_others,
        measured_noise_std=measured,
        noise_std=guarantee.noise_std,
        correlation_between_releases=repeated,
        epsilon_lower_bound=lower,
        confidence=settings.confidence,
        trials=trials,
    )


def epsilon_lower_bound(without: Tensor, with_unit: Tensor, guarantee: Guarantee, confidence: float) -> float:
    """From a threshold attack's hits and false alarms, by Clopper and Pearson. It assumes nothing of the noise's shape.

    The thresholds are fixed in advance, and share the chance of error.
    """
    error = (1 - confidence) / (2 * len(_THRESHOLDS))
    bound = 0.0
    for threshold in (_THRESHOLDS * guarantee.noise_std).tolist():
        hits = int((with_unit > threshold).sum())
        alarms = int((without > threshold).sum())
        if hits and alarms < len(without):
            least = beta.ppf(error, hits, len(with_unit) - hits + 1) - guarantee.delta
            most = beta.isf(error, alarms + 1, len(without) - alarms)
            bound = max(bound, math.log(max(least / most, 1)))
    return bound


def _was_drawn(noise: Tensor, watched: Watched) -> bool:
    """Whether one view's noise is a draw from the secret generator, at the full deviation.

    No statistic could say so of a view that has two numbers.
    """
    noise_std = watched.release.noise_std
    draws = (torch.from_numpy(draw) for draw in watched.draws if draw.shape == noise.shape)
    errors = ((noise - noise_std * draw).square().mean().sqrt() for draw in draws)
    return any(error <= _NOISE_ERROR * noise_std + _SUMMING for error in errors)


def _uneven(release: Release) -> Release:
    """As if the classes were large and of very different sizes, so that later views weigh them differently."""
    counts = torch.from_numpy(np.geomspace(*_UNEVEN_COUNTS, len(release.classes))) * release.noise_std
    sums = release.sums | {COUNT: counts[:, None] * release.recipe.view(COUNT).scale}
    return replace(release, sums=sums, memo={})


def _movement(changes: list[Tensor], adjacency: str) -> float:
    """The furthest that adding one of these units moves the sums, or that swapping two of them does."""
    moves = changes if adjacency == "add-remove" else [a - b for a, b in combinations(changes, 2)]
    return max(float(move.norm()) for move in moves)


def _minus(sums: Tensors, others: Tensors) -> Tensors:
    return {name: sums[name] - others[name] for name in others}


def _flat(sums: Tensors) -> Tensor:
    return torch.cat([sums[name].flatten() for name in sorted(sums)])
