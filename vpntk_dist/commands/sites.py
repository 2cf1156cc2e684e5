"""`plan` and `merge`: what several sites agree on, and their releases as one. Neither spends any privacy."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.commands import command
from vpntk_dist.commands.embed_settings import ReleaseOptions
from vpntk_dist.commands.sites_settings import MergeResult, MergeSettings, PlanResult, PlanSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.common.storage import Json, digest, require_new
from vpntk_dist.common.tensors import Tensors, checksum
from vpntk_dist.engine.extractors import POOLED
from vpntk_dist.engine.ntk import with_network
from vpntk_dist.engine.releasing.presets import NO_EXTRACTOR, make_recipe
from vpntk_dist.privacy import register
from vpntk_dist.privacy.calibration import Guarantee, epsilon_for
from vpntk_dist.release.plan import Plan, differences
from vpntk_dist.release.recipe import ROLES, ViewSpec
from vpntk_dist.release.release import Release, describe_recipe

logger = logging.getLogger("vpntk")
#: Keeps a radius from vanishing where noise has put a centre on the unit sphere.
_LEAST_SQUARED_RADIUS = 0.01


@command(PlanSettings)
def plan(settings: PlanSettings) -> PlanResult:
    """Write the public settings that several sites share. It reads no image, and spends nothing."""
    out = Path(settings.out)
    guarantee = settings.guarantee()
    if out.exists():
        raise UserError(f"{out} already exists, and nothing is ever overwritten. Choose another --out.")
    PRESETS.require_offered(settings.preset)
    facts = {"classes": len(settings.classes), "guarantee": guarantee, "channels": 1 if settings.grey else 3}
    facts |= settings.extractor_facts()
    recipe, _ = make_recipe(settings.preset, settings.size, settings.extractor, settings.seed, **facts)
    if settings.ntk_network:
        recipe = with_network(recipe, settings.ntk_network)
    # The extractor's public name, since a folder's path is this machine's own.
    names = {role: spec.name for role, spec in recipe.by_role.items()}
    resolved = {"size": recipe.size, **dict.fromkeys(ROLES, NO_EXTRACTOR), **names}
    options = ReleaseOptions.among(settings.keywords() | resolved).keywords()
    out.parent.mkdir(parents=True, exist_ok=True)
    Plan(options, tuple(settings.classes), describe_recipe(recipe)).save(out)
    return PlanResult(plan=str(out), preset=recipe.preset, **asdict(guarantee), classes=list(settings.classes))


@command(MergeSettings)
def merge(settings: MergeSettings) -> MergeResult:
    """Combine releases that were made by one plan, from different people. A merged release may be merged again."""
    out = Path(settings.out)
    require_new(out)
    given = [(str(path), site) for path in settings.releases for site in Release.load(path).sources]
    _require_alike(given)
    _require_distinct(given)
    _warn_of_shared_ledgers(given)
    # In the order of their contents, so that the order of the arguments changes nothing.
    sites = sorted((site for _, site in given), key=lambda site: checksum(site.sums))
    guarantee = sites[0].guarantee
    merged = replace(pooled(sites), record=_record(sites))
    merged.save(out)
    return MergeResult(
        release=str(out),
        id=merged.record["id"],
        sites=len(sites),
        **asdict(guarantee),
        noise_std=merged.noise_std,
        epsilon_at_two_sites=_epsilon_at(2, guarantee),
        epsilon_at_all_sites=_epsilon_at(len(sites), guarantee),
    )


def _require_alike(given: Sequence[tuple[str, Release]]) -> None:
    def terms(release: Release) -> Json:
        shapes = {"networks": checksum(release.pinned), "shapes": {n: list(t.shape) for n, t in release.sums.items()}}
        return {**asdict(release.guarantee), "classes": release.classes, **describe_recipe(release.recipe), **shapes}

    first_path, first = given[0]
    for path, release in given[1:]:
        if different := differences(terms(first), terms(release)):
            raise UserError(
                f"{first_path} and {path} were not made by one plan: they differ in {', '.join(different)}. "
                "Sites that want to merge share a file from vpntk plan, and give it to embed --plan."
            )


def _require_distinct(given: Sequence[tuple[str, Release]]) -> None:
    """Releases of one charge share their id, and under any name their first round."""
    paths: dict[str, str] = {}
    for path, site in given:
        first_round = checksum(site.before(1).sums)
        for mark in {first_round, site.record.get("id", first_round)}:
            if mark in paths:
                raise UserError(f"{paths[mark]} and {path} hold the same site's release. Give each site's once.")
            paths[mark] = path


def _warn_of_shared_ledgers(given: Sequence[tuple[str, Release]]) -> None:
    """Only whoever made the releases can know this, so it goes into no file."""
    for ledger in register.copies():
        charges = {entry["id"] for entry in ledger["charges"]}
        paths = [path for path, site in given if site.record.get("id") in charges]
        if len(paths) > 1:
            logger.warning(
                "Private: %s were charged to one ledger, %s. A unit that is in %d of them has ε = %.3g.",
                " and ".join(dict.fromkeys(paths)),
                ledger["path"],
                len(paths),
                _epsilon_at(len(paths), given[0][1].guarantee),
            )


def _epsilon_at(sites: int, guarantee: Guarantee) -> float:
    """For a unit that so many of the sites hold. Their releases compose."""
    return epsilon_for(guarantee.sigma / math.sqrt(sites), guarantee.delta)


def _record(sites: Sequence[Release]) -> Json:
    guarantee = sites[0].guarantee
    count = len(sites)
    worst = f", and one that is at all {count} has ε = {_epsilon_at(count, guarantee):.3g}" * (count > 2)
    notes = [
        f"**This release is merged from those of {count} sites.** Each added its own noise and keeps its own ledger. "
        f"The guarantee above holds for any {guarantee.unit} that is at one site only. One that is at two sites has "
        f"ε = {_epsilon_at(2, guarantee):.3g}{worst}, at δ = {guarantee.delta:g}. Nothing in a release shows whether "
        "that is so. Each site's own release is part of this one, so its class sizes and what its classes look "
        "like can be read.",
        f"The sites' releases, in order: {', '.join(site.record.get('id', 'one with no name') for site in sites)}.",
    ]
    return {
        "id": digest([checksum(site.sums) for site in sites]),
        "date": datetime.now(UTC).date().isoformat(),
        "version": version("vpntk"),
        "sites": [site.record for site in sites],
        "notes": notes,
    }


def pooled(sites: Sequence[Release]) -> Release:
    """The sites' sums, added up as if one site had held all the images.

    Moments about each site's own centre are first moved to the common one. A view that adapts in any other way means
    something else at each site. Its readers go to `Release.sources`.
    """
    first = sites[0]
    totals: Tensors = {}
    merged = Release(first.recipe, first.guarantee, first.classes, totals, pinned=first.pinned, sites=tuple(sites))
    for view in sorted(first.recipe.views, key=lambda view: view.round):
        totals[view.name] = torch.stack([_recentred(site, merged, view) for site in sites]).sum(0)
    return merged


def _recentred(site: Release, merged: Release, view: ViewSpec) -> Tensor:
    """A site's row u is ratio·u + shift about the common centre. This is exact but for clipping and normalising."""
    means = _means_beside(site, view)
    if view.centre is None or means is None or (view.radius is None and view.signal != POOLED):
        return site.sums[view.name]
    own = site.centre(view.centre)
    common = merged.centre(view.centre)
    ratio = _radius(view, own) / _radius(view, common)
    shift = (own - common) / _radius(view, common)
    by_class = means.by_class
    if len(own) > 1 and not by_class:
        return site.sums[view.name]
    counts = site.counts()[:, None] if by_class else site.counts().sum().view(1, 1)
    if view.kind == "mean":
        return ratio * site.sums[view.name] + view.scale * counts * shift
    # Σ (ratio·u + shift)² = ratio²·Σ u² + shift·leverᵀ + lever·shiftᵀ
    lever = ratio * site.sums[means.name] / means.scale + counts * shift / 2
    shift = shift.expand_as(lever)
    cross = shift[:, :, None] * lever[:, None] if view.by_class else (shift.T @ lever)[None]
    rows, columns = torch.triu_indices(*cross.shape[1:])
    packed = (cross + cross.mT)[:, rows, columns] * torch.where(rows == columns, 1, math.sqrt(2))
    square = ratio.square() if view.by_class else ratio.square().mean()
    return square * site.sums[view.name] + view.scale * packed


def _means_beside(release: Release, view: ViewSpec) -> ViewSpec | None:
    """For a first or second moment, the view that holds the sums of the same rows."""
    if view.kind != "outer":
        return view if view.kind == "mean" else None
    rows = (view.signal, view.centre, view.radius, view.options)
    alike = (
        other for other in release.recipe.views if (other.signal, other.centre, other.radius, other.options) == rows
    )
    return next((other for other in alike if other.kind == "mean" and other.by_class >= view.by_class), None)


def _radius(view: ViewSpec, centre: Tensor) -> Tensor:
    """What rows were divided by [groups, 1]. Unit vectors lie about √(1 − ‖centre‖²) from their mean."""
    if view.radius is not None:
        return centre.new_full((len(centre), 1), view.radius)
    return (1 - centre.square().sum(1, keepdim=True)).clamp_min(_LEAST_SQUARED_RADIUS).sqrt()
