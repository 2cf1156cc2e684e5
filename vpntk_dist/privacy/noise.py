"""The only place where privacy noise is drawn. Nothing can seed it."""

import math
import secrets

import numpy as np
from randomgen import ChaCha


def grid_step(noise_std: float) -> float:
    """The public power of two, between 2⁻¹⁰ and 2⁻⁹ of the noise, of which every released value is a multiple."""
    return 2.0 ** (math.floor(math.log2(noise_std)) - 9)


def secret_generator() -> np.random.Generator:
    """ChaCha20 under a fresh key that is never stored."""
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))


def add_noise(sums: np.ndarray, noise_std: float) -> np.ndarray:
    """Add Gaussian noise under a fresh secret key, in float64, and round away the low bits."""
    step = grid_step(noise_std)
    noisy = sums.astype(np.float64) + noise_std * secret_generator().standard_normal(sums.shape)
    return np.round(noisy / step) * step + 0.0  # Adding zero turns −0 into 0, whose sign would be one more bit.
