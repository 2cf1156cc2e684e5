"""A release, round by round. A round sees the noisy sums of those before it, and nothing else that is private."""

import errno
import math
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.monitor import Monitor, phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.releasing.job import Job
from vpntk_dist.engine.releasing.keeper import Keeper
from vpntk_dist.engine.releasing.private_pass import sum_round
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee
from vpntk_dist.release.release import Release


def release_rounds(
    reader: Reader, release: Release, job: Job, cache: str | Path | None, ranks: Ranks, monitor: Monitor | None = None
) -> int | None:
    """Fill `release.sums`, going on after the rounds that the job has saved. Returns the count of unusable images."""
    feature_map = reader.feature_map
    rounds = feature_map.recipe.rounds
    keeper = Keeper(reader, ranks, job.folder, job.charge, cache)
    unreadable = None
    with ranks.progress(
        "embed", len(rounds), "round", job.done, even=False, images=reader.shards.manifest.count
    ) as bar:
        for round in rounds:
            ranks.each(partial(feature_map.adapt, release, round))
            if round >= job.done:
                ranks.each(partial(keeper.prepare, round))
                exact = sum_round(reader, round, release.guarantee.unit, ranks, job.partials(round))
                ranks.main(partial(_release_round, job, keeper, round, exact.sums))
                unreadable = exact.unreadable if unreadable is None else unreadable
                bar.update()
            if round < rounds[-1]:
                release.sums.update(ranks.main(partial(job.released, round)))
            else:  # Only rank 0 needs the last round, which may be large.
                ranks.main(lambda: release.sums.update(job.released(rounds[-1])))
            if monitor is not None and monitor.writer is not None:
                _record(monitor, release, round)
    ranks.each(keeper.finish)
    return unreadable


def _release_round(job: Job, keeper: Keeper, round: int, sums: Tensors) -> None:
    """Noise that could not be saved was never read, so its permit stands, just as it would for a rerun."""
    with phase("writing"):
        keeper.make_room()
        try:
            job.release_round(round, sums)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            keeper.give_way()
            if job.is_saved(round):
                raise
            job.release_round(round, sums)
        shutil.rmtree(job.partials(round), ignore_errors=True)


def _record(monitor: Monitor, release: Release, round: int) -> None:
    """Curves of what has been released, and so is public."""
    recipe = release.recipe
    monitor.record("embed/budget_share", round + 1, sum(view.share for view in recipe.views if view.round <= round))
    noisy = torch.cat([release.sums[view.name].flatten() for view in recipe.views_of(round)])
    power = float(noisy.square().mean()) / release.noise_std**2
    monitor.record("embed/signal_to_noise", round + 1, math.sqrt(max(0.0, power - 1)))


def exact_rounds(reader: Reader, unit: str, ranks: Ranks, cache: str | Path | None = None) -> Tensors:
    """All rounds' sums with no noise, for a feature map that is already adapted. Only checks may call this."""
    sums: Tensors = {}
    with tempfile.TemporaryDirectory() as folder:
        keeper = Keeper(reader, ranks, Path(folder), lasting=cache, durable=False)
        for round in reader.feature_map.recipe.rounds:
            keeper.prepare(round)
            sums |= sum_round(reader, round, unit, ranks).sums
        keeper.finish()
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
def rehearse(
    feature_map: FeatureMap, guarantee: Guarantee, classes: tuple[str, ...], rows: int = 2, cached_rows: int = 2
) -> Release:
    """Every round on made-up images, so that what can fail does so before the charge. The result means nothing.

    The first round has batches of `rows`, and the others of `cached_rows`.
    """
    recipe = feature_map.recipe
    device = feature_map.compute.device
    release = Release(recipe, guarantee, classes, {}, pinned=feature_map.pinned())
    images = (seeds.uniform((2, 3, recipe.size, recipe.size), "rehearsal").to(device) + 1) / 2
    fixed = feature_map.signals(images, {*signal_names(recipe.views_of(0)), *feature_map.needed_after(0)})
    noise = torch.Generator().manual_seed(0)
    for round in recipe.rounds:
        specs = recipe.views_of(round)
        if round <= 1:
            places = torch.arange(cached_rows if round else rows, device=device)
            known = {name: fixed[name][places % 2] for name in (feature_map.needed_after(0) if round else fixed)}
        feature_map.adapt(release, round)
        signals = feature_map.derive(known, signal_names(specs))
        known |= signals
        if round and feature_map.is_unbatched(specs):
            signals = {name: feature_map.narrowed(name, signal) for name, signal in signals.items()}
        sums = feature_map.wide_sums(specs, signals, places % len(classes), torch.ones(len(places), device=device))
        for spec in specs:
            exact = sums[spec.name].cpu() * spec.scale
            release.sums[spec.name] = exact + guarantee.noise_std * torch.randn(exact.shape, generator=noise)
    return release
