"""`fit`: from a release to a trained prompt. It never sees the shards, and spends no privacy."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from vpntk_dist.commands import command
from vpntk_dist.commands.fit_settings import FitOptions, FitResult, FitSettings
from vpntk_dist.commands.options import Reopening
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.monitor import phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.registry import PROMPTS
from vpntk_dist.common.storage import Json, digest, read_json, require_new
from vpntk_dist.common.tensors import Tensors, checksum, prefixed, under
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.drawing.features_file import describe_extractor
from vpntk_dist.engine.feature_map import FeatureMap, open_feature_map
from vpntk_dist.engine.fitting.ddp_engine import DdpEngine, Engine
from vpntk_dist.engine.fitting.deepspeed_engine import DeepSpeedEngine, read_config
from vpntk_dist.engine.fitting.graphed import fastest_step
from vpntk_dist.engine.fitting.model import DESCRIPTION, Model
from vpntk_dist.engine.fitting.training import LOSSES, Checkpoint, Trainer, train
from vpntk_dist.engine.ntk import name_network
from vpntk_dist.engine.prompts import Context, Prompt, Settings, load_prompt, start_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.generators import images_shown
from vpntk_dist.privacy.public_images import packings_behind, require_public
from vpntk_dist.release.recipe import FIRST, SECOND
from vpntk_dist.release.release import DESCRIPTION as RELEASE_DESCRIPTION
from vpntk_dist.release.release import Release, describe_recipe

_PAPERS_KAPPA = 16.0


@command(FitSettings)
def fit(options: FitSettings) -> FitResult:
    """Train a prompt until its samples embed like the release. The same call resumes an interrupted one."""
    ranks = Ranks.join()
    out = Path(options.out)
    ranks.main(lambda: _require_new_model(out))
    release = ranks.each(lambda: Release.load(options.release))
    earlier = ranks.each(lambda: None if options.resume is None else Model.load(options.resume))
    if earlier is None:
        name, settings = ranks.each(lambda: check_fit(options, release.recipe.preset))
    else:
        name, settings = ranks.each(lambda: _check_resumed(options, earlier, release))
    borrowed = ranks.main(lambda: check_generator(options, packings_behind(release.record)))
    fingerprint = ranks.each(lambda: _fingerprint(Path(options.release), release))
    origin = [fingerprint, name, keyed(settings), options.generator, *filter(None, [options.caption])]
    key = digest(origin if earlier is None else [origin, earlier.description])
    ranks.agree([key, options.engine, options.micro_batch, options.checkpoint_every])
    checkpoint = Checkpoint(out, key, ranks)

    with ranks.monitor(out, options.tensorboard, options.trace(out)) as monitor:
        feature_map = reopen(release, options, options.extractor, ranks)
        context = Context(release, feature_map, settings, ranks, options.generator, options.cache, options.caption)
        prompt, state = (start_prompt(name, context), None) if earlier is None else _resumed(earlier, options, ranks)
        losses, training = _train(prompt, context, options, checkpoint, state)
        description = {
            "prompt": name,
            "proportions": release.proportions().tolist(),
            "release": release.describe(),
            "holds_public_images": borrowed or (earlier is not None and earlier.holds_public_images),
            "settings": asdict(settings),
            "losses": losses,
        }
        if prompt.output == "features":
            description["extractor"] = describe_extractor(feature_map.extractor, release.describe())
        with phase("writing"):
            ranks.main(lambda: Model(prompt, description).save(out, release, training))
    checkpoint.remove()
    loss = losses[-1] if losses else None
    return FitResult(
        model=str(out), prompt=name, output=prompt.output, steps=len(losses), loss=loss, **monitor.findings
    )


def reopen(
    release: Release, options: Reopening, extractor: str | None, ranks: Ranks, rough: bool = False
) -> FeatureMap:
    """The release's feature map on every rank, ready for gradients."""
    if options.ntk_network:
        name_network(release.recipe, options.ntk_network)
    compute = Compute(ranks.device, options.backend, options.precision, training=True, rough=rough)
    return ranks.each(lambda: open_feature_map(release, compute, {FIRST: extractor, SECOND: options.second_extractor}))


def check_fit(options: FitOptions, preset: str) -> tuple[str, Settings]:
    """The prompt's name and its settings."""
    if options.engine == "deepspeed":
        read_config(options.deepspeed_config)
    own = load_preset(preset).prompt
    name = options.prompt or own
    if name != own:
        PROMPTS.require_offered(name)
    return name, load_prompt(name).defaults.overridden(options)


def keyed(settings: Settings) -> Json:
    """As they are in the names of checkpoints and of a sweep's models, where every prompt has the paper's κ."""
    return {"kappa": _PAPERS_KAPPA} | asdict(settings)


def check_generator(options: FitOptions, packings: Sequence[Json], private: Sequence[str | Path] = ()) -> bool:
    """Refuse a generator that shows private images. Returns whether it shows any images, or their features."""
    shown = images_shown(options.generator or "")
    for path in shown:
        require_public(path, options.generator_is_public, packings, private)
    return bool(shown)


def _require_new_model(out: Path) -> None:
    if (out / DESCRIPTION).exists():
        raise UserError(
            f"{out} already exists, and nothing is ever overwritten. Use it as it is, or give a new --out. "
            "To train it further, name it in --resume too."
        )
    require_new(out)


def _check_resumed(options: FitSettings, earlier: Model, release: Release) -> tuple[str, Settings]:
    """A finished model's prompt and settings, with those that the user may change."""
    if not earlier.is_of(release):
        raise UserError(f"{options.resume} was fitted to another release. Give that one, or leave --resume out.")
    name = earlier.description["prompt"]
    before = earlier.settings
    check_fit(replace(options, prompt=None), release.recipe.preset)
    settings = replace(before.overridden(options), seed=options.seed or before.seed)
    changed = [fixed for fixed in ("seed", "bank", "kappa") if vars(settings).get(fixed) != vars(before).get(fixed)]
    if options.prompt not in (None, name):
        changed.append("prompt")
    if changed:
        raise UserError(f"{options.resume} was started with another --{changed[0]}, which it keeps. Leave that out.")
    taken = len(earlier.description["losses"])
    if settings.steps <= taken:
        raise UserError(
            f"{options.resume} has taken {taken:,} steps. Give more than that in --steps, which is the total."
        )
    return name, settings


def _resumed(earlier: Model, options: FitSettings, ranks: Ranks) -> tuple[Prompt, Tensors]:
    """A finished model's prompt, and the state that its trainer had."""
    prompt = earlier.prompt.train().to(ranks.device)
    ranks.each(lambda: prompt.attach(options.generator, ranks.device))
    state = ranks.each(lambda: earlier.read_training(Path(str(options.resume))))
    state |= prefixed("weight", {name: weight.detach().clone() for name, weight in prompt.named_parameters()})
    state[LOSSES] = torch.tensor(earlier.description["losses"], dtype=torch.float64)
    return prompt, state


def _train(
    prompt: Prompt, context: Context, options: FitOptions, checkpoint: Checkpoint, state: Tensors | None
) -> tuple[list[float], Tensors]:
    """Leave the trained weights in the prompt. Returns each step's loss, and what else a later fit goes on from."""
    if not context.settings.steps or not list(prompt.parameters()):
        return [], {}
    objective = prompt.objective(context)
    trainer = Trainer(prompt, objective, _engine(options, prompt, context), context, options.micro_batch)
    # An engine may train a copy in a lower precision, or a part on each rank.
    frozen = {name: tensor.clone() for name, tensor in prompt.state_dict().items()}
    if state := checkpoint.read() or state:
        trainer.restore(state)
    with seeds.repeatable():
        train(trainer, fastest_step(trainer), checkpoint, options.checkpoint_every)
    state = trainer.state()
    prompt.float().load_state_dict(frozen | under("weight", state))
    rest = {name: tensor for name, tensor in state.items() if name != LOSSES and not name.startswith("weight.")}
    return trainer.losses, rest


def _engine(options: FitOptions, prompt: Prompt, context: Context) -> Engine:
    if options.engine == "ddp":
        return DdpEngine(prompt, context.settings, context.ranks)
    return DeepSpeedEngine(prompt, context.settings, context.ranks, options.deepspeed_config)


def _fingerprint(folder: Path, release: Release) -> list[object]:
    """By the description as it is stored, so that a later version, which says more, finds the same checkpoint."""
    stored = read_json(folder / RELEASE_DESCRIPTION, "release")
    del stored["kind"], stored["format_version"]
    return [stored | describe_recipe(release.recipe), checksum(release.sums)]
