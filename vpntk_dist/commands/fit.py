"""`fit`: from a release to a trained prompt. It never sees the shards, and spends no privacy."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from vpntk_dist.commands import command
from vpntk_dist.commands.fit_settings import FitOptions, FitResult, FitSettings
from vpntk_dist.common.errors import SharedError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, digest, require_new
from vpntk_dist.common.tensors import checksum, under
from vpntk_dist.engine.checkpoint import Checkpoint
from vpntk_dist.engine.ddp_engine import DdpEngine, Engine
from vpntk_dist.engine.deepspeed_engine import DeepSpeedEngine, read_config
from vpntk_dist.engine.feature_map import Compute, open_feature_map
from vpntk_dist.engine.features_file import describe_extractor
from vpntk_dist.engine.graphed import fastest_step
from vpntk_dist.engine.model import Model
from vpntk_dist.engine.ntk import name_network
from vpntk_dist.engine.presets import load_preset
from vpntk_dist.engine.prompts import Context, Prompt, Settings, load_prompt, start_prompt
from vpntk_dist.engine.training import Trainer
from vpntk_dist.generators import images_shown
from vpntk_dist.privacy.public_images import packings_behind, require_public
from vpntk_dist.release.release import Release

logger = logging.getLogger("vpntk")


@command(FitSettings)
def fit(options: FitSettings) -> FitResult:
    """Train a prompt until its samples embed like the release. The same call resumes an interrupted one."""
    ranks, out = Ranks.join(), Path(options.out)
    ranks.main(lambda: require_new(out))
    source = ranks.each(lambda: Release.load(options.release))
    name, settings = ranks.each(lambda: check_fit(options, source.recipe.preset))
    borrowed = ranks.main(lambda: check_generator(options, packings_behind(source.record)))
    key = digest([_fingerprint(source), name, asdict(settings), options.generator, *filter(None, [options.caption])])
    ranks.agree([key, options.engine, options.micro_batch, options.checkpoint_every])

    if options.ntk_network:
        name_network(source.recipe, options.ntk_network)
    compute = Compute(ranks.device, options.backend, options.precision, training=True)
    feature_map = ranks.each(lambda: open_feature_map(source, compute, options.extractor))
    context = Context(source, feature_map, settings, ranks, options.generator, options.cache, options.caption)
    started = start_prompt(name, context)
    objective = started.objective(context)
    trainer = Trainer(
        started,
        objective,
        _engine(options.engine, started, context, options.deepspeed_config),
        context,
        options.micro_batch,
    )
    checkpoint = Checkpoint(out, key, trainer)
    # An engine may train a copy in a lower precision, or a part on each rank.
    frozen = {name: tensor.clone() for name, tensor in started.state_dict().items()}
    losses = _train(trainer, checkpoint, options.checkpoint_every)
    state = frozen | under("weight", trainer.engine.state())
    started.float().load_state_dict(state)
    description: Json = {"prompt": name, "proportions": source.proportions().tolist(), "release": source.describe()}
    description["holds_public_images"] = borrowed
    if started.output == "features":
        description["extractor"] = describe_extractor(feature_map.extractor, source.describe())
    ranks.main(lambda: Model(started, description | {"settings": asdict(settings), "losses": losses}).save(out))
    checkpoint.remove()
    loss = losses[-1] if losses else None
    return FitResult(model=str(out), prompt=name, output=started.output, steps=len(losses), loss=loss)


def check_fit(options: FitOptions, preset: str) -> tuple[str, Settings]:
    """The prompt's name and its settings."""
    if options.engine == "deepspeed":
        read_config(options.deepspeed_config)
    name = options.prompt or load_preset(preset).prompt
    return name, load_prompt(name).defaults.overridden(options)


def check_generator(options: FitOptions, packings: Sequence[Json], private: Sequence[str | Path] = ()) -> bool:
    """Refuse a generator that shows private images. Returns whether it shows any images, or their features."""
    shown = images_shown(options.generator or "")
    for path in shown:
        require_public(path, options.generator_is_public, packings, private)
    return bool(shown)


def _engine(name: str, prompt: Prompt, context: Context, config: str | Path | None) -> Engine:
    if name == "ddp":
        return DdpEngine(prompt, context.settings, context.ranks)
    return DeepSpeedEngine(prompt, context.settings, context.ranks, config)


def _train(trainer: Trainer, checkpoint: Checkpoint, every: int) -> list[float]:
    steps, losses = trainer.settings.steps, checkpoint.resume()
    if losses and trainer.ranks.is_main:
        logger.info("Resuming from step %d.", len(losses))
    step = fastest_step(trainer)
    repeatable = torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True)
    with repeatable, trainer.ranks.progress("fit", steps, "step", len(losses)) as bar:
        while len(losses) < steps:
            recent = []
            for number in range(len(losses), min(steps, len(losses) + every)):
                recent.append(step(number))
                bar.update()
            losses += torch.stack(recent).tolist()  # Only now does the host wait for the device.
            if not all(map(math.isfinite, losses)):
                checkpoint.remove()
                raise SharedError("The loss is no longer finite. Lower --lr.")
            bar.set_postfix(loss=losses[-1], refresh=False)
            if len(losses) < steps:
                checkpoint.save(losses)
    return losses


def _fingerprint(release: Release) -> list[object]:
    return [release.describe(), checksum(release.sums)]
