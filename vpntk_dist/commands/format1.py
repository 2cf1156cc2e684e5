"""What format 1 meant, so that its unfinished releases go on without a second charge."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.common.storage import Json, digest
from vpntk_dist.engine.job import Job, homes
from vpntk_dist.engine.presets import load_preset, resolve
from vpntk_dist.engine.weights import Weights
from vpntk_dist.methods.painter import rounds as painter
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.release.recipe import Recipe, ViewSpec
from vpntk_dist.release.release import describe_recipe
from vpntk_shards import ShardSet

_FEATURES = [
    ViewSpec("centre", "mean", 0.03, "pooled", by_class=False),
    ViewSpec("mean", "mean", 0.4, "pooled", centre="centre"),
    ViewSpec("outer", "outer", 0.55, "pooled", centre="centre", by_class=False),
    ViewSpec("ntk", "ntk", 0.01, "pooled", centre="centre", options={"widths": [64]}),
]
#: The presets that now mean something else: today's name for each, and its views in their order.
_CHANGED = {"images": ("painter", painter.VIEWS), "features": ("features", _FEATURES)}
_PRESETS = (*_CHANGED, "paper", "dp-ntk", "dp-merf", "dp-hp", "pearl")
_VIEW_KEYS = ("name", "kind", "share", "source", "radius", "centre", "by_class", "options")
_DTYPES = ("torch.float32", "torch.float16", "torch.bfloat16")


def unfinished(shards: ShardSet, options: EmbedOptions, out: Path, ledger: Ledger) -> Job | None:
    """The paid job that the same command left under format 1, if there is one."""
    guarantee = options.guarantee()
    folders = (folder for home in homes(shards) for folder in home.glob(".partial-" + "?" * 32))
    jobs = {folder.name: job for folder in folders if (job := Job.paid(folder, ledger, guarantee))}
    if not jobs or options.ntk_network or options.preset not in _PRESETS:
        return None
    names = _names(shards, recipe_for(options)[0], options, out, ledger)
    return next((jobs[name] for name in names if name in jobs), None)


def recipe_for(options: EmbedOptions) -> tuple[Recipe, Weights | None]:
    """The recipe that these options gave under format 1."""
    name, views = _CHANGED.get(options.preset, (options.preset, None))
    preset = load_preset(name)
    if views is not None:
        preset = replace(preset, rounds=lambda setup: [views], count_share=0.01)
    recipe, weights = resolve(name, preset, options.size, options.extractor, options.seed)
    return replace(recipe, views=tuple(replace(v, round=int(v.centre is not None)) for v in recipe.views)), weights


def _names(shards: ShardSet, recipe: Recipe, options: EmbedOptions, out: Path, ledger: Ledger) -> Iterator[str]:
    described = describe_recipe(recipe)
    old: Json = {key: described[key] for key in ("size", "seed", "extractor")} | {"preset": options.preset}
    old["views"] = [{key: view[key] for key in _VIEW_KEYS} for view in described["views"]]
    terms = asdict(options.guarantee())
    # Python callers could give ε as an integer, which had another name.
    for epsilon in {repr(e): e for e in (options.epsilon, int(options.epsilon)) if e == options.epsilon}.values():
        for dtype in _DTYPES:
            configuration = [shards.manifest.fingerprint, old, terms | {"epsilon": epsilon}, dtype]
            yield f".partial-{digest([configuration, str(out.resolve()), str(ledger.path)])}"
