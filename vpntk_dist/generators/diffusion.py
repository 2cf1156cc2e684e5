"""Diffusers pipelines: unconditional, class-conditional or text-to-image.

Diffusion is too slow to run at every training step, so each class's images are sampled once and kept on disk.
"""

import hashlib
import inspect
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import platformdirs
import torch
from filelock import FileLock
from PIL import Image, ImageOps
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks

from .base import BATCH, Generator, split_options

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
_PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_EXAMPLE = "google/ddpm-cifar10-32"


class CachedGenerator(Generator):
    """Draws with replacement from one file of images per class, made when the class is first asked for.

    `fill(label)` returns the class's uint8 `[images, 3, side, side]`, and must depend on nothing but `key` and `label`.
    It never sees the caller's `rng`, so a warm cache and a cold one give the same images.
    """

    def __init__(self, key: str, fill: Callable[[int], Tensor], classes: int | None, device: torch.device) -> None:
        self.classes = classes
        self._folder = platformdirs.user_cache_path("vpntk") / "banks" / key
        self._fill = fill
        self._device = device
        self._banks: dict[int, Tensor] = {}

    def generate(self, labels: Tensor, rng: torch.Generator) -> Tensor:
        if len(labels) == 0:  # Only a bank knows the side.
            return self._bank(next(iter(self._banks), 0))[:0].to(self._device) / 255
        banks = [self._bank(label if self.classes else 0) for label in labels.tolist()]
        draws = torch.randint(max(map(len, banks)), (len(banks),), generator=rng).tolist()
        images = [bank[draw % len(bank)] for bank, draw in zip(banks, draws, strict=True)]
        return torch.stack(images).to(self._device) / 255

    def survey(self, count: int, rng: torch.Generator) -> Iterator[Tensor]:
        """Class after class, since each is sampled all at once. The release's own classes all get a part."""
        labels = torch.randperm(self.classes or 1, generator=rng).tolist()
        for done, label in enumerate(labels):
            sharers = len(labels) - done if self.has_release_classes else 1
            images = self._bank(label)[: math.ceil(count / sharers)]
            yield from (batch.to(self._device) / 255 for batch in images.split(BATCH))
            count -= len(images)
            if not count:
                return

    def _bank(self, label: int) -> Tensor:
        if label not in self._banks:
            file = self._folder / f"{label}.safetensors"
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                self._banks[label] = self._read_or_fill(file, label)
        return self._banks[label]

    def _read_or_fill(self, file: Path, label: int) -> Tensor:
        if file.exists():
            try:
                return load_file(file)["images"]
            except SafetensorError:
                _logger.warning("The cached images in %s are damaged, so they are sampled again.", file)
        images = self._fill(label).contiguous()
        partial = file.with_suffix(".partial")
        save_file({"images": images}, partial)
        partial.replace(file)
        return images


def load_diffusers(
    text: str, device: torch.device, size: int, classes: Sequence[str], caption: str | None
) -> CachedGenerator:
    """Load `NAME_OR_PATH[?images=N&steps=N&guidance=G&precision=P]`."""
    request = _Request.parse(text)
    if caption is not None and set("{}") & set(caption.replace(CLASS_NAME, "")):
        raise UserError(f"--caption {caption!r} has braces other than {CLASS_NAME}. Write it like {DEFAULT_CAPTION!r}.")
    pipeline = _load_pipeline(request)
    sampler: _Sampler
    if "prompt" in _parameters(pipeline):
        sampler = _TextSampler(request, pipeline, device, size, classes, caption or DEFAULT_CAPTION)
    elif caption is None:
        sampler = _ClassSampler(request, pipeline, device)
    else:
        raise UserError(f"{request.name} reads no text. {CAPTION_NEEDS_TEXT}")
    generator = CachedGenerator(sampler.key(), sampler.fill, sampler.classes, device)
    generator.has_release_classes = isinstance(sampler, _TextSampler)
    return generator


@dataclass(frozen=True)
class _Request:
    """A pipeline's name, and the options that follow it."""

    name: str
    #: For each class.
    images: int
    steps: int
    guidance: float | None
    dtype: torch.dtype

    @classmethod
    def parse(cls, text: str) -> Self:
        name, options = split_options(text, {"images": "256", "steps": "20", "guidance": "", "precision": "fp32"})

        def wrong(key: str, wanted: str) -> UserError:
            return UserError(f"The generator option {key} is {options[key]!r}. Set it to {wanted}.")

        for key in ("images", "steps"):
            if not options[key].isdecimal() or int(options[key]) < 1:
                raise wrong(key, "a whole number of at least 1")
        if options["precision"] not in _PRECISIONS:
            raise wrong("precision", " or ".join(_PRECISIONS))
        try:
            guidance = float(options["guidance"]) if options["guidance"] else None
        except ValueError:
            guidance = math.nan
        if guidance is not None and not 0 <= guidance < math.inf:
            raise wrong("guidance", "a number of at least 0")
        return cls(name, int(options["images"]), int(options["steps"]), guidance, _PRECISIONS[options["precision"]])


def _load_pipeline(request: _Request) -> Any:
    try:
        import diffusers
    except ImportError as error:
        raise UserError(
            f'This generator needs the diffusers extra ({error}). Run pip install ".[diffusers]" in the checkout.'
        ) from error
    name = request.name
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            source, use_safetensors=True, dtype=request.dtype, low_cpu_mem_usage=False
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


def _parameters(pipeline: Any) -> set[str]:
    return set(inspect.signature(pipeline.__call__).parameters)


class _Sampler:
    """Makes the images of one class from fixed seeds."""

    classes: int | None = None
    batch = _BATCH

    def __init__(self, request: _Request, pipeline: Any, device: torch.device) -> None:
        self._request = request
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

    def fill(self, label: int) -> Tensor:
        """The images of class `label`, as uint8 `[images, 3, side, side]`."""
        wanted = self._request.images
        images: list[Tensor] = []
        title = f"diffusers, class {label}" if self.classes else "diffusers"
        self._pipeline.to(self._device)
        # Some pipelines do not hand their generator to the scheduler, which then draws from the global one.
        with (
            torch.random.fork_rng([self._device] if self._device.type == "cuda" else []),
            Ranks.alone().progress(f"{title} (cached for later runs)", wanted, "image") as progress,
        ):
            torch.manual_seed(2 * label)
            rng = torch.Generator().manual_seed(2 * label + 1)
            for start in range(0, wanted, self.batch):
                count = min(self.batch, wanted - start)
                images += self._sample(label, count, rng)
                progress.update(count)
        self._pipeline.to("cpu")  # Training needs the accelerator's memory more.
        shown = [image for image in images if image.any()]
        if not shown:
            raise UserError(
                f"{self._request.name} drew only black images, as pipelines do when their content filter objects or "
                "their numbers overflow. Try another --caption, precision=fp32, or another pipeline."
            )
        if len(shown) < wanted:
            _logger.warning("%d of the generator's %d images are black, and are left out.", wanted - len(shown), wanted)
        return torch.stack(shown)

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
