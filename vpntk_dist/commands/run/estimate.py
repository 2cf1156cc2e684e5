"""How long a whole run takes and how much disk it needs, from timing a little of each step on this machine."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from vpntk_dist.commands.dry_run import duration, embed_seconds, quicker_pass, timed
from vpntk_dist.commands.evaluate import choose_judge, judge_seconds
from vpntk_dist.commands.fit import check_fit, fit
from vpntk_dist.commands.run.chain import MODEL, RELEASE, SYNTHETIC, Chain
from vpntk_dist.commands.run.rehearsal import SAMPLES, brief_fit
from vpntk_dist.commands.run.scoring import further_judges
from vpntk_dist.commands.run.settings import RunSettings
from vpntk_dist.commands.sample import open_sampler
from vpntk_dist.commands.sample_settings import LEAST_EFFORT, SampleSettings
from vpntk_dist.common.monitor import quiet
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.releasing.keeper import release_bytes, scratch_bytes
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.evaluation.evidence import BRIEF_CANDIDATES, BRIEF_MEMBERS
from vpntk_dist.release.recipe import Recipe
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards

logger = logging.getLogger("vpntk")
#: A fit is timed over this many steps, and a block of samples at this part of its effort.
TIMED_STEPS = 5
TIMED_EFFORT = 0.1


def estimate(chain: Chain, settings: RunSettings, shards: str | Path, test: str | Path | None, made_up: Path) -> Json:
    """The `seconds` of each stage in order, the `bytes` at the peak, and any `advice`. It runs on one rank."""
    steps = chain.steps
    train = open_shards(shards)
    count = train.manifest.count
    tested = open_shards(test).manifest.count if test else 0
    release = Release.load(made_up / RELEASE)
    compute = Compute(chain.ranks.device, steps.embed.backend, steps.embed.precision)
    feature_map = FeatureMap(release.recipe, len(release.classes), compute, steps.embed.extractor)
    with quiet():
        setup, pace = embed_seconds(Reader(train, feature_map, steps.embed.batch_size), release.guarantee)
        shared = {"embed": pace * count, "fit": _fit_seconds(chain, made_up), "sample": _sample_seconds(chain, made_up)}
        seconds = {stage: time / chain.ranks.size for stage, time in shared.items()}
        seconds["embed"] += setup
        seconds["judges"] = pace * tested
        if tested and chain.makes_images and len(release.classes) > 1:
            seconds["judges"] += _judges_seconds(chain, settings, release.recipe, count, tested)
    is_attacked = steps.pack.test_fraction is not None and count <= BRIEF_MEMBERS
    candidates = min(count, BRIEF_CANDIDATES) + min(tested, BRIEF_CANDIDATES)
    seconds["attacks"] = is_attacked * (setup + pace * (count + 2 * candidates))  # Two attacks read each candidate.
    packed = sum(_bytes(chain.folder.private.glob(f"{side}/*.tar")) for side in ("shards", "test"))
    samples = _bytes(file for file in (made_up / SYNTHETIC).rglob("*") if file.suffix != ".md") / SAMPLES
    made = release_bytes(feature_map) + _bytes((made_up / MODEL).rglob("*")) + samples * steps.sample.count
    disk = packed + scratch_bytes(feature_map) * count + made
    return {"seconds": seconds, "bytes": round(disk), "advice": quicker_pass(release.recipe, seconds["embed"])}


def in_words(costs: Json) -> str:
    seconds = costs["seconds"]
    stages = ", ".join(f"{stage} {duration(time)}" for stage, time in seconds.items() if time)
    disk = f"{max(1, costs['bytes'] / 1e6):,.0f} MB of disk"
    return f"The whole run takes about {duration(sum(seconds.values()))} ({stages}), and {disk}.{costs['advice']}"


def say_time_left(costs: Json | None, stage: str) -> None:
    """When a stage begins."""
    if costs:
        stages = list(costs["seconds"])
        left = sum(costs["seconds"][later] for later in stages[stages.index(stage) :])
        logger.info("Next: %s. About %s of the whole run is left.", stage, duration(left))


def _bytes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _fit_seconds(chain: Chain, made_up: Path) -> float:
    """The rehearsal has warmed it up. A fit of no steps gives the time that is not theirs."""
    wanted = check_fit(chain.steps.fit, chain.steps.embed.preset)[1].steps

    def fitting(steps: int) -> float:
        return timed(fit, made_up / RELEASE, made_up / f"timed-{steps}", **brief_fit(chain.steps, steps))

    setup = fitting(0)
    return setup + max(0, fitting(TIMED_STEPS) - setup) * wanted / TIMED_STEPS if wanted > TIMED_STEPS else setup


def _sample_seconds(chain: Chain, made_up: Path) -> float:
    options = SampleSettings(made_up / MODEL, made_up / "timed", **chain.steps.sample.keywords())
    model = Model.load(made_up / MODEL)
    sampler = open_sampler(model, options, Ranks.alone())

    def drawing(effort: float) -> float:
        sampler.effort = effort if model.prompt.has_effort else 1
        return timed(lambda: sampler.draw(0, lambda *_, **__: None).cpu()) / sampler.effort

    drawing(LEAST_EFFORT)  # The first block compiles and tunes.
    return drawing(TIMED_EFFORT * options.effort) * options.effort * options.count / len(sampler.rows(0))


def _judges_seconds(chain: Chain, settings: RunSettings, recipe: Recipe, real: int, tested: int) -> float:
    """Each judge learns from the samples, and from as many real images. Fidelity's count as test images."""
    main = chain.steps.evaluate
    count = min(chain.steps.sample.count, main.judge_images or chain.steps.sample.count)
    seconds = partial(judge_seconds, seen=recipe.extractors, size=recipe.size, device=chain.ranks.device)
    total = seconds(main, train_images=count, test_images=tested + min(main.fidelity, count))
    alone = replace(main, classifier=choose_judge(main, recipe.extractors)[0])
    total += seconds(alone, train_images=min(count, real), test_images=0)
    for judge in further_judges(chain, settings, recipe).values():
        total += 2 * seconds(judge, train_images=count, test_images=tested)
    return total
