"""Public randomness. It comes from SHAKE-256, so a seed means the same in every version and on every device."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

#: `noise_rows` seeds a generator for each run of this many rows.
NOISE_RUN = 64
#: A uniform value takes so many of a word's 32 bits, which fp32 holds exactly.
_BITS = 23
#: torch takes seeds below 2⁶³.
_SEED_BYTES = 7


def _stream(key: tuple[object, ...], length: int) -> bytes:
    return hashlib.shake_256("/".join(map(str, key)).encode()).digest(length)


def uniform(shape: tuple[int, ...], *key: object) -> Tensor:
    """fp32 values in (−1, 1), a function of the key alone."""
    bits = np.frombuffer(_stream(key, 4 * math.prod(shape)), dtype="<u4") >> (32 - _BITS)
    return torch.from_numpy((bits.astype(np.float32) + 0.5) / 2 ** (_BITS - 1) - 1).reshape(shape)


def normal(shape: tuple[int, ...], *key: object) -> Tensor:
    """Standard normal fp32 values, a function of the key alone."""
    return (math.sqrt(2) * uniform(shape, *key).double().erfinv()).float()


def derive(*key: object) -> int:
    """A seed for one of torch's generators, for draws that need to repeat only on one installation."""
    return int.from_bytes(_stream(key, _SEED_BYTES), "little")


def noise_rows(rows: range, width: int, device: torch.device, *key: object) -> Tensor:
    """Those rows of an endless standard normal matrix that is named by `key`, whichever rank asks for them."""
    runs = range(rows.start // NOISE_RUN, -(-rows.stop // NOISE_RUN))
    generators = (torch.Generator(device).manual_seed(derive(*key, run)) for run in runs)
    noise = torch.cat([torch.randn(NOISE_RUN, width, device=device, generator=own) for own in generators])
    return noise[rows.start % NOISE_RUN :][: len(rows)]


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Within this, torch's global generators for the CPU and the device start from `seed`."""
    cards = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(cards):
        torch.default_generator.manual_seed(seed)
        if cards:
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def repeatable() -> Iterator[None]:
    """Within this, cuDNN takes algorithms that repeat. Its own `flags` would also switch TF32 on."""
    cudnn = torch.backends.cudnn
    before = (cudnn.benchmark, cudnn.deterministic)
    cudnn.benchmark = False
    cudnn.deterministic = True
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before
