"""Finding what format 1 left: an unfinished release, by the rules in `release.older`, and a sweep's outputs."""

from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.storage import Json, digest
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.release import older

#: A sweep's output was named by a digest of the source's path, and of these options of each step up to its own.
_SWEEP_OPTIONS = {
    "pack": ("task", "split", "labels", "classes", "persons", "shard_size", "test_fraction"),
    "embed": ("epsilon", "delta", "preset", "size", "extractor", "seed", "unit", "adjacency"),
    "fit": ("steps", "seed", "generator", "prompt", "kappa", "lr", "alpha", "loss", "optimizer", "bank", "extractor"),
    "sample": ("count", "seed", "format", "generator"),
    "evaluate": ("classifier", "size", "extractor", "fidelity", "fidelity_extractor", "seed"),
}
_SWEEP_KEY_LENGTH = 16


def sweep_keys(steps: Steps, changed: Json, source: str, test: object, repeat: int) -> dict[str, str]:
    """By step, the name that a sweep gave its output.

    `changed` holds each step's options that are not at their defaults. One that format 1 lacked changes the key,
    so that nothing made without it is taken.
    """
    preset = load_preset(older.FORMAT_1_PRESETS.get(steps.embed.preset, steps.embed.preset))
    prompt = load_prompt(steps.fit.prompt or preset.prompt)
    defaults = {"size": preset.size, **vars(prompt.defaults)}
    more = {"embed": repeat, "evaluate": test}
    keys = {}
    key = source
    for step, names in _SWEEP_OPTIONS.items():
        options = getattr(steps, step).decisive()
        given = {name: options[name] for name in names} | changed[step]
        spelt = {name: str(defaults.get(name) if value is None else value) for name, value in given.items()}
        key = keys[step] = digest([key, spelt, more.get(step)])[:_SWEEP_KEY_LENGTH]
    return keys
