"""Every op against per-sample autograd in float64, forward and backward."""

import pytest
import torch
from torch import nn

from kernel_tests.cases import (
    DEVICE,
    NETWORKS,
    OPS,
    TOLERANCE,
    assert_matches,
    make_op,
    make_rows,
    module_op,
    relative_error,
    with_gradient,
)
from vpntk_kernels import module_ntk, unpack_outer
from vpntk_kernels.moments import cpu


@pytest.mark.parametrize("name", OPS)
def test_sums_and_exact_gradient(name, backend, dtype):
    op = make_op(name, 37, backend)
    assert_matches(op, *make_rows(13, 37, 2, dtype, op.network), 2)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in NETWORKS), ("shallow", torch.float16), ("shallow", torch.bfloat16)],
)
def test_surrogate_gradient(name, backend, dtype):
    op = make_op(name, 21, backend, surrogate=4.0)
    assert_matches(op, *make_rows(7, 21, 1, dtype, op.network), 1)


def test_surrogate_changes_only_the_gradient(backend):
    exact, soft = make_op("shallow", 21, backend), make_op("shallow", 21, backend, surrogate=4.0)
    rows = make_rows(7, 21, 2, torch.float32)
    (sums, gradient), (soft_sums, soft_gradient) = (with_gradient(op.sums, *rows, classes=2) for op in (exact, soft))
    assert torch.equal(sums, soft_sums)
    assert relative_error(soft_gradient, gradient) > 0.1


@pytest.mark.parametrize(
    ("name", "dtype", "n", "d", "widths"),
    [
        ("shallow", torch.float32, 67, 67, (69,)),
        ("shallow", torch.bfloat16, 19, 133, (133,)),
        ("shallow", torch.float16, 3, 515, (33,)),
        ("two_layers_norm", torch.bfloat16, 19, 133, (133, 9)),
        ("moment", torch.float16, 19, 1031, None),
        ("outer", torch.float32, 19, 133, None),
    ],
)
def test_work_that_spans_several_gpu_tiles(gpu_tiles, name, dtype, n, d, widths):
    op = make_op(name, d, "triton", surrogate=4.0, widths=widths)
    assert_matches(op, *make_rows(n, d, 2, dtype, op.network), 2)


def test_the_twin_multiplies_a_large_triangle_in_panels():
    assert_matches(make_op("outer", 261, "torch"), *make_rows(5, 261, 2, torch.float32), 2)


@pytest.mark.parametrize(
    ("name", "dtype", "n"),
    [("shallow", torch.bfloat16, 523), ("layer_norm", torch.float32, 131), ("moment", torch.float32, 523)],
)
def test_a_large_class_is_cut_into_pieces(gpu_tiles, name, dtype, n):
    op = make_op(name, 21, "triton")
    rows = make_rows(n, 21, 1, dtype, op.network)
    assert relative_error(op.sums(*rows, classes=1), op.exact(*rows, classes=1)) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["mean", "moment"])
def test_long_rows_in_chunks_give_the_same_sums_on_any_number_of_threads(name, monkeypatch):
    monkeypatch.setattr(cpu, "CHUNK_ELEMENTS", 5 * 300)
    op, rows = make_op(name, 300, "torch"), make_rows(23, 300, 4, torch.float32)
    assert_matches(op, *rows, 4)
    alone = op.sums(*rows, classes=4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(op.sums(*rows, classes=4), alone)


@pytest.mark.parametrize("way", ["torch", "triton"])
def test_any_module(way, dtype, monkeypatch):
    pytest.importorskip(way)
    monkeypatch.setattr(module_ntk, "CHUNK_ELEMENTS", 500)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 2)).eval()
    x, labels, weights = make_rows(13, 25, 3, dtype)
    assert_matches(module_op(module, way), x.view(13, 1, 5, 5), labels, weights, 3)


def test_a_module_runs_in_eval_mode_and_is_left_as_it_was():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 2))
    op, rows = module_op(module), make_rows(4, 5, 2, torch.float32)
    sums = op.sums(*rows, classes=2)
    assert all(part.training for part in module.modules()) and module[1].num_batches_tracked == 0
    module.eval()
    assert relative_error(sums, op.exact(*rows, classes=2)) < 1e-5


def test_a_module_never_sees_a_row_that_is_not_finite():
    class Factorising(nn.Linear):
        def forward(self, x):
            return torch.linalg.cholesky(torch.diag_embed(1 + super().forward(x).square()))

    x, labels, weights = make_rows(4, 5, 1, torch.float32)
    op = module_op(Factorising(5, 2))
    x[0, 0] = torch.nan
    assert (
        relative_error(op.sums(x, labels, weights, classes=1), op.exact(x[1:], labels[1:], weights[1:], classes=1))
        < 1e-5
    )


def test_unpack_outer_gives_the_matrices():
    x, labels, weights = make_rows(9, 7, 1, torch.float32)
    u = x.double() / x.double().norm(dim=1, keepdim=True).clamp_min(1)
    packed = make_op("outer", 7, "auto").sums(x, labels, weights, classes=1)
    assert relative_error(unpack_outer(packed)[0], (u.T * weights) @ u) < 1e-5


@pytest.mark.parametrize("name", [*OPS, "module"])
def test_autocast_and_matmul_precision_change_nothing(name):
    op, rows = make_op(name, 37, "torch"), make_rows(13, 37, 2, torch.float32)
    usual = with_gradient(op.sums, *rows, classes=2)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            lowered = with_gradient(op.sums, *rows, classes=2)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(map(torch.equal, usual, lowered))
