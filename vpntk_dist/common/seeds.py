"""Public randomness. It comes from SHAKE-256, so a seed means the same in every version and on every device."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor


def _stream(key: tuple[object, ...], length: int) -> bytes:
    return hashlib.shake_256("/".join(map(str, key)).encode()).digest(length)


def uniform(shape: tuple[int, ...], *key: object) -> Tensor:
    """fp32 values in (−1, 1), a function of the key alone."""
    bits = np.frombuffer(_stream(key, 4 * math.prod(shape)), dtype="<u4") >> 9
    return torch.from_numpy((bits.astype(np.float32) + 0.5) / 2**22 - 1).reshape(shape)


def normal(shape: tuple[int, ...], *key: object) -> Tensor:
    """Standard normal fp32 values, a function of the key alone."""
    return (math.sqrt(2) * uniform(shape, *key).double().erfinv()).float()


def derive(*key: object) -> int:
    """A seed for one of torch's generators, for draws that need to repeat only on one installation."""
    return int.from_bytes(_stream(key, 7), "little")
