"""IC-GAN (Casanova et al., 2021), the paper's generator, from a class-conditional BigGAN checkpoint."""

from .generator import load_icgan

__all__ = ["load_icgan"]
