"""A layer's statistics: their values and gradient, the norm bound, and what one image can do to another."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_tests.cases import DEVICE, TOLERANCE, relative_error
from vpntk_kernels import layer_positions, layer_statistics, mean_sums, reference
from vpntk_kernels.layers import twin


@pytest.fixture(params=["torch", "triton"])
def backend(request, gpu_tiles, monkeypatch):
    monkeypatch.setattr(twin, "CPU_CHUNK_ELEMENTS", 2**16)
    return request.param


def made_up(n, channels, height, width, dtype=torch.float32):
    """Laid out as a transformer's tokens, after one that is left out."""
    tokens = torch.randn(n, 1 + height * width, channels, generator=torch.Generator().manual_seed(0)) + 0.5
    return tokens.to(DEVICE, dtype)[:, 1:].mT.unflatten(2, (height, width))


def results(function, maps, **options):
    maps = maps.detach().requires_grad_()
    rows = function(maps, **options)
    pull = torch.linspace(-1, 2, rows.shape[1:].numel(), device=DEVICE).mul(99).sin().view(rows.shape[1:])
    pull = pull.expand_as(rows)
    return rows.detach(), torch.autograd.grad(rows, maps, pull)[0]


@pytest.mark.parametrize("standardise", [False, True])
@pytest.mark.parametrize("shape", [(3, 150, 10, 15), (2, 5, 1, 1), (1, 3, 7, 2)])
def test_rows_and_gradients_match_the_reference(shape, standardise, dtype, backend):
    maps = made_up(*shape, dtype)
    rows, gradient = results(layer_statistics, maps, standardise=standardise, backend=backend)
    expected_rows, expected_gradient = results(reference.layer_statistics, maps, standardise=standardise)
    assert rows.dtype == torch.float32 and relative_error(rows, expected_rows) < 1e-5
    assert relative_error(gradient, expected_gradient.double()) < TOLERANCE[dtype]
    assert gradient.dtype == dtype and gradient.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(3, 150, 10, 15), (1, 3, 7, 2)])
def test_positions_and_their_gradients_match_the_reference(shape, dtype, backend):
    maps = made_up(*shape, dtype)
    found = results(layer_positions, maps, dtype=dtype, backend=backend)
    assert found[0].is_contiguous() and all(part.dtype == dtype and part.shape == shape for part in found)
    for part, expected in zip(found, results(reference.layer_positions, maps), strict=True):
        assert relative_error(part, expected.double()) < TOLERANCE[dtype]


def test_positions_of_a_flat_map_are_zero_and_those_of_a_broken_one_move_no_other(backend):
    maps = made_up(3, 9, 2, 3)
    clean = results(layer_positions, maps, backend=backend)
    maps[0] = 0
    maps[1, 4, 0, 0] = torch.inf
    rows, gradient = results(layer_positions, maps, backend=backend)
    assert not rows[0].any() and gradient[0].isfinite().all() and rows[1].isnan().all()
    assert torch.equal(rows[2], clean[0][2]) and torch.equal(gradient[2], clean[1][2])


def test_the_layout_does_not_matter_and_no_images_give_no_rows(backend):
    maps = made_up(2, 6, 3, 4)
    assert torch.equal(layer_statistics(maps.contiguous(), backend=backend), layer_statistics(maps, backend=backend))
    assert [part.shape for part in results(layer_statistics, maps[:0], backend=backend)] == [(0, 12), (0, 6, 3, 4)]


def test_a_large_mean_does_not_drown_a_small_deviation(backend):
    maps = made_up(1, 150, 10, 15) / 10 + 1000
    deviations = (rows[:, 150:] for rows in (layer_statistics(maps, backend=backend), reference.layer_statistics(maps)))
    assert relative_error(*deviations) < 1e-3


@pytest.mark.parametrize("standardise", [False, True])
def test_the_norm_is_at_most_one_at_any_scale(standardise, backend):
    scales = torch.tensor([0, 1e-40, 1e-20, 1e-3, 1, 7, 1e8, 1e17], device=DEVICE)
    rows = layer_statistics(made_up(8, 9, 2, 3) * scales[:, None, None, None], standardise=standardise, backend=backend)
    norms = rows.double().norm(dim=1)
    assert (norms <= 1).all() and (norms > 1 - 2e-6).all()


@pytest.mark.parametrize("standardise", [False, True])
def test_a_map_that_is_not_finite_adds_nothing_and_moves_no_other(standardise, backend):
    maps = made_up(4, 9, 2, 3)
    clean = results(layer_statistics, maps, standardise=standardise, backend=backend)
    maps[1, 4, 0, 0] = torch.nan
    maps[2, 8, 1, 2] = torch.inf
    rows, gradient = results(layer_statistics, maps, standardise=standardise, backend=backend)
    assert (
        rows[1:3].isnan().all() and torch.equal(rows[::3], clean[0][::3]) and torch.equal(gradient[::3], clean[1][::3])
    )
    assert not mean_sums(rows, torch.arange(4, device=DEVICE), torch.ones(4, device=DEVICE), 4)[1:3].any()


def test_no_fp32_copy_of_the_map_is_made(backend):
    maps = made_up(6, 64, 24, 24, torch.bfloat16)
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.append(result.numel() if getattr(result, "dtype", None) == torch.float32 else 0)
            return result

    with Sizes():
        results(layer_statistics, maps, backend=backend)
    assert DEVICE.type == "cuda" or 0 < max(sizes) <= maps[0].numel()


def test_it_traces_as_one_graph():
    maps = made_up(2, 6, 3, 4)
    traced = torch.compile(layer_statistics, backend="eager", fullgraph=True)
    assert relative_error(traced(maps, standardise=True), reference.layer_statistics(maps, standardise=True)) < 1e-5


@pytest.mark.parametrize(("shape", "least_variance"), [((2, 3, 4), 1), ((2, 3, 0, 4), 1), ((2, 3, 4, 4), 0)])
def test_mistakes_are_named(shape, least_variance):
    with pytest.raises(ValueError, match="must be"):
        layer_statistics(torch.ones(shape), least_variance=least_variance)
