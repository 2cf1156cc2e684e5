"""Every preset through `embed`, `fit` and `sample` themselves, with the sizes and settings that users get."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch

from vpntk_dist.commands.bench.private_pass import made_up_shards
from vpntk_dist.commands.checks.made_up import on_made_up_images
from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.fit import fit
from vpntk_dist.commands.sample import least_effort, sample
from vpntk_dist.common import registry
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.engine.weights import is_downloaded, save_random_extractor
from vpntk_dist.release.recipe import Preset

logger = logging.getLogger("vpntk")


class _Work(NamedTuple):
    images: int
    samples: int
    #: The samples of a prompt that trains each of them.
    trained_samples: int
    most_steps: int


_GPU = _Work(images=16_384, samples=2048, trained_samples=256, most_steps=10**9)
_CPU = _Work(images=256, samples=128, trained_samples=8, most_steps=5)
_QUICK = _Work(images=16, samples=4, trained_samples=4, most_steps=1)
_FIRST_IMAGES = 256
QUICK_SIZE = 8
QUICK_FIT: Json = {"batch_size": 8, "bank": 4}


def preset_rows(device: torch.device, quick: bool, folder: Path) -> list[Json]:
    """Each command is timed whole, with its loading and writing. On a GPU, a small run first compiles and tunes."""
    work = _QUICK if quick else _CPU if device.type == "cpu" else _GPU
    shards = made_up_shards(folder / "timed", work.images)
    few = made_up_shards(folder / "few", _FIRST_IMAGES) if work is _GPU else None
    rows = []
    for name in registry.PRESETS.names():
        logger.info("Timing --preset %s", name)
        preset = load_preset(name)
        prompt = load_prompt(preset.prompt)
        size = QUICK_SIZE if quick else preset.size
        steps = min(prompt.defaults.steps, work.most_steps)
        count = work.trained_samples if prompt.has_effort else work.samples
        least = least_effort(preset.prompt)
        extractors = stand_ins(preset, quick, folder)
        run = partial(_seconds, name, size, extractors, count, QUICK_FIT if quick else {})
        with on_made_up_images():
            first = sum(run(few, min(1, steps), least, folder / f"{name}-first")) if few else None
            embed_s, fit_s, sample_s = run(shards, steps, least if quick else 1, folder / name)
        row = {"preset": name, "size": size, "images": work.images, "embed_images_per_s": work.images / embed_s}
        row |= {"steps": steps, "default_steps": prompt.defaults.steps, "fit_s": fit_s}
        row["samples_per_s"] = count / sample_s
        rows.append(row | ({"first_use_s": first} if first else {}))
    return rows


def traced_preset(name: str, quick: bool, folder: Path) -> Callable[[], object]:
    """The three commands of one preset, with little enough work for a trace."""
    preset = load_preset(name)
    shards = made_up_shards(folder, _QUICK.images)
    extractors = stand_ins(preset, quick, folder)
    size = QUICK_SIZE if quick else preset.size
    run = partial(_seconds, name, size, extractors, _QUICK.samples, QUICK_FIT)

    def work() -> None:
        with on_made_up_images():
            run(shards, _QUICK.most_steps, least_effort(preset.prompt), folder)

    return work


def _seconds(
    preset: str,
    size: int,
    extractors: Json,
    count: int,
    fitting: Json,
    shards: Path,
    steps: int,
    effort: float,
    out: Path,
) -> list[float]:
    commands: list[Callable[[], object]] = [
        partial(embed, shards, out / "release", epsilon=1, preset=preset, size=size, **extractors),
        partial(fit, out / "release", out / "model", steps=steps, **extractors, **fitting),
        partial(sample, out / "model", out / "synthetic", count=count, effort=effort, **extractors),
    ]
    seconds = []
    for command in commands:  # Each ends by writing a file, so the device has finished.
        start = perf_counter()
        command()
        seconds.append(perf_counter() - start)
    return seconds


def stand_ins(preset: Preset, quick: bool, folder: Path, unless_downloaded: bool = False) -> dict[str, str]:
    """The options that put random weights in place of a preset's extractors."""
    return {
        option: name if unless_downloaded and is_downloaded(name) else _stand_in(name, quick, folder)
        for option, name in preset.extractors.items()
    }


def _stand_in(name: str, quick: bool, folder: Path) -> str:
    """Random weights in the shape of a preset's extractor: DINOv2-small, or else one of timm's."""
    if quick:
        return save_random_extractor(folder / "test_resnet", "test_resnet")
    if name.startswith("timm/"):
        architecture = name.removeprefix("timm/").partition(".")[0]
        return save_random_extractor(folder / architecture, architecture)
    import transformers

    shape = {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 518}
    config = transformers.AutoConfig.for_model("dinov2", **shape)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "dinov2")
    return str(folder / "dinov2")
