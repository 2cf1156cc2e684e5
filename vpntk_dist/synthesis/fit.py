"""`fit`: from a release to a trained prompt. It never sees the shards, and spends no privacy."""

import hashlib
import logging
import math
from dataclasses import asdict, replace
from pathlib import Path

import torch

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import SharedError, UserError, require_choice, require_range
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, digest, require_new
from vpntk_dist.common.tensors import under
from vpntk_dist.embedding.feature_map import Compute, FeatureMap
from vpntk_dist.embedding.presets import load_preset
from vpntk_dist.embedding.release import Release
from vpntk_dist.synthesis.checkpoint import Checkpoint
from vpntk_dist.synthesis.deepspeed_engine import DeepSpeedEngine, read_config
from vpntk_dist.synthesis.engine import DdpEngine, Engine
from vpntk_dist.synthesis.graphed import fastest_step
from vpntk_dist.synthesis.model import Model
from vpntk_dist.synthesis.prompts import Context, Prompt, load_prompt
from vpntk_dist.synthesis.training import Trainer

logger = logging.getLogger("vpntk")
ENGINES = ("ddp", "deepspeed")


def fit(
    release: str | Path,
    out: str | Path,
    *,
    steps: int | None = None,
    seed: int = 0,
    generator: str | None = None,
    prompt: str | None = None,
    kappa: float | None = None,
    lr: float | None = None,
    alpha: float | None = None,
    loss: str | None = None,
    optimizer: str | None = None,
    batch_size: int | None = None,
    bank: int | None = None,
    micro_batch: int | None = None,
    engine: str = "ddp",
    deepspeed_config: str | Path | None = None,
    checkpoint_every: int = 50,
    extractor: str | None = None,
    backend: str = "auto",
    precision: str = "auto",
    cache: str | Path | None = None,
) -> Json:
    """Train prompts until their samples embed like the release. The same call resumes an interrupted one.

    Args:
        release: The folder that `embed` wrote.
        out: A new folder for the model.
        steps, kappa, lr, alpha, loss, optimizer, batch_size, bank: See `Settings`. Defaults depend on the prompt.
        seed: With the same seed, a fit repeats.
        generator: A frozen public generator.
        prompt: What is trained. The default depends on the release's preset.
        micro_batch: The most samples that a rank holds at once. The gradient does not depend on it.
        engine: `ddp` or `deepspeed`.
        deepspeed_config: DeepSpeed's JSON, for another ZeRO stage or bf16.
        checkpoint_every: Steps between checkpoints.
        extractor: A folder with the extractor that the release names, where it cannot be found by name.
        backend, precision: As for `embed`.
        cache: A folder that keeps the generator's features for later fits.
    """
    ranks, out = Ranks.join(), Path(out)
    require_choice("--engine", engine, ENGINES)
    require_range("--micro-batch", micro_batch, 1)
    require_range("--checkpoint-every", checkpoint_every, 1)
    if engine == "deepspeed":
        ranks.each(lambda: read_config(deepspeed_config))
    elif deepspeed_config is not None:
        raise UserError("--deepspeed-config needs --engine deepspeed.")
    ranks.main(lambda: require_new(out))
    source = ranks.each(lambda: Release.load(release))
    name = prompt or load_preset(source.recipe.preset).prompt
    given = {"steps": steps, "kappa": kappa, "lr": lr, "alpha": alpha, "loss": loss, "optimizer": optimizer}
    given |= {"batch_size": batch_size, "bank": bank, "seed": seed}
    settings = replace(load_prompt(name).defaults, **{k: v for k, v in given.items() if v is not None})  # type: ignore[arg-type]
    key = digest([_fingerprint(source), name, asdict(settings), generator])
    ranks.agree([key, engine, micro_batch, checkpoint_every])

    feature_map = ranks.each(lambda: open_feature_map(source, Compute(ranks.device, backend, precision), extractor))
    context = Context(source, feature_map, settings, ranks, generator, cache)
    started = start_prompt(name, context)
    objective = started.objective(context)
    trainer = Trainer(started, objective, _engine(engine, started, context, deepspeed_config), context, micro_batch)
    checkpoint = Checkpoint(out, key, trainer)
    # An engine may train a copy in a lower precision, or a part on each rank.
    frozen = {name: tensor.clone() for name, tensor in started.state_dict().items()}
    losses = _train(trainer, checkpoint, checkpoint_every)
    state = frozen | under("weight", trainer.engine.state())
    started.float().load_state_dict(state)
    description = {"prompt": name, "proportions": source.proportions().tolist(), "release": source.describe()}
    ranks.main(lambda: Model(started, description | {"settings": asdict(settings), "losses": losses}).save(out))
    checkpoint.remove()
    return {
        "model": str(out),
        "prompt": name,
        "output": started.output,
        "steps": len(losses),
        "loss": losses[-1] if losses else None,
    }


def open_feature_map(release: Release, compute: Compute, extractor: str | None = None) -> FeatureMap:
    """The feature map that a release was made with."""
    feature_map = FeatureMap(release.recipe, len(release.classes), compute, extractor)
    if any(view.dim != release.sums[name].shape[1] for name, view in feature_map.views.items()):
        raise UserError("The release's tensors do not match its description. Restore it from a copy.")
    feature_map.set_centres(release.centre)
    return feature_map


def start_prompt(name: str, context: Context) -> Prompt:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seeds.derive("prompt", context.settings.seed))
        return load_prompt(name).start(context).to(context.ranks.device)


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
    return [release.describe(), *(hashlib.sha256(sums.numpy().data).hexdigest() for sums in release.sums.values())]
