"""Frozen timm and Hugging Face vision models behind one interface."""

import inspect
import json
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.fusion import fuse_conv_bn_eval

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.resampling import resize
from vpntk_dist.engine.weights import Weights

POOLED = "pooled"
#: Stored releases name the layers `stage0`, `stage1`, …
LAYER = "stage"
#: For a model that does not say how its inputs are normalised.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
#: The powers of two to which a row's largest gradient is brought in fp16. The next is tried for rows that overflow.
_EXPONENTS = (8, 2, -4, -10)
_SMALLEST_GRADIENT = 2.0**-100

Network = Callable[[Tensor], Sequence[Tensor]]


class Extractor(nn.Module):
    """Images in [0, 1] to `pooled` features [n, d] and layers `stage0`, `stage1`, … [n, c, h, w]."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, side: int, mean: Any, std: Any, patch: int | None = 1) -> None:
        """It takes sides that are multiples of `patch`. With None, it takes `side` alone."""
        super().__init__()
        self.model: Any = model
        self.patch = patch
        self.side = side if patch is None else self.nearest_side(side)
        self._compiled: Callable[..., tuple[Tensor | None, list[Tensor]]] | None = None
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    @property
    def dtype(self) -> torch.dtype:
        return self.mean.dtype

    @property
    def is_convolutional(self) -> bool:
        return self.patch == 1

    def nearest_side(self, side: int | None) -> int:
        if side is None or self.patch is None:
            return self.side
        return self.patch * max(1, round(side / self.patch))

    def use_compiled(self) -> None:
        """Each new shape of the input is then compiled on first use."""
        self._compiled = torch.compile(self.run, dynamic=False)

    def forward(self, images: Tensor, names: Collection[str], side: int | None = None) -> Tensors:
        """Outputs are in `dtype`, except that fp16 is widened where a gradient will come back through it."""
        layers, pool = self.wanted(names)
        order = [f"{LAYER}{layer}" for layer in layers] + [POOLED] * pool

        x = (resize(images, self.nearest_side(side)) - self.mean) / self.std
        scaled = self.dtype == torch.float16 and x.requires_grad
        # Scaling may repeat the backward pass, which a compiled one does not allow.
        run = self.run if scaled else self._compiled or self.run

        def network(x: Tensor) -> list[Tensor]:
            x = x.to(self.dtype).contiguous(memory_format=torch.channels_last)
            pooled, maps = run(x, layers, pool)
            return maps if pooled is None else [*maps, pooled]

        return dict(zip(order, with_scaled_gradients(network, x) if scaled else network(x), strict=True))

    @staticmethod
    def wanted(names: Collection[str]) -> tuple[list[int], bool]:
        """The names as `run` takes them."""
        return sorted(int(name.removeprefix(LAYER)) for name in names if name != POOLED), POOLED in names

    def run(self, x: Tensor, layers: list[int], pool: bool) -> tuple[Tensor | None, list[Tensor]]:
        raise NotImplementedError

    def last_layer(self) -> int:
        """The number of its deepest layer."""
        raise NotImplementedError

    def _blank(self) -> Tensor:
        return self.mean.expand(1, 3, self.side, self.side)


class TimmExtractor(Extractor):
    def run(self, x: Tensor, layers: list[int], pool: bool) -> tuple[Tensor | None, list[Tensor]]:
        if not layers:
            return self.model(x), []
        if not pool:
            return None, self.model.forward_intermediates(x, indices=layers, stop_early=True, intermediates_only=True)
        last, maps = self.model.forward_intermediates(x, indices=layers)
        return self.model.forward_head(last), maps

    def last_layer(self) -> int:
        return len(self.model.forward_intermediates(self._blank(), intermediates_only=True)) - 1


class TransformersExtractor(Extractor):
    def run(self, x: Tensor, layers: list[int], pool: bool) -> tuple[Tensor | None, list[Tensor]]:
        output = self._output(x, bool(layers))
        last = output.last_hidden_state
        # The model's own pooler is avoided: checkpoints often lack its weights, which would then be random.
        grid = self._as_map(last)
        pooled = last[:, 0] if last.numel() > grid.numel() else grid.mean((2, 3))
        return pooled if pool else None, [self._as_map(output.hidden_states[layer]) for layer in layers]

    def last_layer(self) -> int:
        return len(self._output(self._blank(), with_layers=True).hidden_states) - 1

    def _output(self, x: Tensor, with_layers: bool) -> Any:
        takes = inspect.signature(self.model.forward).parameters
        options: dict[str, Any] = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        if self.model.config.model_type == "vit_mae":  # It shuffles its patches by sorting this, even to mask none.
            patches = (x.shape[-1] // self.model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=x.device, dtype=torch.float32).expand(len(x), -1)
        return self.model(pixel_values=x, output_hidden_states=with_layers, **options)

    @staticmethod
    def _as_map(hidden: Tensor) -> Tensor:
        """Lay tokens out on their grid, without the class and register tokens that come first."""
        if hidden.ndim == 4:
            return hidden
        side = int(hidden.shape[1] ** 0.5)
        return hidden[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))


def load_extractor(weights: Weights, side: int, device: torch.device, dtype: torch.dtype) -> Extractor:
    """The model in eval mode, fed at `side` or the nearest size that it accepts."""
    try:
        is_timm = "architecture" in json.loads((weights.folder / "config.json").read_bytes())
        extractor = (_load_timm if is_timm else _load_transformers)(weights, side)
    except Exception as error:  # Both libraries raise many kinds of error for a folder that they cannot read.
        raise UserError(
            f"{weights.folder} cannot be loaded as a vision model ({str(error).splitlines()[0]}). "
            "Give a timm or Hugging Face vision model as --extractor."
        ) from None
    extractor.eval().requires_grad_(False).to(device, dtype)
    return extractor.to(memory_format=torch.channels_last)


def _load_timm(weights: Weights, side: int) -> Extractor:
    import timm

    model: Any = timm.create_model(f"local-dir:{weights.folder}", pretrained=True).eval()
    model.reset_classifier(0)
    if isinstance(model, timm.models.ResNet):
        _fold_norms(model)
    config = model.pretrained_cfg
    if config.get("fixed_input_size"):
        return TimmExtractor(model, config["input_size"][-1], config["mean"], config["std"], patch=None)
    return TimmExtractor(model, side, config["mean"], config["std"])


def _load_transformers(weights: Weights, side: int) -> Extractor:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading = transformers.AutoModel.from_pretrained(
        weights.folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
    )
    # A matrix that the checkpoint lacks would be drawn anew at each load. As NaN, it is noticed if it is ever used.
    for name, parameter in model.named_parameters():
        if name in loading["missing_keys"] and parameter.ndim > 1:
            parameter.data.fill_(torch.nan)
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = 0.0
    model = getattr(model, "vision_model", model)
    if model.main_input_name != "pixel_values":
        raise ValueError("it does not take images")
    file = weights.folder / "preprocessor_config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    mean = config.get("image_mean", IMAGENET_MEAN)
    std = config.get("image_std", IMAGENET_STD)
    return TransformersExtractor(model, side, mean, std, getattr(model.config, "patch_size", 1))


def _fold_norms(resnet: nn.Module) -> None:
    """Fold each batch norm into the convolution before it. In timm's ResNet, modules run in the order declared."""
    for parent in list(resnet.modules()):
        children = list(parent.named_children())
        for (first, conv), (second, norm) in pairwise(children):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())


def with_scaled_gradients(network: Network, x: Tensor) -> Sequence[Tensor]:
    """`network(x)` in fp32, for fp32 `x`. No row of its outputs may depend on another row of `x`.

    This is loss scaling for a frozen fp16 network. Each row gets its own power of two, from its own gradient. So no
    step is skipped, the optimiser knows nothing of it, and it does not matter how a batch is cut among ranks.
    """
    return _Scaled.apply(network, x)


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: Network, x: Tensor) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            outputs = network(x)
        ctx.save_for_backward(x, *outputs)
        return tuple(output.detach().float() for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor | None]:
        x, *outputs = ctx.saved_tensors
        largest = torch.stack([grad.flatten(1).abs().amax(1) for grad in grads]).amax(0)
        unit = largest.clamp_min(_SMALLEST_GRADIENT).log2().ceil().neg().exp2()
        result = torch.full_like(x, torch.nan)
        for exponent in _EXPONENTS:
            scale = unit * 2.0**exponent
            scaled = [(g * _by_row(scale, g)).to(output.dtype) for g, output in zip(grads, outputs, strict=True)]
            found = torch.autograd.grad(outputs, x, scaled, retain_graph=True)[0] / _by_row(scale, x)
            result = torch.where(_by_row(_finite(result), x), result, found)
            if _finite(result).all():
                break
        return None, result


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def _finite(rows: Tensor) -> Tensor:
    return rows.isfinite().flatten(1).all(1)
