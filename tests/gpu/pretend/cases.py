"""What runs on the pretend GPU: every preset from shards to samples, and faults that it must notice."""

from functools import cache, partial
from unittest import mock

import torch
import triton
import triton.language as tl

from gpu.pretend.counting import classifier_round
from gpu.pretend.descent import UNORDERED
from gpu.pretend.device import counts
from support import make_shards
from vpntk_dist import embed, fit, predict, sample
from vpntk_dist.commands.checks.made_up import on_made_up_images
from vpntk_dist.commands.sample import least_effort
from vpntk_dist.common import registry
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.fitting.training import Trainer
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing import preflight, reader
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.engine.weights import save_random_extractor
from vpntk_dist.methods.vpntk import pixels
from vpntk_dist.release.release import Release
from vpntk_kernels.launch import launch
from vpntk_kernels.tiles import Tile


def all_cases(folder):
    preflight.compare = cache(preflight.compare)  # Its launches are the same for every preset.
    extractor = save_random_extractor(folder / "extractor", "test_resnet")
    presets = registry.PRESETS.names()
    whole = {preset: partial(through_all_steps, preset, extractor, folder / preset) for preset in presets}
    whole["classifier_round"] = partial(classifier_round, folder / "counting")
    return whole | {fault.__name__: fault for fault in (none_for_a_float, cpu_operand, cpu_pointer, cpu_generator)}


def through_all_steps(preset, extractor, folder, card):
    shards, steps, accumulate = make_shards(folder / "shards", 6), [], Trainer.accumulate

    def watched(trainer, noise):
        before = counts.copy()
        loss = accumulate(trainer, noise)
        used = counts - before
        found = {"transfers": used["transfer"], "unordered": sorted(UNORDERED & set(used))}
        steps.append({"recordable": trainer.prompt.recordable, **found})
        return loss

    with (
        mock.patch.object(Ranks, "alone", lambda: Ranks(0, 1, card)),
        mock.patch.object(Trainer, "accumulate", watched),
        mock.patch.object(reader, "CPU_LIMITS", reader.CPU_LIMITS._replace(cached_rows=8)),  # The interpreter is slow.
        mock.patch.object(pixels, "EXAMPLES", 6),
        on_made_up_images(),
    ):
        common = dict.fromkeys(load_preset(preset).extractors, extractor) | {"backend": "triton", "batch_size": 6}
        made = embed(shards, folder / "release", epsilon=100, preset=preset, size=8, workers=0, **common)
        # A step that would be recorded is watched a second time, once it has put its constants on the device.
        count = 1 + load_prompt(load_preset(preset).prompt).recordable
        fitted = fit(folder / "release", folder / "model", steps=count, bank=4, **common)
        effort = least_effort(fitted["prompt"])
        before = counts.copy()
        drawn = sample(folder / "model", folder / "synthetic", count=6, effort=effort, backend="triton")
        unordered = sorted(UNORDERED & set(counts - before))
        if "teacher_recall" in Release.load(folder / "release").describe():
            predict(folder / "release", shards, out=folder / "labels.csv", extractor=common.get("extractor"))
    step = steps[-1] if steps else None
    found = {"unreadable": made["private"]["unreadable"], "loss": fitted["loss"], "count": drawn["count"]}
    return found | {"step": step, "unordered_in_sample": unordered}


@triton.jit
def _fill(out: tl.tensor, value: float, N: tl.constexpr):
    if value is not None:
        tl.store(out + tl.arange(0, N), value)


def none_for_a_float(card):
    """Triton's interpreter and its compiler both accept this. Only its launcher does not."""
    launch(_fill, 1, Tile(1, 16), torch.zeros(16, device=card), None)
    return {}


def cpu_operand(card):
    return {"sum": (torch.ones(2, device=card) + torch.ones(2)).tolist()}


def cpu_pointer(card):
    launch(_fill, 1, Tile(1, 16), torch.zeros(16, device=card), torch.ones(1))
    return {}


def cpu_generator(card):
    return {"drawn": torch.randn(2, device=card, generator=torch.Generator()).tolist()}
