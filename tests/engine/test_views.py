import pytest
import torch

from vpntk_dist.common import seeds
from vpntk_dist.engine.views import Target
from vpntk_dist.methods.images.spectrum import Spectrum
from vpntk_dist.methods.images.style import Style
from vpntk_dist.methods.rivals.embeddings import Fourier, Hermite
from vpntk_dist.release.recipe import ViewSpec

ROWS = (seeds.uniform((5, 12), "rows") + 1) / 2
GAPS = (ROWS[:, None] - ROWS).square()


def kernel_of(view):
    features = view.sums(ROWS, Target(torch.arange(5), torch.ones(5), 5, "torch"))
    return features @ features.T


def test_fourier_features_give_the_gaussian_kernel():
    view = Fourier(ViewSpec("f", "fourier", 1, options={"frequencies": 20_000, "variance": 0.1}), (12,), 0)
    assert torch.allclose(kernel_of(view), (-GAPS.mean(2) / 0.2).exp(), atol=0.02)


@pytest.mark.parametrize("pairs", [0, 3])
def test_hermite_features_give_the_sum_and_product_kernels(pairs):
    options = {"order": 100, "variance": 0.15, "offset": 0.5, "pairs": pairs}
    view, each = Hermite(ViewSpec("h", "hermite", 1, options=options), (12,), 0), (-GAPS / 0.3).exp()
    expected = each[..., view.pairs].prod(2).mean(2) if pairs else each.mean(2)
    assert torch.allclose(kernel_of(view), expected, atol=1e-4)


@pytest.mark.parametrize("size", [8, 13, 64])
def test_the_spectrum_inverts(size):
    images, spectrum = (seeds.uniform((2, 3, size, size), size) + 1) / 2, Spectrum(size)
    assert torch.allclose(spectrum.to_images(spectrum.from_images(images)), images, atol=1e-5)


def test_an_imposed_style_is_measured_back():
    style = Style(Spectrum(32))
    wanted = seeds.normal((20, len(style.usual)), "style") * 0.7
    found = style.traits(style(style.impose(seeds.normal((20, 3, 32, 32), "field"), style.traits(wanted))))
    assert torch.allclose(found.colour, style.traits(wanted).colour, atol=1e-5)
    assert torch.allclose(found.log_amplitudes, style.traits(wanted).log_amplitudes, atol=1e-3)
    assert (found.correlations - style.traits(wanted).correlations).abs().mean() < 0.05
