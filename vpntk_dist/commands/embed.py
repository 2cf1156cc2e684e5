"""`embed`: from shards to one charged release."""

import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from vpntk_dist.commands import command, format1
from vpntk_dist.commands.dry_run import forecast
from vpntk_dist.commands.embed_settings import EmbedOptions, EmbedResult, EmbedSettings
from vpntk_dist.commands.recipes import recipe_for
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.locks import holding
from vpntk_dist.common.monitor import Monitor, phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import digest, require_new
from vpntk_dist.common.tensors import checksum
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing.job import Job, homes
from vpntk_dist.engine.releasing.keeper import count_scratch, make_room, release_bytes
from vpntk_dist.engine.releasing.preflight import preflight
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.rounds import check_sensitivity, rehearse, release_rounds
from vpntk_dist.engine.weights import Weights
from vpntk_dist.privacy.custody import checked_guarantee, warn_custodian
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.release.plan import Plan, differences
from vpntk_dist.release.recipe import Recipe
from vpntk_dist.release.release import Release, describe_recipe
from vpntk_kernels import uses_triton
from vpntk_shards import ShardError, ShardSet, open_shards

logger = logging.getLogger("vpntk")


@command(EmbedSettings)
def embed(settings: EmbedSettings) -> EmbedResult:
    """Read the shards once and write one differentially private release. The same call resumes an interrupted one."""
    ranks = Ranks.join()
    shards = ranks.each(lambda: open_shards(settings.shards))
    guarantee = ranks.each(lambda: checked_guarantee(shards, settings))
    if not settings.dry_run:
        ranks.main(lambda: require_new(Path(str(settings.out))))
    reader = ranks.each(lambda: _reader(shards, *recipe_for(shards, settings), settings, ranks))
    if settings.plan is not None:
        ranks.each(lambda: require_planned(str(settings.plan), reader.feature_map.recipe, shards.manifest.classes))
    ranks.agree([_key(reader, settings), settings.budget, settings.dry_run])
    if not settings.dry_run:  # The rows of an unfinished job may have left no room to write even a ledger.
        jobs = (job for home in homes(shards) for job in home.glob(".partial-*"))
        ranks.main(lambda: make_room(jobs, settings.cache, reader.feature_map))
    ranks.main(lambda: warn_custodian(shards, guarantee))
    ledger = ranks.main(lambda: find_ledger(shards, settings, guarantee, write=not settings.dry_run))
    if settings.dry_run:
        return EmbedResult(ranks.main(lambda: forecast(reader, guarantee, ledger, settings.budget, ranks.size)))
    out = Path(str(settings.out))
    # One at a time, so that two commands neither share a job nor both count on what is left of the budget.
    with (
        holding(Path(f"{ledger.path}.embed.lock"), ranks, f"another embed that is charged to {ledger.path}"),
        ranks.monitor(out, settings.tensorboard, settings.trace(out), private=True) as monitor,
    ):
        result = _release(reader, ledger, settings, ranks, monitor)
    return EmbedResult(**result, **monitor.findings)


def _reader(shards: ShardSet, recipe: Recipe, weights: Weights | None, options: EmbedOptions, ranks: Ranks) -> Reader:
    compute = Compute(ranks.device, options.backend, options.precision)
    feature_map = FeatureMap(recipe, len(shards.manifest.classes), compute, weights)
    check_sensitivity(feature_map, options.adjacency)
    if options.compile and recipe.extractor and uses_triton("auto", ranks.device):
        feature_map.compile()
    reader = Reader(shards, feature_map, options.batch_size, options.workers)
    preflight(feature_map, feature_map.layers, reader.workers)
    return reader


def _key(reader: Reader, options: EmbedOptions) -> str:
    """All that the sums depend on, beyond rounding. So a rerun may have another precision, or other folders."""
    feature_map = reader.feature_map
    terms = [describe_recipe(feature_map.recipe), checksum(feature_map.pinned()), asdict(options.guarantee())]
    return digest([reader.shards.manifest.fingerprint, terms])


def _release(reader: Reader, ledger: Ledger, settings: EmbedSettings, ranks: Ranks, monitor: Monitor) -> EmbedResult:
    shards = reader.shards
    guarantee = settings.guarantee()
    out = Path(str(settings.out))
    ranks.main(lambda: require_new(out))
    if older := ranks.main(lambda: format1.unfinished(shards, settings, out, ledger)):
        job = older
        logger.info("Finishing the release that an earlier version began, with its own views.")
        reader = ranks.each(lambda: _reader(shards, *format1.recipe_for(settings), settings, ranks))
    else:
        job = ranks.main(lambda: Job.open(shards, _key(reader, settings), ledger, guarantee))
    feature_map = reader.feature_map
    classes = shards.manifest.classes
    release = Release(feature_map.recipe, guarantee, classes, {}, pinned=feature_map.pinned())
    try:
        ranks.main(lambda: _admit(job, feature_map, settings.budget, out))
        ranks.main(lambda: count_scratch(reader, job.folder))
        sizes = reader.batch_size, reader.cached_batch_size
        ranks.each(lambda: rehearse(feature_map, guarantee, classes, *sizes).classes)
        unreadable = release_rounds(reader, release, job, settings.cache, ranks, monitor)
        totals = ranks.main(ledger.totals)
        with phase("writing"):
            ranks.main(lambda: replace(release, record=ledger.public_record(job.charge)).save(out))
    except BaseException as error:
        may_go_on = job.partials(0).exists() and not isinstance(error, UserError | ShardError)
        if ranks.is_main and not (may_go_on or job.is_paid):
            job.remove()
        raise
    ranks.each(job.remove)
    if unreadable and ranks.is_main:
        logger.warning("Private: %d images were unreadable or not finite, and added nothing.", unreadable)
    terms = {**asdict(guarantee), "noise_std": guarantee.noise_std, "ledger": str(ledger.path)}
    return EmbedResult(release=str(out), id=job.charge, **terms, **totals, private={"unreadable": unreadable})


def _admit(job: Job, feature_map: FeatureMap, budget: float | None, out: Path) -> None:
    """Refuse before the pass what the ledger or the disks would refuse after it."""
    if budget is not None:
        job.ledger.limit(job.guarantee, budget)
    if job.is_paid:
        logger.info("Going on from round %d, at no further cost.", job.done + 1)
        return
    job.ledger.admit(job.guarantee)
    size = release_bytes(feature_map)
    for folder in (job.folder, next(parent for parent in out.resolve().parents if parent.exists())):
        if shutil.disk_usage(folder).free < size + 2**20:
            raise UserError(
                f"The disk of {folder} lacks the {size / 1e6 + 1:,.0f} MB that this release needs. Free some."
            )


def require_planned(path: str | Path, recipe: Recipe, classes: tuple[str, ...]) -> None:
    """Refuse, before any charge, a release that could not be merged with the other sites'."""
    planned = Plan.load(path)
    if classes != planned.classes:
        raise UserError(
            f"These shards have the classes {list(classes)}, and the plan has {list(planned.classes)}. "
            "Pack them again with the plan's, in that order, as --classes. A class may be empty at a site."
        )
    different = differences(planned.recipe, describe_recipe(recipe))
    if "channels" in different:
        kind, fix = ("grey", "without") if recipe.channels == 1 else ("in colour", "with")
        raise UserError(f"These shards are {kind}, and the plan's are not. Pack them again {fix} --grey.")
    if different:
        raise UserError(
            f"This release would differ from the plan in its {', '.join(different)}. "
            "Use the version of vpntk and the extractor that the plan was made with."
        )
