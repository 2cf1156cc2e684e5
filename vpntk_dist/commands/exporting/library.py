"""A linear classifier as an ordinary model of its extractor's own library: timm or transformers."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from vpntk_dist.classifier.linear import LinearClassifier
from vpntk_dist.engine.extractors import POOLED, Extractor, TimmExtractor
from vpntk_dist.engine.precision import probe_images
from vpntk_dist.evaluation.finetune import new_model

logger = logging.getLogger("vpntk")
#: The most by which the library's logits may differ from ours, as a share of the largest.
_TOLERANCE = 1e-2


@torch.no_grad()
def save_model(classifier: LinearClassifier, source: Path, classes: Sequence[str], folder: Path) -> str | None:
    """Write the extractor in `source` with this head, and name its library. None if that has no such classifier."""
    extractor = classifier.extractor
    is_timm = isinstance(extractor, TimmExtractor)
    images = probe_images(extractor.side, torch.device("cpu"))
    expected = extractor(images, [POOLED])[POOLED] @ classifier.weight.T + classifier.bias
    try:
        model = new_model(str(source), len(classes)) if is_timm else _transformers_model(source, classes)
        _set_head(model.get_classifier() if is_timm else model.classifier, classifier.weight, classifier.bias)
        output = model.eval()((images - extractor.mean) / extractor.std)
        error = ((output if is_timm else output.logits) - expected).abs().max() / expected.abs().max()
    except (AttributeError, RuntimeError, ValueError):
        error = torch.inf
    if not error <= _TOLERANCE:
        logger.info("The extractor's library has no classifier of this form, so a PyTorch program is written.")
        return None
    if is_timm:
        _save_timm(model, extractor.side, classifier.shape.enlarging, classes, folder)
        return "timm"
    _save_transformers(model, extractor, classifier.shape.enlarging, folder)
    return "transformers"


def _set_head(head: nn.Module, weight: Tensor, bias: Tensor) -> None:
    """DINOv2's head reads the class token and then the patches' mean, which gets zeros."""
    own_weight, own_bias = head.parameters()
    own_weight.zero_().flatten(1)[:, : weight.shape[1]] = weight
    own_bias.copy_(bias)


def _transformers_model(source: Path, classes: Sequence[str]) -> Any:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(
        source,
        id2label=dict(enumerate(classes)),
        label2id={name: index for index, name in enumerate(classes)},
        ignore_mismatched_sizes=True,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
    )


def _save_timm(model: Any, side: int, enlarging: str, classes: Sequence[str], folder: Path) -> None:
    from timm.models._hub import save_for_hf

    shape = (3, side, side)
    model.pretrained_cfg |= {"input_size": shape, "test_input_size": shape, "crop_pct": 1.0, "test_crop_pct": 1.0}
    model.pretrained_cfg |= {"crop_mode": "center", "interpolation": enlarging}
    save_for_hf(model, str(folder), {"label_names": list(classes)}, safe_serialization=True)


def _save_transformers(model: Any, extractor: Extractor, enlarging: str, folder: Path) -> None:
    from transformers import BitImageProcessor

    model.save_pretrained(folder)
    BitImageProcessor(
        size={"shortest_edge": extractor.side},
        crop_size={"height": extractor.side, "width": extractor.side},
        resample=Image.Resampling[enlarging.upper()],
        image_mean=extractor.mean.flatten().tolist(),
        image_std=extractor.std.flatten().tolist(),
    ).save_pretrained(folder)
