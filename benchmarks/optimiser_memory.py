"""The bytes that each rank's optimiser holds under each engine: Adam's moments and any master weights.

torchrun --standalone --nproc-per-node 2 benchmarks/optimiser_memory.py RELEASE
"""

import json
import sys
from pathlib import Path

import torch

from vpntk_dist.common.ranks import Ranks, leave
from vpntk_dist.engine.feature_map import Compute, open_feature_map
from vpntk_dist.engine.fitting.ddp_engine import DdpEngine
from vpntk_dist.engine.fitting.deepspeed_engine import DeepSpeedEngine
from vpntk_dist.engine.fitting.training import Trainer
from vpntk_dist.engine.prompts import Context, load_prompt, start_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.release.release import Release


def held(optimizer: torch.optim.Optimizer, prompt: torch.nn.Module) -> int:
    own = set(prompt.parameters())
    masters = [weight for group in optimizer.param_groups for weight in group["params"] if weight not in own]
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    return sum(tensor.nbytes for tensor in [*masters, *moments])


def main(folder: str) -> None:
    ranks = Ranks.join()
    release = Release.load(folder)
    name = load_preset(release.recipe.preset).prompt
    context = Context(release, open_feature_map(release, Compute(ranks.device)), load_prompt(name).defaults, ranks)
    for config in [None, *sorted((Path(__file__).parents[1] / "launch").glob("zero*.json"))]:
        prompt = start_prompt(name, context)
        objective = prompt.objective(context)
        parts = (prompt, context.settings, ranks)
        engine = DeepSpeedEngine(*parts, config) if config else DdpEngine(*parts)
        Trainer(prompt, objective, engine, context).step(0)
        row = {"engine": config.stem if config else "ddp", "parameters": sum(map(torch.numel, prompt.parameters()))}
        row["bytes_on_each_rank"] = ranks.gather(held(engine.optimizer, prompt))
        if ranks.is_main:
            print(json.dumps(row), flush=True)
    leave()


if __name__ == "__main__":
    main(sys.argv[1])
