"""A release, round by round. A round sees the noisy sums of those before it, and nothing else that is private."""

import math
import tempfile
from collections.abc import Collection
from pathlib import Path

import torch

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.job import Job
from vpntk_dist.engine.private_pass import sum_round
from vpntk_dist.engine.reader import Reader
from vpntk_dist.engine.signals import ancestry, load_signal
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee
from vpntk_dist.release.release import Release


def release_rounds(reader: Reader, release: Release, job: Job, cache: str | Path | None, ranks: Ranks) -> int | None:
    """Fill `release.sums`, going on after the rounds that the job has saved. Returns the count of unusable images."""
    feature_map, unreadable = reader.feature_map, None
    rounds = feature_map.recipe.rounds
    with ranks.progress("rounds", len(rounds), "round", even=False) as bar:
        for round in rounds:
            if round >= job.done:
                ranks.each(lambda: _prepare(reader, release, round, job, cache))  # noqa: B023
                exact = sum_round(reader, round, release.guarantee.unit, ranks, job.partials(round))
                ranks.main(lambda: job.release_round(round, exact.sums))  # noqa: B023
                unreadable = exact.unreadable if unreadable is None else unreadable
            else:
                feature_map.adapt(release, round)
            if round < rounds[-1]:
                release.sums.update(ranks.main(lambda: job.released(round)))  # noqa: B023
            else:  # Only rank 0 needs the last round, which may be large.
                ranks.main(lambda: release.sums.update(job.released(round)))  # noqa: B023
            bar.update()
    return unreadable


def _prepare(reader: Reader, release: Release, round: int, job: Job, cache: str | Path | None) -> None:
    """Adapt the round's views, and choose what to keep for the rounds after it."""
    feature_map = reader.feature_map
    feature_map.adapt(release, round)
    job.folder.mkdir(0o700, parents=True, exist_ok=True)
    before = feature_map.needed_after(round - 1) if round else []
    names = {*before, *feature_map.needed_after(round)}
    reader.cache.drop_all_but(names)
    if cache is not None:
        reader.keep(_costly(feature_map, {*names, *signal_names(feature_map.recipe.views_of(round))}), Path(cache))
    fixed = {name for name in names if not feature_map.ready_from(name)}
    if round == job.done and round:  # A resumed run goes back to what the first round kept.
        fixed |= set(feature_map.needed_after(0))
    reader.keep(fixed, job.folder)
    # A signal that adapts belongs to one charge's noise.
    reader.keep(names - fixed, job.folder / job.charge, durable=False)


def _costly(feature_map: FeatureMap, names: Collection[str]) -> list[str]:
    """What `--cache` keeps of these signals and their ancestors."""
    declared = feature_map.recipe.signals
    costly = {POOLED, *(spec.name for spec in declared if load_signal(spec.kind).costly)}
    return [name for name in ancestry(names, declared) if name in costly and not feature_map.ready_from(name)]


def exact_rounds(reader: Reader, unit: str, ranks: Ranks) -> Tensors:
    """All rounds' sums with no noise, for a feature map that is already adapted. Only checks may call this."""
    feature_map = reader.feature_map
    sums: Tensors = {}
    with tempfile.TemporaryDirectory() as scratch:
        for round in feature_map.recipe.rounds:
            reader.keep(feature_map.needed_after(round), Path(scratch), durable=False)
            sums |= sum_round(reader, round, unit, ranks).sums
        reader.cache.drop_all_but([])
    return sums


def check_sensitivity(feature_map: FeatureMap, adjacency: str) -> None:
    """Refuse a recipe whose views, by their own account, can move further than the noise allows for."""
    moves = math.hypot(*(view.spec.scale * view.sensitivity(adjacency) for view in feature_map.views.values()))
    if not moves <= SENSITIVITY[adjacency] * (1 + 1e-12):
        raise UserError(
            f"Under --adjacency {adjacency}, the views of preset {feature_map.recipe.preset} can move by {moves:.4g}, "
            f"and the noise covers {SENSITIVITY[adjacency]:g}. Lower their gains."
        )


@torch.no_grad()
def rehearse(feature_map: FeatureMap, guarantee: Guarantee, classes: tuple[str, ...], rows: int = 2) -> Release:
    """Every round on made-up images, so that what can fail does so before the charge. The result means nothing."""
    recipe, device = feature_map.recipe, feature_map.compute.device
    release = Release(recipe, guarantee, classes, {}, pinned=feature_map.pinned())
    images = (seeds.uniform((2, 3, recipe.size, recipe.size), "rehearsal").to(device) + 1) / 2
    fixed = feature_map.signals(images, {*signal_names(recipe.views_of(0)), *feature_map.needed_after(0)})
    places = torch.arange(rows, device=device)
    known, noise = {name: t[places % 2] for name, t in fixed.items()}, torch.Generator().manual_seed(0)
    for round in recipe.rounds:
        feature_map.adapt(release, round)
        specs = recipe.views_of(round)
        known |= feature_map.derive(known, signal_names(specs))
        sums = feature_map.sums(specs, known, places % len(classes), torch.ones(rows, device=device))
        for spec in specs:
            exact = sums[spec.name].cpu().double() * spec.scale
            release.sums[spec.name] = exact + guarantee.noise_std * torch.randn(exact.shape, generator=noise)
    return release
