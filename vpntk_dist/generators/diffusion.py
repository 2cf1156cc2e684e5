"""Diffusers pipelines: unconditional, class-conditional or text-to-image.

Diffusion is too slow to run at every training step, so each class's images are sampled once and kept on disk.
"""

import hashlib
import inspect
import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import platformdirs
import torch
from filelock import FileLock, Timeout
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.compute import PRECISIONS, has_bf16

from .base import Draw, Generator, split_options

_logger = logging.getLogger("vpntk")
CLASS_NAME = "{class}"
DEFAULT_CAPTION = f"a photo of {CLASS_NAME}"
CAPTION_NEEDS_TEXT = "--caption is for a text-to-image pipeline. Give --generator diffusers:NAME, or leave it out."
#: Images sampled at once. Text-to-image models draw much larger ones.
_BATCH = 16
_TEXT_BATCH = 4
#: Their images are kept at this side, or at the release's if that is larger.
_KEPT_SIDE = 256
#: DiT's pipeline always uses this label for "no class", so guidance works only for a model with this many classes.
_NULL_CLASS = 1000
#: Enough for a model that was not distilled.
_STEPS = 20
#: What marks one that was, in its name or in that of its scheduler.
_DISTILLED = re.compile(r"turbo|lightning|schnell|hyper|sdxs|dmd|lcm|tcd", re.IGNORECASE)
_EXAMPLE = "google/ddpm-cifar10-32"


class CachedGenerator(Generator):
    """Draws with replacement from each class's images, which are sampled when first needed, into a file a batch.

    `fill(label, number)` returns that batch as uint8 `[sizes[number], 3, side, side]`, and must depend on nothing else
    but `key`. It never sees the caller's `rng`, so a warm cache and a cold one give the same images.
    """

    when_empty = (
        "The pipeline drew only black images, as pipelines do when their content filter objects or their numbers "
        "overflow. Try another --caption, precision=fp32, or another pipeline."
    )

    def __init__(
        self, key: str, fill: Callable[[int, int], Tensor], sizes: list[int], classes: int | None, device: torch.device
    ) -> None:
        self.classes = classes
        self._folder = platformdirs.user_cache_path("vpntk") / "banks" / key
        self._fill = fill
        self._sizes = sizes
        self._device = device
        self._banks: dict[int, Tensor] = {}

    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        if len(labels) == 0:  # Only a bank knows the side.
            return self._bank(next(iter(self._banks), 0))[:0].to(self._device) / 255
        banks = [self._bank(label if self.classes else 0) for label in labels.tolist()]
        draws = torch.randint(max(map(len, banks)), (len(banks),), generator=rng).tolist()
        images = [bank[draw % len(bank)] for bank, draw in zip(banks, draws, strict=True)]
        return torch.stack(images).to(self._device) / 255

    def plan_survey(self, count: int, rng: torch.Generator) -> Iterator[Draw]:
        """Class after class, since they are sampled in batches. The release's own classes all get a part."""

        def draw(label: int, number: int, most: int) -> Tensor:
            return self._batch(label, number)[:most].to(self._device) / 255

        labels = torch.randperm(self.classes or 1, generator=rng).tolist()
        for done, label in enumerate(labels):
            sharers = len(labels) - done if self.has_release_classes else 1
            wanted = min(sum(self._sizes), math.ceil(count / sharers))
            count -= wanted
            for number, start in enumerate(range(0, wanted, self._sizes[0])):
                yield partial(draw, label, number, wanted - start)

    def _bank(self, label: int) -> Tensor:
        if label not in self._banks:
            numbers = range(len(self._sizes))
            with Ranks.alone().progress("diffusers (cached for later runs)", len(numbers), "batch") as progress:
                for number in numbers:
                    with suppress(Timeout):  # Another rank is at this batch, so this one goes on to the next.
                        self._batch(label, number, wait=False)
                    progress.update()
            images = torch.cat([self._batch(label, number) for number in numbers])
            if len(images) == 0:
                raise UserError(self.when_empty)
            self._banks[label] = images
        return self._banks[label]

    def _batch(self, label: int, number: int, wait: bool = True) -> Tensor:
        """Its images that are not black."""
        file = self._folder / f"{label}-{number}.safetensors"
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock"), blocking=wait):
            with suppress(FileNotFoundError, SafetensorError):  # A file that was cut short is made again.
                return load_file(file)["images"]
            images = self._fill(label, number)
            shown = images[images.flatten(1).any(1).bool()]
            if black := len(images) - len(shown):
                _logger.warning("%d of a batch of the generator's images are black, and are left out.", black)
            save_file({"images": shown.contiguous()}, file)
            return shown


def load_diffusers(
    text: str, device: torch.device, size: int, classes: Sequence[str], caption: str | None
) -> CachedGenerator:
    """Load `NAME_OR_PATH[?images=N&steps=N&guidance=G&precision=P]`."""
    request = _Request.parse(text)
    if caption is not None and set("{}") & set(caption.replace(CLASS_NAME, "")):
        raise UserError(f"--caption {caption!r} has braces other than {CLASS_NAME}. Write it like {DEFAULT_CAPTION!r}.")
    pipeline = _load_pipeline(request, device)
    sampler: _Sampler
    if "prompt" in _parameters(pipeline):
        sampler = _TextSampler(request, pipeline, device, size, classes, caption or DEFAULT_CAPTION)
    elif caption is None:
        sampler = _ClassSampler(request, pipeline, device)
    else:
        raise UserError(f"{request.name} reads no text. {CAPTION_NEEDS_TEXT}")
    generator = CachedGenerator(sampler.key(), sampler.fill, sampler.sizes, sampler.classes, device)
    generator.has_release_classes = isinstance(sampler, _TextSampler)
    return generator


@dataclass(frozen=True)
class _Request:
    """A pipeline's name, and the options that follow it."""

    name: str
    #: For each class.
    images: int
    steps: int | None
    guidance: float | None
    dtype: torch.dtype | None

    @classmethod
    def parse(cls, text: str) -> Self:
        name, options = split_options(text, {"images": "256", "steps": "", "guidance": "", "precision": ""})

        def wrong(key: str, wanted: str) -> UserError:
            return UserError(f"The generator option {key} is {options[key]!r}. Set it to {wanted}.")

        for key in ("images", "steps"):
            if options[key] and not (options[key].isdecimal() and int(options[key])):
                raise wrong(key, "a whole number of at least 1")
        if options["precision"] not in ("", *PRECISIONS):
            raise wrong("precision", " or ".join(PRECISIONS))
        try:
            guidance = float(options["guidance"]) if options["guidance"] else None
        except ValueError:
            guidance = math.nan
        if guidance is not None and not 0 <= guidance < math.inf:
            raise wrong("guidance", "a number of at least 0")
        steps = int(options["steps"]) if options["steps"] else None
        return cls(name, int(options["images"]), steps, guidance, PRECISIONS.get(options["precision"]))


def _load_pipeline(request: _Request, device: torch.device) -> Any:
    try:
        import diffusers
    except ImportError as error:
        raise UserError(
            f'This generator needs the diffusers extra ({error}). Run pip install ".[diffusers]" in the checkout.'
        ) from error
    name = request.name
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        dtype = request.dtype or _usual_dtype(diffusers.DiffusionPipeline.load_config(source), device)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            source, use_safetensors=True, dtype=dtype, low_cpu_mem_usage=False
        )
    except (OSError, ValueError, RuntimeError, AttributeError, KeyError, ImportError, SafetensorError) as error:
        raise UserError(
            f"Cannot load the diffusers pipeline {name!r}: {error}\nName a model on the Hugging Face Hub, such as "
            f"{_EXAMPLE}, or a folder with model_index.json. Its weights must be safetensors."
        ) from error
    if isinstance(pipeline, diffusers.DDPMPipeline):  # The same weights, with a sampler made for few steps.
        pipeline = diffusers.DDIMPipeline(unet=pipeline.unet, scheduler=pipeline.scheduler)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _usual_dtype(parts: dict[str, Any], device: torch.device) -> torch.dtype:
    """Large text encoders overflow in fp16. Pipelines without one hand their images to NumPy, which has no bf16."""
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if "text_encoder" in parts and has_bf16(device) else torch.float16


def _steps(request: _Request, pipeline: Any) -> int:
    """A distilled model is ruined by the usual steps and guidance, and its files seldom say which it needs."""
    own = inspect.signature(pipeline.__call__).parameters.get("num_inference_steps")
    if own is not None and isinstance(own.default, int) and own.default < _STEPS:
        return request.steps or own.default
    is_unset = None in (request.steps, request.guidance) and "prompt" in _parameters(pipeline)
    if is_unset and (sign := _sign_of_distilling(request.name, pipeline)):
        raise UserError(
            f"By its {sign}, {request.name} is made for few steps and little guidance. Give both as its model card "
            "says, such as '?steps=1&guidance=0' for SD-Turbo or SDXL-Turbo, or '?steps=4&guidance=0' for FLUX-schnell."
        )
    return request.steps or _STEPS


def _sign_of_distilling(name: str, pipeline: Any) -> str | None:
    *folders, last = Path(name).expanduser().absolute().parts
    names = [last, *(folder for folder in folders if folder.startswith("models--"))]  # As in the Hub's cache.
    if any(map(_DISTILLED.search, names)):
        return "name"
    scheduler = pipeline.scheduler
    if _DISTILLED.search(type(scheduler).__name__) or scheduler.config.get("timestep_spacing") == "trailing":
        return "scheduler"
    transformer = pipeline.components.get("transformer")
    is_schnell = type(pipeline).__name__ == "FluxPipeline" and not transformer.config.guidance_embeds
    return "configuration" if is_schnell or pipeline.config.get("is_distilled") else None


def _parameters(pipeline: Any) -> set[str]:
    return set(inspect.signature(pipeline.__call__).parameters)


class _Sampler:
    """Makes the images of one class from fixed seeds."""

    classes: int | None = None
    batch = _BATCH

    def __init__(self, request: _Request, pipeline: Any, device: torch.device) -> None:
        self._request = replace(request, steps=_steps(request, pipeline))
        self.sizes = [min(self.batch, request.images - start) for start in range(0, request.images, self.batch)]
        self._pipeline = pipeline
        self._device = device

    def key(self) -> str:
        """A digest of all that decides the images: weights, configuration and settings, but not the model's name."""
        digest = hashlib.sha256(json.dumps(self._settings()).encode())
        for role, part in sorted(self._pipeline.components.items()):
            config = getattr(part, "config", {})
            config = config.to_dict() if hasattr(config, "to_dict") else config
            config = {key: value for key, value in config.items() if not key.startswith("_")}
            digest.update(json.dumps([role, type(part).__name__, config], sort_keys=True, default=str).encode())
            if isinstance(part, torch.nn.Module):
                for tensor in part.state_dict().values():
                    digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    def fill(self, label: int, number: int) -> Tensor:
        """A batch of the images of class `label`, as uint8 `[n, 3, side, side]`."""
        self._pipeline.to(self._device)
        # Some pipelines do not hand their generator to the scheduler, which then draws from the global one.
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(seeds.derive("scheduler", label, number))
            rng = torch.Generator().manual_seed(seeds.derive("pipeline", label, number))
            return torch.stack(self._sample(label, self.sizes[number], rng))

    def _settings(self) -> list[object]:
        request = self._request
        guidance = [] if request.guidance is None else [request.guidance]
        return [type(self._pipeline).__name__, request.images, request.steps, self.batch, self._device.type, *guidance]

    def _condition(self, label: int, count: int) -> dict[str, Any]:
        """The pipeline's arguments that ask for `count` images of a class."""
        raise NotImplementedError

    def _side(self, image: Image.Image) -> int:
        return min(image.size)

    def _sample(self, label: int, count: int, rng: torch.Generator) -> list[Tensor]:
        request = self._request
        offered = self._condition(label, count) | {"num_inference_steps": request.steps, "generator": rng}
        if request.guidance is not None:
            offered["guidance_scale"] = request.guidance
        accepted = {key: offered[key] for key in offered.keys() & _parameters(self._pipeline)}
        try:
            images = self._pipeline(output_type="pil", **accepted).images
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(
                f"{request.name} cannot sample with steps={request.steps}: {error}\n"
                "Set another count with '?steps=N' after the name, or choose a pipeline that makes still images and "
                "needs no input image."
            ) from error
        squares = [ImageOps.fit(image.convert("RGB"), (self._side(image),) * 2) for image in images]
        return [torch.from_numpy(np.array(square)).permute(2, 0, 1) for square in squares]


class _ClassSampler(_Sampler):
    """For a pipeline with classes of its own, or with none."""

    def __init__(self, request: _Request, pipeline: Any, device: torch.device) -> None:
        super().__init__(request, pipeline, device)
        accepts = _parameters(pipeline)
        takes_count = accepts & {"batch_size", "class_labels"}
        if not takes_count or "output_type" not in accepts or "image" in accepts:
            raise UserError(
                f"{request.name} is a {type(pipeline).__name__}, which does not make images from noise and a class "
                f"alone. Name a text-to-image, class-conditional or unconditional pipeline, such as {_EXAMPLE}."
            )
        if "class_labels" not in accepts:
            self.classes = None
        elif "transformer" in pipeline.components:
            self.classes = pipeline.transformer.config.num_embeds_ada_norm
        else:
            self.classes = pipeline.unet.config.num_class_embeds

    def _condition(self, label: int, count: int) -> dict[str, Any]:
        condition: dict[str, Any] = {"batch_size": count}
        if self.classes:
            condition["class_labels"] = [label] * count
        if self.classes != _NULL_CLASS:
            condition["guidance_scale"] = 1.0
        return condition


class _TextSampler(_Sampler):
    """Each of the release's classes has a caption. One that names no class serves them all."""

    batch = _TEXT_BATCH

    def __init__(
        self, request: _Request, pipeline: Any, device: torch.device, size: int, classes: Sequence[str], caption: str
    ) -> None:
        super().__init__(request, pipeline, device)
        self._kept_side = max(size, _KEPT_SIDE)
        self._captions = [caption]
        if CLASS_NAME in caption:
            if not classes:
                raise UserError(f"The caption {caption!r} needs the names of the classes. Give them as `classes`.")
            self._captions = [caption.replace(CLASS_NAME, name) for name in classes]
            self.classes = len(classes)

    def _settings(self) -> list[object]:
        return [*super()._settings(), self._captions, self._kept_side]

    def _condition(self, label: int, count: int) -> dict[str, Any]:
        return {"prompt": [self._captions[label]] * count}

    def _side(self, image: Image.Image) -> int:
        return min(*image.size, self._kept_side)
