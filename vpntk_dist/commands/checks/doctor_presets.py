"""One preset, small, from shards to samples."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.fit import fit
from vpntk_dist.commands.sample import least_effort, sample
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import open_feature_map
from vpntk_dist.engine.precision import TOLERANCE, largest_error
from vpntk_dist.engine.presets import load_preset
from vpntk_dist.engine.reader import Reader
from vpntk_dist.engine.rounds import exact_rounds
from vpntk_dist.release.release import Release
from vpntk_kernels import uses_triton
from vpntk_shards import open_shards, write_shards

_CLASSES, _IMAGES, _SIZE = ("red", "green"), 16, 8


def check_preset(preset: str, extractor: str, compute: Compute, folder: Path) -> str:
    """Raise if a step fails, or if the private sums on the device are not those of the twins on a CPU in fp32."""
    shards, release, model = folder / "shards", folder / "release", folder / "model"
    shards.mkdir(parents=True)
    rng, labels = np.random.default_rng(0), np.arange(_IMAGES) % len(_CLASSES)
    pixels = rng.integers(0, 128, (_IMAGES, _SIZE, _SIZE, 3)) + 120 * np.eye(3)[labels][:, None, None]
    write_shards(zip(pixels.astype(np.uint8), labels.tolist(), strict=True), shards, _CLASSES)
    backend = "triton" if uses_triton(compute.backend, compute.device) else "torch"  # "auto" would take time to tune.
    common: dict[str, Any] = {"backend": backend, "precision": compute.precision, "batch_size": _IMAGES}
    common["extractor"] = load_preset(preset).extractor and extractor
    made = embed(shards, release, epsilon=100, preset=preset, size=_SIZE, workers=0, **common)
    if made.private["unreadable"]:
        raise ArithmeticError("some images gave features that are not finite")
    loss = fit(release, model, steps=2, bank=4, **common).loss
    if loss is not None and not math.isfinite(loss):
        raise ArithmeticError("the loss is not finite")
    effort = least_effort(load_preset(preset).prompt)
    sample(model, folder / "synthetic", count=4, effort=effort, backend=backend, precision=compute.precision)
    if compute.device.type == "cpu" and backend == "torch" and compute.dtype == torch.float32:
        return "embed, fit and sample ran"

    def sums(compute: Compute) -> dict[str, torch.Tensor]:
        feature_map = open_feature_map(Release.load(release), compute, extractor)
        found = exact_rounds(Reader(open_shards(shards), feature_map, _IMAGES, 0), "image", Ranks(0, 1, compute.device))
        return {"all": torch.cat([view.flatten() for view in found.values()])[None]}

    error = largest_error(sums(compute), sums(Compute(torch.device("cpu"), "torch", "fp32")))
    if not error <= 2 * TOLERANCE:
        raise ArithmeticError(f"the private sums are off by {error:.0%} from those on a CPU")
    return f"embed, fit and sample ran; the sums are {error:.0e} from those on a CPU"
