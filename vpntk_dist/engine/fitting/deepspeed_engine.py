"""DeepSpeed as the engine of `fit`: ZeRO 1 or 2, in fp32 or bf16."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.fitting.ddp_engine import MOMENTS, make_optimizer
from vpntk_dist.engine.prompts import Settings

#: The trainer cuts the batch and sets the learning rate. DeepSpeed would clip gradients unless told not to.
_OURS = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
}
_REFUSED = ("optimizer", "scheduler", "train_batch_size", *_OURS)
#: DeepSpeed's own default would set aside 2 GB for each bucket.
_BUCKETS = {"reduce_bucket_size": 2**22, "allgather_bucket_size": 2**22}


def read_config(path: str | Path | None) -> Json:
    """The user's JSON with our part added. It does not import DeepSpeed, so mistakes are found quickly."""
    if find_spec("deepspeed") is None:
        raise UserError("--engine deepspeed needs DeepSpeed. Install it with: pip install 'vpntk[deepspeed]'")
    try:
        config = {} if path is None else json.loads(Path(path).read_bytes())
        zero = {"stage": 1, **_BUCKETS, **config.get("zero_optimization", {})}
        half = config.get("fp16", {}).get("enabled")
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a DeepSpeed configuration ({error}). See the examples in launch/.") from None
    if zero["stage"] not in (1, 2) or half:
        raise UserError(f"{path} must ask for ZeRO stage 1 or 2, in fp32 or bf16. See the examples in launch/.")
    if clashes := [key for key in _REFUSED if key in config and config[key] != _OURS.get(key)]:
        raise UserError(f"{path} sets {clashes[0]}, which is fit's to decide. Remove it, and use fit's flags.")
    return config | _OURS | {"zero_optimization": zero}


class DeepSpeedEngine:
    def __init__(self, prompt: nn.Module, settings: Settings, ranks: Ranks, config: str | Path | None) -> None:
        options = ranks.each(lambda: read_config(config))
        deepspeed = _started(ranks)
        self.prompt = prompt
        self.device = ranks.device
        self.access = deepspeed.utils
        self.optimizer = make_optimizer(prompt, settings)
        self.moments = MOMENTS if settings.optimizer == "adam" else ()
        weights = {name: weight.detach().clone() for name, weight in prompt.named_parameters()}
        buffers = [(module, dict(module.named_buffers(recurse=False))) for module in prompt.modules()]
        self.engine = deepspeed.initialize(model=prompt, optimizer=self.optimizer, config=options)[0]
        # With bf16, DeepSpeed rounds all it finds. What was read from the release and the master weights stay in fp32.
        for module, own in buffers:
            for name, buffer in own.items():
                setattr(module, name, buffer)
        for name, weight in prompt.named_parameters():
            self.access.safe_set_full_fp32_param(weight, weights[name])

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        self.engine.set_gradient_accumulation_boundary(last)
        yield

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        half = self.engine.bfloat16_enabled()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=half):
            # DeepSpeed's own forward would switch autocast off again.
            return self.prompt(labels, noise) if half else self.engine(labels, noise)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)

    def step(self, lr: float) -> None:
        self.optimizer.param_groups[0]["lr"] = lr
        self.engine.step()

    def state(self) -> Tensors:
        state = {}
        for name, weight in self.prompt.named_parameters():
            state[f"weight.{name}"] = self.access.safe_get_full_fp32_param(weight)
            for key in self.moments if self.engine.global_steps else ():
                state[f"{key}.{name}"] = self.access.safe_get_full_optimizer_state(weight, key)
        return state

    def restore(self, state: Tensors, steps: int) -> None:
        with self.micro_batch(last=True):  # The optimiser makes its state in its first step.
            self.engine.backward(sum(weight.sum() for weight in self.prompt.parameters()) * 0)
        self.step(0.0)
        has_moments = any(name.startswith(MOMENTS) for name in state)
        for name, weight in self.prompt.named_parameters():
            self.access.safe_set_full_fp32_param(weight, state[f"weight.{name}"].to(self.device))
            weight.data.copy_(state[f"weight.{name}"])
            for key in self.moments if has_moments else ():
                self.access.safe_set_full_optimizer_state(weight, state[f"{key}.{name}"].to(self.device), key)
        for moments in self.optimizer.state.values():
            if "step" in moments:
                moments["step"].fill_(steps if has_moments else 0)


def _started(ranks: Ranks) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", ranks.device.type)
    os.environ.setdefault("LOCAL_RANK", str(ranks.device.index or 0))
    import deepspeed

    # On a CPU it would spend over a minute compiling this operator, which only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if ranks.device.type == "cuda" else "gloo"
    if not dist.is_initialized():
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(backend)
    return deepspeed
