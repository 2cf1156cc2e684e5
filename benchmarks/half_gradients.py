"""How much of a fit's gradient survives the extractor in half precision, on a release that has views of its layers.

python benchmarks/half_gradients.py RELEASE

It takes the first step of the default fit, and looks at the gradient that leaves the extractor for 12 of its images.
"""

import json
import sys
from unittest import mock

import torch
from torch import Tensor

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine import extractors
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import open_feature_map
from vpntk_dist.engine.fitting.ddp_engine import DdpEngine
from vpntk_dist.engine.fitting.training import Trainer
from vpntk_dist.engine.prompts import Context, load_prompt, start_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.release.release import Release

IMAGES = 12


class Seen(Exception):
    """Carries the first micro-batch's gradient out of the step."""


def gradient(release: Release, precision: str) -> Tensor:
    ranks = Ranks.alone()
    name = load_preset(release.recipe.preset).prompt
    feature_map = open_feature_map(release, Compute(ranks.device, precision=precision, training=True))
    context = Context(release, feature_map, load_prompt(name).defaults, ranks)
    prompt = start_prompt(name, context)

    def stop(found: Tensor) -> None:
        raise Seen(found)

    def extract(images: Tensor, names: list[str]) -> dict[str, Tensor]:
        if (images := images.clone()).requires_grad:
            images.register_hook(stop)
        return feature_map.extractor(images, names)

    feature_map.extract = extract
    engine = DdpEngine(prompt, context.settings, ranks)
    try:
        Trainer(prompt, prompt.objective(context), engine, context, IMAGES).step(0)
    except Seen as seen:
        return seen.args[0].flatten().double()
    sys.exit("No gradient passes through the extractor in this release's fit.")


def main(folder: str) -> None:
    release = Release.load(folder)
    found = {precision: gradient(release, precision) for precision in ("fp32", "bf16", "fp16")}
    with mock.patch.object(extractors, "with_scaled_gradients", lambda network, x: network(x)):
        found["fp16 without scaling"] = gradient(release, "fp16")
    for name, values in found.items():
        cosine = torch.cosine_similarity(values, found["fp32"], 0, eps=1e-300)
        print(json.dumps({"precision": name, "zero": (values == 0).double().mean().item(), "cosine": cosine.item()}))


if __name__ == "__main__":
    main(sys.argv[1])
