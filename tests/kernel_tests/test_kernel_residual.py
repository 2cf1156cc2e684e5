"""The classifier's clipped gradient sums: against autograd in float64, and the bound that privacy rests on."""

import pytest
import torch

from kernel_tests.cases import DEVICE, make_rows, relative_error
from kernel_tests.test_kernel_norm_bound import D, extreme_rows, non_finite_rows
from vpntk_kernels import reference, residual_sums
from vpntk_kernels.residual import twin


def make_head(classes, d, size=1.0):
    return size * torch.randn(classes, d, generator=torch.Generator().manual_seed(3)).to(DEVICE)


def error(rows, head, clip, backend):
    sums = residual_sums(*rows, head, clip, backend=backend)
    assert sums.dtype == torch.float32
    return relative_error(sums, reference.residual_sums(*rows, head, clip))


def test_sums_with_rows_on_both_sides_of_the_clip(backend, dtype):
    assert error(make_rows(23, 37, 3, dtype), make_head(3, 37), 1.0, backend) < 1e-5


@pytest.mark.parametrize(("n", "d", "classes"), [(1, 1, 2), (5, 4099, 2), (9, 5, 1000)])
def test_extreme_shapes(backend, n, d, classes):
    assert error(make_rows(n, d, classes, torch.float32), make_head(classes, d), 0.3, backend) < 1e-5


@pytest.mark.parametrize(("n", "d", "classes"), [(261, 5, 3), (5, 261, 3), (67, 67, 67)])
def test_work_that_spans_several_gpu_tiles_or_is_cut_into_pieces(gpu_tiles, n, d, classes):
    assert error(make_rows(n, d, classes, torch.float16), make_head(classes, d), 0.3, "triton") < 1e-5


def test_the_twin_adds_up_its_chunks(monkeypatch):
    monkeypatch.setattr(twin, "CHUNK_ELEMENTS", 1)
    assert error(make_rows(300, 7, 3, torch.float32), make_head(3, 7), 0.3, "torch") < 1e-5


def test_blocks_are_added_in_float64(backend):
    """In fp32, what the last block adds would be lost in the rounding of the first's sum."""
    x, labels = torch.ones(257, 1, device=DEVICE), torch.zeros(257, dtype=torch.int64, device=DEVICE)
    weights = torch.tensor([1.0] * 256 + [1e-7], device=DEVICE)

    def sums(rows):
        head = make_head(2, 1)
        return residual_sums(x[rows], labels[rows], weights[rows], head, 1e-3, backend=backend, dtype=torch.float64)

    assert relative_error(sums(slice(257)) - sums(slice(256)), sums(slice(256, 257))) < 1e-5


@pytest.mark.parametrize("way", ["torch", "triton"])
def test_what_a_row_adds_does_not_depend_on_how_many_rows_there_are(way, gpu_tiles):
    x, labels, weights = make_rows(300, 70, 3, torch.float16)
    weights[1:] = 0
    alone, among = (residual_sums(x[:n], labels[:n], weights[:n], make_head(3, 70), 0.3, backend=way) for n in (1, 300))
    assert alone.any() and torch.equal(alone, among)


def test_the_kernel_adds_up_its_chunks(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("vpntk_kernels.residual.kernel"), "MOST_LOGITS", 1)
    assert error(make_rows(300, 7, 3, torch.float32), make_head(3, 7), 0.3, "triton") < 1e-5


def test_a_sure_head_still_gives_the_gradients_direction(backend):
    """1 − p is 1e-9 here, which fp32 cannot tell from 0."""
    x, labels, weights = torch.ones(1, 1, device=DEVICE), torch.tensor([0], device=DEVICE), torch.ones(1, device=DEVICE)
    head = torch.tensor([[21.0], [0.0], [-1.0]], device=DEVICE)
    assert error((x, labels, weights), head, 1e-12, backend) < 1e-5


@pytest.mark.parametrize(("size", "clip"), [(0.0, 2.0**-60), (1.0, 1e-3)])
def test_a_row_adds_at_most_its_weight(backend, size, clip):
    x, _, weights = make_rows(3, D, 1, torch.float32)
    x = torch.cat([x, extreme_rows(torch.float32)])
    weights, label = weights.repeat(4), torch.ones(1, dtype=torch.int64, device=DEVICE)
    head = make_head(5, D, size)
    sums = [
        residual_sums(row[None], label, w[None], head, clip, backend=backend) for row, w in zip(x, weights, strict=True)
    ]
    norms = torch.stack(sums).double().norm(dim=(1, 2))
    assert (norms <= weights).all() and (norms[:3] > 0.9999 * weights[:3]).all()


def test_rows_that_must_add_nothing_change_nothing(backend, dtype):
    x, labels, weights = make_rows(12, D, 3, dtype)
    head = make_head(3, D)
    calm = residual_sums(x, labels, weights * (torch.arange(12, device=DEVICE) >= 8), head, 1.0, backend=backend)
    x[:4], weights[4], weights[5], labels[6], labels[7] = non_finite_rows(dtype), 0, torch.nan, -1, 3
    assert calm.any() and torch.equal(residual_sums(x, labels, weights, head, 1.0, backend=backend), calm)


def test_no_rows_and_a_broken_head_give_zeros(backend):
    assert not residual_sums(*make_rows(0, 5, 3, torch.float32), make_head(3, 5), 1.0, backend=backend).any()
    assert not residual_sums(*make_rows(4, 5, 3, torch.float32), make_head(3, 5, torch.nan), 1.0, backend=backend).any()


def test_bad_arguments_are_refused():
    rows = make_rows(2, 5, 3, torch.float32)
    with pytest.raises(ValueError, match="head must be"):
        residual_sums(*rows, make_head(3, 4), 1.0)
    for clip in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="clip must be"):
            residual_sums(*rows, make_head(3, 5), clip)
