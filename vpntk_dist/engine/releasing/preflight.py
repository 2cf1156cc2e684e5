"""The short form of `doctor`, which `embed` runs on every rank before it charges anything. It sees no private data."""

import tempfile
from pathlib import Path

import torch

from vpntk_dist.common.errors import UserError
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.precision import probe_images, require_sound
from vpntk_dist.engine.releasing.decoding import decode_blocks
from vpntk_kernels import compare
from vpntk_shards import open_shards, write_shards

_SIDE = 16


def preflight(feature_map: FeatureMap, workers: int) -> None:
    """Raise UserError if this rank would compute wrongly."""
    compute = feature_map.compute
    for name, ok, detail in compare(compute.device, backend=compute.backend, quick=True):
        if not ok:
            raise UserError(
                f"This machine computes wrongly, so nothing is charged ({name}: {detail}). "
                "Run vpntk doctor. If only Triton's kernels fail, use --backend torch."
            )
    if workers:
        require_workers(compute.device)
    for role, outputs in feature_map.outputs.items():
        require_sound(feature_map.extractor_of(role), outputs)


def require_workers(device: torch.device) -> None:
    """The probe images must come back unchanged from a decoding worker, through shared and pinned memory."""
    pixels = probe_images(_SIDE, torch.device("cpu")).mul(255).byte().permute(0, 2, 3, 1).contiguous()
    with tempfile.TemporaryDirectory() as folder:
        write_shards(((image, 0) for image in pixels.numpy()), Path(folder), ["probe"])
        (block,) = decode_blocks(open_shards(folder), [0], _SIDE, 1, device.type == "cuda")
    if not torch.equal(block["canvas"].to(device, non_blocking=True).cpu(), pixels):
        raise UserError("Images change on their way from a decoding worker to the device. Use --workers 0.")
