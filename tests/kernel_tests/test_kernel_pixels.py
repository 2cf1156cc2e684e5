import pytest
import torch

from kernel_tests.cases import DEVICE
from vpntk_kernels import modulus, reference, stretch


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


def make_canvas(sides, size):
    canvas = torch.randint(256, (len(sides), size, size, 3), generator=torch.Generator().manual_seed(0))
    return canvas.to(DEVICE, torch.uint8), torch.tensor(sides, dtype=torch.int32, device=DEVICE)


def test_matches_bilinear_interpolation(backend, dtype):
    canvas, sides = make_canvas([0, 1, 2, 11, 22, 23], 23)
    images = stretch(canvas, sides, dtype, backend=backend)
    assert images.dtype == dtype and images.is_contiguous(memory_format=torch.channels_last)
    assert (images - reference.stretch(canvas, sides)).abs().max() < max(1e-5, torch.finfo(dtype).eps / 2)
    assert images.min() >= 0 and images.max() <= 1


def test_an_image_that_spans_several_gpu_tiles(gpu_tiles):
    canvas, sides = make_canvas([61], 87)
    assert (
        stretch(canvas, sides, torch.float32, backend="triton") - reference.stretch(canvas, sides)
    ).abs().max() < 1e-5


def test_full_and_empty_squares_are_exact_and_sides_are_clamped(backend):
    canvas, sides = make_canvas([9, 10, 0, -3], 9)
    images = stretch(canvas, sides, torch.float32, backend=backend)
    assert torch.equal(images[:2], (canvas[:2].permute(0, 3, 1, 2).double() / 255).float())
    assert not images[2:].any()


def test_nothing_outside_the_square_has_an_effect(backend):
    canvas, sides = make_canvas([5, 9], 9)
    other = 255 - canvas
    other[0, :5, :5] = canvas[0, :5, :5]
    first, second = (stretch(pixels, sides, torch.float32, backend=backend) for pixels in (canvas, other))
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])


def test_no_images(backend):
    assert stretch(*make_canvas([], 4), torch.float32, backend=backend).shape == (0, 3, 4, 4)


def test_bad_arguments_are_refused():
    canvas, sides = make_canvas([2], 4)
    with pytest.raises(ValueError, match="canvas must be"):
        stretch(canvas[:, :3], sides, torch.float32)
    with pytest.raises(ValueError, match="sides must be"):
        stretch(canvas, sides.long(), torch.float32)
    with pytest.raises(ValueError, match="dtype must be"):
        stretch(canvas, sides, torch.float64)


def waves(n, channels, side, angles=6, window=5):
    generator = torch.Generator().manual_seed(0)
    maps = torch.rand(n, channels, side, side, generator=generator)
    return maps.to(DEVICE), (torch.rand(2 * angles, 1, window, window, generator=generator) - 0.5).to(DEVICE)


@pytest.mark.parametrize("way", ["torch", "triton", "traced"])
@pytest.mark.parametrize(("shape", "stride"), [((3, 2, 7), 1), ((2, 3, 9), 2), ((1, 1, 1), 1), ((1, 1, 6, 17, 3), 3)])
def test_the_modulus_matches_its_reference(way, shape, stride, gpu_tiles, monkeypatch):
    maps, filters = waves(*shape)
    expected = reference.modulus(maps, filters, stride)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: way == "traced")
    found = modulus(maps, filters, stride, backend=way)
    assert found.shape == expected.shape and (found - expected).abs().max() < 1e-5


def test_the_modulus_has_a_gradient_and_keeps_images_apart():
    maps, filters = waves(2, 1, 5)
    maps.requires_grad_()
    found, expected = (
        torch.autograd.grad(moduli.sum(), maps)[0]
        for moduli in (modulus(maps, filters, backend="triton"), reference.modulus(maps, filters))
    )
    assert torch.allclose(found, expected, atol=1e-4)
    spoilt = maps.detach().index_fill(0, torch.tensor([0], device=DEVICE), torch.nan)
    assert modulus(spoilt, filters, backend="triton")[1].isfinite().all()


def test_the_modulus_refuses_other_shapes():
    maps, filters = waves(1, 1, 4)
    with pytest.raises(ValueError, match="maps must be"):
        modulus(maps[..., :3], filters)
    with pytest.raises(ValueError, match="filters must be"):
        modulus(maps, filters[..., :4, :4])
