"""Bilinear enlargement and the wavelets' modulus, in PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, interpolate, pad

#: Added under the modulus's root, so that its gradient is finite at zero.
SOFTENING = 1e-10


def stretch(canvas: Tensor, sides: Tensor, out: Tensor) -> None:
    """Fill `out` [n, size, size, 3]. One image at a time keeps a CPU's temporaries in its cache."""
    size = canvas.shape[1]
    for image, side, target in zip(canvas, sides.clamp(0, size).tolist(), out, strict=True):
        if side == 0:
            target.zero_()
            continue
        pixels = image[:side, :side].float()
        if side < size:
            enlarged = interpolate(pixels[None].permute(0, 3, 1, 2), (size, size), mode="bilinear", align_corners=False)
            pixels = enlarged[0].permute(1, 2, 0).clamp_max_(255)
        torch.div(pixels, 255, out=target)


def modulus(maps: Tensor, filters: Tensor, stride: int) -> Tensor:
    side = filters.shape[-1]
    padded = pad(maps, (side // 2,) * 4, mode="replicate").flatten(0, 1)[:, None]
    if maps.device.type == "cpu" and not torch.compiler.is_compiling():
        responses = conv2d(padded, filters, stride=stride)
    else:  # cuDNN rounds to TF32 unless it is told not to, and a traced graph cannot tell it. A product does not.
        windows = padded[:, 0].unfold(1, side, stride).unfold(2, side, stride).flatten(3)
        responses = (windows @ filters.flatten(1).T).permute(0, 3, 1, 2)
    real, imaginary = responses.chunk(2, 1)
    moduli = torch.addcmul(real.square().add_(SOFTENING), imaginary, imaginary).sqrt_()
    return moduli.reshape(-1, maps.shape[1] * moduli.shape[1], *moduli.shape[2:])
