"""Diffusers pipelines, unconditional or class-conditional, behind a cached bank of images."""

import hashlib
import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ImageOps
from torch import Tensor
from tqdm import tqdm

from vpntk_dist.common.errors import UserError

from .bank import BankGenerator
from .options import positive_integer, split_options

_BATCH = 16
#: DiT's pipeline always uses this label for "no class", so guidance works only for a model with this many classes.
_NULL_CLASS = 1000
_EXAMPLE = "google/ddpm-cifar10-32"


def load_diffusers(text: str, device: torch.device) -> BankGenerator:
    """Load `NAME_OR_PATH[?images=N&steps=N]`: `images` per class in the bank, and `steps` of the sampler."""
    name, options = split_options(text, {"images": "256", "steps": "20"})
    images, steps = positive_integer(options, "images"), positive_integer(options, "steps")
    sampler = _Sampler(name, _load_pipeline(name), images, steps, device)
    return BankGenerator(sampler.key(), sampler.fill, sampler.classes, device)


def _load_pipeline(name: str) -> Any:
    try:
        import diffusers
    except ImportError as error:
        raise UserError(
            f'This generator needs the diffusers extra ({error}). Run pip install ".[diffusers]" in the checkout.'
        ) from error
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(source, use_safetensors=True, low_cpu_mem_usage=False)
    except (OSError, ValueError, RuntimeError, AttributeError, KeyError) as error:
        raise UserError(
            f"Cannot load the diffusers pipeline {name!r}: {error}\nName a model on the Hugging Face Hub, such as "
            f"{_EXAMPLE}, or a folder with model_index.json. Its weights must be safetensors."
        ) from error
    if isinstance(pipeline, diffusers.DDPMPipeline):  # The same weights, with a sampler made for few steps.
        pipeline = diffusers.DDIMPipeline(unet=pipeline.unet, scheduler=pipeline.scheduler)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class _Sampler:
    """Makes the bank of one class from fixed seeds."""

    def __init__(self, name: str, pipeline: Any, images: int, steps: int, device: torch.device) -> None:
        self._name, self._pipeline, self._images, self._steps, self._device = name, pipeline, images, steps, device
        self._accepts = set(inspect.signature(pipeline.__call__).parameters)
        takes_count = self._accepts & {"batch_size", "class_labels"}
        if not takes_count or "output_type" not in self._accepts or self._accepts & {"prompt", "image"}:
            raise UserError(
                f"{name} is a {type(pipeline).__name__}, which does not make images from noise and a class alone. "
                f"Name an unconditional or class-conditional image pipeline, such as {_EXAMPLE}."
            )
        if "class_labels" not in self._accepts:
            self.classes = None
        elif "transformer" in pipeline.components:
            self.classes = pipeline.transformer.config.num_embeds_ada_norm
        else:
            self.classes = pipeline.unet.config.num_class_embeds

    def key(self) -> str:
        """A digest of all that decides the images: weights, configuration and settings, but not the model's name."""
        settings = [type(self._pipeline).__name__, self._images, self._steps, _BATCH, self._device.type]
        digest = hashlib.sha256(json.dumps(settings).encode())
        for role, part in sorted(self._pipeline.components.items()):
            config = {key: value for key, value in getattr(part, "config", {}).items() if not key.startswith("_")}
            digest.update(json.dumps([role, type(part).__name__, config], sort_keys=True, default=str).encode())
            if isinstance(part, torch.nn.Module):
                for tensor in part.state_dict().values():
                    digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    def fill(self, label: int) -> Tensor:
        """The bank of class `label`, as uint8 `[images, 3, side, side]`."""
        images: list[Tensor] = []
        title = f"Sampling class {label}" if self.classes else "Sampling"
        self._pipeline.to(self._device)
        # Some pipelines do not hand their generator to the scheduler, which then draws from the global one.
        with (
            torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
            tqdm(total=self._images, desc=f"{title} (cached for later runs)", unit="image", disable=None) as bar,
        ):
            torch.manual_seed(2 * label)
            rng = torch.Generator().manual_seed(2 * label + 1)
            while count := min(_BATCH, self._images - len(images)):
                images += self._sample(label, count, rng)
                bar.update(count)
        self._pipeline.to("cpu")  # Training needs the accelerator's memory more.
        return torch.stack(images)

    def _sample(self, label: int, count: int, rng: torch.Generator) -> list[Tensor]:
        offered: dict[str, Any] = {"batch_size": count, "num_inference_steps": self._steps, "generator": rng}
        if self.classes:
            offered["class_labels"] = [label] * count
        if self.classes != _NULL_CLASS:
            offered["guidance_scale"] = 1.0
        try:
            output = self._pipeline(output_type="pil", **{key: offered[key] for key in offered.keys() & self._accepts})
        except ValueError as error:
            raise UserError(
                f"{self._name} cannot sample with steps={self._steps}: {error}\n"
                "Set another count with '?steps=N' after the name, or choose another pipeline."
            ) from error
        squares = [ImageOps.fit(image.convert("RGB"), (min(image.size),) * 2) for image in output.images]
        return [torch.from_numpy(np.array(square)).permute(2, 0, 1) for square in squares]
