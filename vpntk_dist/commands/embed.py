"""`embed`: from shards to one charged release."""

import logging
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.dry_run import forecast
from vpntk_dist.commands.embed_settings import EmbedOptions, EmbedResult, EmbedSettings, ReleaseOptions
from vpntk_dist.commands.older_jobs import older_job
from vpntk_dist.commands.own_weights import own_weights, require_declared
from vpntk_dist.commands.recipes import recipe_for
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.locks import holding
from vpntk_dist.common.monitor import Monitor, phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.common.storage import digest, require_new
from vpntk_dist.common.tensors import checksum
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing.job import Job, job_key
from vpntk_dist.engine.releasing.keeper import count_scratch, make_room, release_bytes
from vpntk_dist.engine.releasing.preflight import preflight
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.rounds import check_sensitivity, rehearse, release_rounds
from vpntk_dist.engine.releasing.row_cache import leave_reserve
from vpntk_dist.engine.weights import Weights
from vpntk_dist.privacy.custody import checked_guarantee, warn_custodian
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.privacy.statement import DECLARED_WEIGHTS
from vpntk_dist.privacy.unfinished import JOBS, PaidJob, homes, jobs_of, mentioning_paid_jobs, paid_jobs
from vpntk_dist.release.plan import Plan, differences
from vpntk_dist.release.recipe import Recipe
from vpntk_dist.release.release import Release, describe_recipe, parse_recipe
from vpntk_kernels import uses_triton
from vpntk_shards import ShardError, ShardSet, open_shards

logger = logging.getLogger("vpntk")


@command(EmbedSettings)
def embed(settings: EmbedSettings) -> EmbedResult:
    """Read the shards once and write one differentially private release. The same call resumes an interrupted one."""
    ranks = Ranks.join()
    shards = ranks.each(lambda: open_shards(settings.shards))
    with mentioning_paid_jobs(shards, settings.ledger):
        return _dry_run(shards, settings, ranks) if settings.dry_run else _embed(shards, settings, ranks)


def _dry_run(shards: ShardSet, settings: EmbedSettings, ranks: Ranks) -> EmbedResult:
    guarantee = settings.guarantee()
    reader = _new_reader(shards, settings, ranks)
    ledger = ranks.main(lambda: find_ledger(shards, settings, guarantee, write=False))
    result = EmbedResult(ranks.main(lambda: forecast(reader, guarantee, ledger, settings.budget, ranks.size)))
    if unfinished := ranks.main(lambda: jobs_of(ledger, shards)):
        result["unfinished"] = list(map(str, unfinished))
    return result


def _embed(shards: ShardSet, settings: EmbedSettings, ranks: Ranks) -> EmbedResult:
    out = Path(str(settings.out))
    ranks.main(lambda: require_new(out))
    # A mistake in a new release must leave no ledger. What is paid for is not held to today's checks and presets.
    is_new = not ranks.main(lambda: paid_jobs(shards, settings.ledger))
    reader = _new_reader(shards, settings, ranks) if is_new else None
    ranks.main(lambda: leave_reserve(_row_homes(shards, settings)))
    ledger = ranks.main(lambda: find_ledger(shards, settings, settings.guarantee()))
    # One at a time, so that two commands neither share a job nor both count on what is left of the budget.
    with (
        holding(Path(f"{ledger.path}.embed.lock"), ranks, f"another embed that is charged to {ledger.path}"),
        ranks.monitor(out, settings.tensorboard, settings.trace(out), private=True) as monitor,
    ):
        ranks.main(lambda: require_new(out))
        if paid := _paid_job(shards, settings, ledger, ranks):
            job, recipe = paid
            reader = _reader(shards, recipe, None, settings, ranks)
        else:
            reader = reader or _new_reader(shards, settings, ranks)
            job = _new_job(reader, settings, ledger, ranks)
        result = _release(reader, job, settings, ranks, monitor)
    return EmbedResult(**result, **monitor.findings)


def _new_reader(shards: ShardSet, settings: EmbedSettings, ranks: Ranks) -> Reader:
    """For a release that is still to be paid for, after every check that needs no ledger."""
    if settings.plan is None:
        ranks.each(lambda: PRESETS.require_offered(settings.preset))
    guarantee = ranks.main(lambda: checked_guarantee(shards, settings))
    recipe, weights = ranks.each(lambda: recipe_for(shards, settings))
    ranks.each(lambda: require_declared(recipe, settings.weights_are_public))
    if settings.plan is not None:
        ranks.each(lambda: require_planned(str(settings.plan), recipe, shards.manifest.classes))
    reader = _reader(shards, recipe, weights, settings, ranks)
    ranks.main(lambda: warn_custodian(shards, guarantee))
    return reader


def _reader(shards: ShardSet, recipe: Recipe, weights: Weights | None, settings: EmbedSettings, ranks: Ranks) -> Reader:
    def build() -> Reader:
        compute = Compute(ranks.device, settings.backend, settings.precision)
        feature_map = FeatureMap(recipe, len(shards.manifest.classes), compute, weights)
        check_sensitivity(feature_map, settings.adjacency)
        if settings.compile and recipe.extractors and uses_triton("auto", ranks.device):
            feature_map.compile()
        reader = Reader(shards, feature_map, settings.batch_size, settings.workers)
        preflight(feature_map, reader.workers)
        return reader

    reader = ranks.each(build)
    ranks.agree([_key(reader, settings), settings.budget, settings.dry_run])
    return reader


def _key(reader: Reader, options: EmbedOptions) -> str:
    feature_map = reader.feature_map
    return job_key(reader.shards, feature_map.recipe, feature_map.pinned(), options.guarantee())


def _row_homes(shards: ShardSet, options: EmbedOptions) -> list[Path]:
    jobs = [job for home in homes(shards) for job in home.glob(JOBS)]
    return jobs if options.cache is None else [*jobs, Path(options.cache)]


def _new_job(reader: Reader, settings: EmbedSettings, ledger: Ledger, ranks: Ranks) -> Job:
    return ranks.main(lambda: Job.open(reader.shards, _key(reader, settings), ledger, settings.guarantee()))


def _paid_job(shards: ShardSet, settings: EmbedSettings, ledger: Ledger, ranks: Ranks) -> tuple[Job, Recipe] | None:
    """The ledger's unfinished job, with its own recipe. While there is one, nothing else is paid for."""
    unfinished = ranks.main(lambda: jobs_of(ledger, shards))
    if not unfinished:
        return None
    today = ranks.each(lambda: _recipe_if_any(shards, settings))

    out = Path(str(settings.out))

    def choose() -> tuple[Job, Recipe]:
        for found in unfinished:
            job = _asks_for(found, shards, settings, today) and Job.paid(found.folder, ledger, settings.guarantee())
            if job:
                return job.made_writable(shards), parse_recipe(found.terms["recipe"])
        if not all(found.terms for found in unfinished) and (older := older_job(shards, settings, out, ledger)):
            job, recipe = older
            require_declared(recipe, settings.weights_are_public)
            return job.made_writable(shards), recipe
        raise UserError(
            f"This would be another release, at a new charge. {' '.join(map(str, unfinished))} "
            "To give that one up, with no refund, delete its folder."
        )

    return ranks.main(choose)


def _recipe_if_any(shards: ShardSet, options: EmbedOptions) -> Recipe | None:
    """Making it also tells this rank where the user's own weights are, which a stored recipe does not say."""
    with suppress(UserError):
        return recipe_for(shards, options)[0]
    return None


def _asks_for(job: PaidJob, shards: ShardSet, settings: EmbedSettings, today: Recipe | None) -> bool:
    """Whether the command repeats the job's options, whatever they mean today, or gives its recipe with others."""
    if "recipe" not in job.terms or job.terms["fingerprint"] != shards.manifest.fingerprint:
        return False
    options = ReleaseOptions.among(settings.keywords()).decisive()
    defaults = {name: setting.default for name, setting in ReleaseOptions.settings().items()}
    is_repeated = all(digest(job.options.get(name, defaults[name])) == digest(value) for name, value in options.items())
    is_same_recipe = today is not None and digest(describe_recipe(today)) == digest(job.terms["recipe"])
    return job.terms["guarantee"] == asdict(settings.guarantee()) and (is_repeated or is_same_recipe)


def _release(reader: Reader, job: Job, settings: EmbedSettings, ranks: Ranks, monitor: Monitor) -> EmbedResult:
    guarantee = job.guarantee
    ledger = job.ledger
    out = Path(str(settings.out))
    feature_map = reader.feature_map
    classes = reader.shards.manifest.classes
    release = Release(feature_map.recipe, guarantee, classes, {}, pinned=feature_map.pinned())
    declared = {DECLARED_WEIGHTS: True} if own_weights(release.recipe) else {}
    try:
        ranks.main(lambda: make_room(_row_homes(reader.shards, settings), None, feature_map))
        ranks.main(lambda: _admit(job, feature_map, settings.budget, out))
        ranks.main(lambda: _store_terms(job, reader.shards, release, settings))
        ranks.main(lambda: count_scratch(reader, job.folder))
        sizes = reader.batch_size, reader.cached_batch_size
        ranks.each(lambda: rehearse(feature_map, guarantee, classes, *sizes).classes)
        unreadable = release_rounds(reader, release, job, settings.cache, ranks, monitor)
        totals = ranks.main(ledger.totals)
        with phase("writing"):
            ranks.main(lambda: replace(release, record=ledger.public_record(job.charge) | declared).save(out))
    except BaseException as error:
        may_go_on = job.partials(0).exists() and not isinstance(error, UserError | ShardError)
        if ranks.is_main and not (may_go_on or job.is_paid):
            job.remove()
        raise
    ranks.main(job.finish)
    ranks.each(job.remove)
    if unreadable and ranks.is_main:
        logger.warning("Private: %d images were unreadable or not finite, and added nothing.", unreadable)
    terms = {**asdict(guarantee), "noise_std": guarantee.noise_std, "ledger": str(ledger.path)}
    return EmbedResult(release=str(out), id=job.charge, **terms, **totals, private={"unreadable": unreadable})


def _store_terms(job: Job, shards: ShardSet, release: Release, settings: EmbedSettings) -> None:
    """A recipe does not hold the weights of a user's own network, so a rerun is checked against their checksum."""
    pinned = checksum(release.pinned)
    stored = job.terms().get("pinned")
    if stored is None:
        options = ReleaseOptions.among(settings.keywords()).decisive()
        job.describe(shards, {"options": options, "recipe": describe_recipe(release.recipe), "pinned": pinned})
    elif stored != pinned:
        raise UserError("The network of --ntk-network has changed since this release began. Put the earlier one back.")


def _admit(job: Job, feature_map: FeatureMap, budget: float | None, out: Path) -> None:
    """Refuse before the pass what the ledger or the disks would refuse after it."""
    ledger = job.ledger
    if job.is_paid:
        # The statement will publish the budget, so a ledger of an earlier version now gets one.
        ledger.limit(job.guarantee, budget or ledger.totals()["budget"])
        logger.info("Going on from round %d, at no further cost.", job.done + 1)
        return
    if ledger.account:  # It may be another study's ledger, whose budget a refused command must not lower.
        ledger.admit(job.guarantee, budget=budget)
    if budget is not None:
        ledger.limit(job.guarantee, budget)
    ledger.admit(job.guarantee)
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
