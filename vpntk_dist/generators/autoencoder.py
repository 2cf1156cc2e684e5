"""A frozen public autoencoder. Only public images and samples pass through it."""

from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.engine.extractors import resize

EXAMPLE = "stabilityai/sd-vae-ft-mse"
_GPU_BATCH = 16


class Autoencoder:
    """A diffusers `AutoencoderKL`, by its name on the hub or its folder. It takes one image at a time on a CPU."""

    def __init__(self, name: str, device: torch.device) -> None:
        try:
            from diffusers import AutoencoderKL
        except ImportError as error:
            raise UserError(
                f'--autoencoder needs the diffusers extra ({error}). Run pip install ".[diffusers]" in the checkout.'
            ) from error
        source = str(Path(name).expanduser()) if name.startswith("~") else name
        try:
            if (kind := AutoencoderKL.load_config(source).get("_class_name")) != AutoencoderKL.__name__:
                raise ValueError(f"it is a {kind or 'model of another library'}")
            model = AutoencoderKL.from_pretrained(source, use_safetensors=True, low_cpu_mem_usage=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"Cannot load the autoencoder {name!r}: {error}\nName an AutoencoderKL on the Hugging Face Hub, such "
                f"as {EXAMPLE}, or its folder. Its weights must be safetensors."
            ) from error
        self._model = model.requires_grad_(False).to(device, memory_format=torch.channels_last)
        self._stride = 2 ** (len(model.config.block_out_channels) - 1)
        self._batch = 1 if device.type == "cpu" else _GPU_BATCH

    def encode(self, images: Tensor) -> Tensor:
        """The mean latents of images [n, 3, s, s] in [0, 1]. The side is first raised to a multiple of the stride."""
        images = resize(images, -(-images.shape[-1] // self._stride) * self._stride) * 2 - 1
        parts = images.contiguous(memory_format=torch.channels_last).split(self._batch)
        return torch.cat([self._model.encode(part).latent_dist.mean for part in parts])

    def decode(self, latents: Tensor, size: int) -> Tensor:
        images = torch.cat([self._model.decode(part).sample for part in latents.split(self._batch)])
        return resize(images / 2 + 0.5, size)
