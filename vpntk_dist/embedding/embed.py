"""`embed`: from shards to one charged release."""

import logging
from dataclasses import asdict
from pathlib import Path

import msgspec
import torch

from vpntk_dist.api import command
from vpntk_dist.api.embed import EmbedResult, EmbedSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import digest, require_new
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.embedding.dry_run import forecast
from vpntk_dist.embedding.extractors import POOLED
from vpntk_dist.embedding.feature_map import Compute, FeatureMap, source_names
from vpntk_dist.embedding.job import Job
from vpntk_dist.embedding.presets import make_recipe
from vpntk_dist.embedding.private_pass import sum_stage
from vpntk_dist.embedding.reader import Reader
from vpntk_dist.embedding.release import Release
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_shards import ShardSet, open_shards

logger = logging.getLogger("vpntk")
#: Compiling the extractor for a GPU takes seconds, and repays that from about this many images a rank.
COMPILE_FROM = 500_000


@command(EmbedSettings)
def embed(settings: EmbedSettings) -> EmbedResult:
    """Read the shards once and write one differentially private release. The same call resumes an interrupted one."""
    shards, out, epsilon, delta, preset, size = (
        settings.shards,
        settings.out,
        settings.epsilon,
        settings.delta,
        settings.preset,
        settings.size,
    )
    extractor, seed, unit, adjacency, ledger = (
        settings.extractor,
        settings.seed,
        settings.unit,
        settings.adjacency,
        settings.ledger,
    )
    budget, classes_are_public, backend, precision = (
        settings.budget,
        settings.classes_are_public,
        settings.backend,
        settings.precision,
    )
    batch_size, workers, cache, dry_run = settings.batch_size, settings.workers, settings.cache, settings.dry_run
    ranks = Ranks.join()
    source = ranks.each(lambda: open_shards(shards))
    guarantee = ranks.each(lambda: Guarantee(epsilon, delta, _checked_unit(source, unit), adjacency))
    book = ranks.each(lambda: _ledger(source, ledger))
    ranks.main(lambda: _check_output(source, out, classes_are_public, dry_run))

    def prepare() -> Reader:
        recipe, weights = make_recipe(preset, size, extractor, seed)
        compute = Compute(ranks.device, backend, precision)
        feature_map = FeatureMap(recipe, len(source.manifest.classes), compute, weights)
        reader = Reader(source, feature_map, batch_size, workers)
        logger.debug("Views: %s", {name: view.dim for name, view in feature_map.views.items()})
        compile_extractor(feature_map, source.manifest.count // ranks.size)
        return reader

    reader = ranks.each(prepare)
    recipe = msgspec.to_builtins(reader.feature_map.recipe)
    configuration = [source.manifest.fingerprint, recipe, asdict(guarantee), str(reader.feature_map.compute.dtype)]
    ranks.agree([configuration, budget, dry_run])
    if ranks.is_main:
        _warn(guarantee, source)
    if dry_run:
        return EmbedResult(ranks.main(lambda: forecast(reader, guarantee, book, budget, ranks.size)))
    out = Path(str(out))
    job = Job(source, ranks.main(lambda: digest([configuration, str(out.resolve()), str(book.path)])), book, guarantee)
    try:
        charge, done = ranks.main(job.open)
        ranks.main(lambda: _admit(book, guarantee, budget, paid=done > 0))
        ranks.each(lambda: _keep_rows(reader, job, cache))
        release, unreadable = _release(reader, guarantee, job, charge, done, ranks)
        ranks.main(lambda: release.save(out))
        ranks.each(job.remove)
    finally:
        job.close()
    if unreadable and ranks.is_main:
        logger.warning("Private: %d images were unreadable or not finite, and added nothing.", unreadable)
    totals = ranks.main(book.totals)
    summary = {"release": str(out), **asdict(guarantee), "noise_std": guarantee.noise_std, "ledger": str(book.path)}
    return EmbedResult(summary, **totals, private={"unreadable": unreadable})


def compile_extractor(feature_map: FeatureMap, images: int) -> None:
    if feature_map.recipe.extractor and feature_map.compute.device.type == "cuda" and images >= COMPILE_FROM:
        feature_map.extract = torch.compile(feature_map.extractor, dynamic=False)


def _release(
    reader: Reader, guarantee: Guarantee, job: Job, charge: str, done: int, ranks: Ranks
) -> tuple[Release, int | None]:
    """Run the stages after the first `done`. Only rank 0 ends with the last stage's sums."""
    feature_map, unreadable = reader.feature_map, None
    noisy: Tensors = {}
    release = Release(feature_map.recipe, guarantee, reader.shards.manifest.classes, noisy)
    for stage in feature_map.recipe.stages:
        if stage:
            noisy.update(ranks.gather(noisy)[0])
            feature_map.set_centres(release.centre)
        if stage >= done:
            # A later stage's sums depend on the centre, which belongs to one charge.
            partials = job.folder / (f"sums-{stage}-{charge}" if stage else "sums-0")
            exact = sum_stage(reader, stage, guarantee.unit, ranks, partials)
            ranks.main(lambda: job.release_stage(stage, exact.sums))  # noqa: B023
            unreadable = exact.unreadable
        ranks.main(lambda: noisy.update(job.released(stage)))  # noqa: B023
    return release, unreadable


def _keep_rows(reader: Reader, job: Job, cache: str | Path | None) -> None:
    views = reader.feature_map.recipe.views
    later = source_names(view for view in views if view.stage)
    job.folder.mkdir(0o700, parents=True, exist_ok=True)
    if cache is not None and source_names(views) == [POOLED]:
        reader.keep([POOLED], Path(cache))
    else:
        reader.keep(later, job.folder)


def _admit(ledger: Ledger, guarantee: Guarantee, budget: float | None, paid: bool) -> None:
    """Refuse before the pass what the ledger would refuse after it."""
    ledger.path.parent.mkdir(parents=True, exist_ok=True)
    if budget is not None:
        ledger.limit(guarantee, budget)
    if not paid:
        ledger.admit(guarantee)


def _checked_unit(shards: ShardSet, unit: str | None) -> str:
    if unit is None and shards.manifest.persons is not None:
        raise UserError("These shards know who is in each image. Say what to protect: --unit person or --unit image.")
    if unit == "person" and shards.manifest.persons is None:
        raise UserError("--unit person needs to know who is in each image. Pack the shards with --persons FILE.")
    return unit or "image"


def _ledger(shards: ShardSet, path: str | Path | None) -> Ledger:
    path = path or shards.manifest.ledger
    if (path is None and not shards.is_local) or "://" in str(path):
        raise UserError("A ledger must be a file that can be locked, not in an object store. Give one with --ledger.")
    return Ledger(path or Path(shards.location) / "ledger.json")


def _check_output(shards: ShardSet, out: str | Path | None, classes_are_public: bool, dry_run: bool) -> None:
    if not dry_run:
        if out is None:
            raise UserError("Say where the release goes with --out, or ask for a forecast with --dry-run.")
        require_new(Path(out))
    if not (shards.manifest.classes_declared or classes_are_public):
        raise UserError(
            "A release publishes the class names, and these were taken from the private data. "
            "Confirm them with --classes-are-public, or declare them with pack --classes."
        )


def _warn(guarantee: Guarantee, shards: ShardSet) -> None:
    if guarantee.epsilon > WEAK_EPSILON:
        logger.warning("At ε = %g, little is protected. 1 to 10 is usual.", guarantee.epsilon)
    units = shards.manifest.persons if guarantee.unit == "person" else shards.manifest.count
    if units and guarantee.delta >= 1 / units:
        logger.warning(
            "Private: δ = %g is not below 1 / units (1/%d). Choose a smaller --delta.", guarantee.delta, units
        )
