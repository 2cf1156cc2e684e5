"""The two properties that privacy rests on: a row adds at most its weight, and affects no other row."""

import pytest
import torch

from kernel_tests.cases import DEVICE, OPS, make_op, make_rows, with_gradient

D = 19
ALL_OPS = (*OPS, "module")


def extreme_rows(dtype, d=D):
    """Finite rows at the ends of the dtype's range."""
    info = torch.finfo(dtype)
    direction = torch.linspace(-1, 0.9, d, dtype=torch.float64)
    sizes = [
        0,
        info.tiny * info.eps,
        info.tiny,
        info.tiny**0.5,
        info.max**0.25,
        info.max**0.45,
        info.max**0.5,
        info.max,
    ]
    return torch.stack([*(size * direction for size in sizes), info.max * torch.eye(d)[0]]).to(DEVICE, dtype)


def non_finite_rows(dtype, d=D):
    x = torch.ones(4, d, dtype=dtype, device=DEVICE)
    x[0, 0], x[1, -1], x[2, 3], x[3] = torch.inf, -torch.inf, torch.nan, torch.nan
    return x


def contributions(op, x, weights):
    """The norm of what each row adds. Each has a class of its own, so nothing is summed."""
    sums = op.sums(x, torch.arange(len(x), device=DEVICE), weights, classes=len(x))
    return sums.double().norm(dim=1)


@pytest.mark.parametrize("name", ALL_OPS)
def test_a_row_adds_at_most_its_weight(name, backend, dtype):
    x, _, weights = make_rows(6, D, 1, dtype)
    weights[:3] = torch.tensor([1, 1e-7, 1e-42])
    x = torch.cat([x * 16, extreme_rows(dtype), non_finite_rows(dtype)])
    weights = torch.cat([weights, torch.ones(len(x) - 6, device=DEVICE)])
    norms = contributions(make_op(name, D, backend), x, weights)
    assert (norms <= weights).all()
    assert (norms[3:6] > 0.99 * weights[3:6]).all()
    assert (norms[-4:] == 0).all()


@pytest.mark.parametrize("name", ALL_OPS)
def test_rounding_lifts_none_of_many_rows_above_its_weight(name, dtype):
    x, _, weights = make_rows(300, D, 1, dtype)
    ratios = contributions(make_op(name, D, "torch"), x * 16, weights) / weights
    assert 1 - 2e-6 < ratios.min() <= ratios.max() <= 1


@pytest.mark.parametrize("name", ["mean", "moment"])
def test_long_rows_keep_the_bound_though_a_cpu_adds_their_squares_in_fp32(name, dtype):
    d = 300
    x, _, _ = make_rows(200, d, 1, dtype)
    # In the last of these rows, every square after the first is lost when it is added to that one.
    lost = torch.full((1, d), 2.0**-7.01, device=DEVICE).index_fill_(1, torch.tensor([0], device=DEVICE), 32)
    x = torch.cat([x * 16, lost.to(dtype), extreme_rows(dtype, d), non_finite_rows(dtype, d)])
    op, weights = make_op(name, d, "torch"), torch.ones(len(x), device=DEVICE)
    norms = contributions(op, x, weights)
    assert (norms <= 1).all() and (norms[:201] > 1 - 1e-5).all() and (norms[-4:] == 0).all()
    exact = op.exact(x[204:207], torch.arange(3), weights[:3], classes=3)
    assert torch.allclose(norms[204:207], exact.norm(dim=1), rtol=1e-5, atol=0)
    gradient = with_gradient(op.sums, x, weights.long(), weights, classes=2)[1]
    assert gradient[:201].isfinite().all() and not gradient[-4:].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_bound_holds_when_the_preactivation_cancels(dtype):
    """The fused path forms h twice, in different orders. Here that h is mostly rounding error, and most of the norm."""
    pytest.importorskip("triton")
    op = make_op("shallow", 64, "triton")
    matrix, last = op.network.weights
    matrix[:, 32:] = -matrix[:, :32].mul_(2.0**10)
    last.mul_(2.0**-20)
    x, _, weights = make_rows(8, 32, 1, dtype)
    x = torch.cat([x, x], 1) * 2**10
    norms = contributions(op, x, weights)
    assert ((norms > 0) & (norms <= weights)).all()


@pytest.mark.parametrize("name", ["shallow", "two_layers_norm", "moment", "outer", "module"])
def test_no_row_affects_another(name, backend):
    """Class 0 has five good rows, mixed with rows that must add nothing. The rows of class 1 are extreme."""
    dtype = torch.bfloat16
    op = make_op(name, D, backend, surrogate=4.0)
    x, _, weights = make_rows(21, D, 1, dtype)
    good, broken, rest = torch.arange(0, 20, 4), torch.tensor([1, 5, 9, 13]), torch.tensor([2, 6, 10])
    labels = torch.ones(21, dtype=torch.int64, device=DEVICE)
    labels[good] = 0
    calm = with_gradient(op.sums, x, labels, weights * (labels == 0), classes=2)

    labels[broken], labels[rest] = 0, torch.tensor([0, -1, 2**32], device=DEVICE)
    weights[rest[0]] = torch.nan
    x[broken], x[labels == 1] = non_finite_rows(dtype), extreme_rows(dtype)
    sums, gradient = with_gradient(op.sums, x, labels, weights, classes=2)

    assert calm[0][0].any() and torch.equal(sums[0], calm[0][0])
    assert calm[1][good].any() and torch.equal(gradient[good], calm[1][good])
    assert not gradient[broken].any() and not gradient[rest].any()
    assert sums.isfinite().all()
