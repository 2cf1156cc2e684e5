"""Extreme sizes, unusual layouts and refused arguments."""

import mmap
import sys

import pytest
import torch
from torch import nn

from kernel_tests.cases import (
    DEVICE,
    OPS,
    TOLERANCE,
    assert_matches,
    make_network,
    make_op,
    make_rows,
    relative_error,
    with_gradient,
)
from vpntk_kernels import Network, mean_sums, module_ntk_sums, ntk_sums, tiles, unpack_outer
from vpntk_kernels.backend import implementation, load

# Between them, these launch every kernel of the sums.
FAMILIES = ("shallow", "layer_norm", "moment", "outer")


@pytest.mark.parametrize(("name", "dtype"), [("shallow", torch.float32), ("moment", torch.float16)])
def test_rows_as_long_as_an_image_of_256_px(name, dtype, backend, monkeypatch):
    # With its usual tile, the interpreter would take 384 steps for each product.
    monkeypatch.setattr(tiles, "INTERPRETED_PRODUCT", tiles.Tile(32, 2**15, 2**15))
    d = 3 * 256 * 256
    op = make_op(name, d, backend, widths=(3,))
    x, labels, weights = make_rows(3, d, 1, dtype, op.network)
    assert_matches(op, x, labels, weights, 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_thousand_classes(name):
    """Interpreting a program for each class takes too long, so a CPU runs the twin."""
    op = make_op(name, 5, "auto", widths=(7,))
    assert_matches(op, *make_rows(150, 5, 1000, torch.float32, op.network), 1000)


def test_triton_sorts_rows_into_a_thousand_classes():
    pytest.importorskip("triton")
    _, labels, scale = make_rows(1500, 1, 1000, torch.float32)
    scale[::7] = 0
    groups = implementation("rows", True).group(labels, scale, 1000)
    kept = scale.nonzero()[:, 0]
    assert groups.order[: len(kept)].tolist() == kept[labels[kept].argsort(stable=True)].tolist()
    assert groups.bounds.tolist() == [0, *labels[kept].bincount(minlength=1000).cumsum(0).tolist()]


@pytest.mark.parametrize("name", FAMILIES)
def test_one_row_and_empty_classes(name, backend):
    op = make_op(name, 5, backend)
    x, labels, weights = make_rows(1, 5, 1, torch.float32, op.network)
    sums, gradient = with_gradient(op.sums, x, labels + 1, weights, classes=3)
    exact_sums, exact_gradient = with_gradient(op.exact, x, labels + 1, weights, classes=3)
    assert not sums[0].any() and not sums[2].any()
    assert relative_error(sums, exact_sums) < 1e-5 and relative_error(gradient, exact_gradient) < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_a_batch_of_padding_gives_zeros(name, backend):
    x, labels, weights = make_rows(3, 5, 1, torch.float32)
    sums, gradient = with_gradient(make_op(name, 5, backend).sums, x, labels, weights * 0, classes=1)
    assert not sums.any() and not gradient.any()


@pytest.mark.parametrize("name", [*OPS, "module"])
def test_no_rows_give_zeros(name, backend):
    op, rows = make_op(name, 5, backend), make_rows(0, 5, 2, torch.float32)
    sums, gradient = with_gradient(op.sums, *rows, classes=2)
    assert torch.equal(sums.double(), op.exact(*rows, classes=2)) and gradient.shape == (0, 5)


def test_strided_arguments(backend):
    op = make_op("shallow", 9, backend)
    x, labels, weights = make_rows(10, 9, 2, torch.float32, op.network)
    assert_matches(op, x.T.contiguous().T[::2], labels[::2], weights[::2], 2)


@pytest.mark.parametrize("name", FAMILIES)
def test_offsets_past_2_to_the_31(name):
    """The rows lie 2³⁰ + 1 elements apart. On a CPU, only the pages that hold them are ever allocated."""
    pytest.importorskip("triton")
    op, stride = make_op(name, 9, "triton"), 2**30 + 1
    x, labels, weights = make_rows(3, 9, 1, torch.float16, op.network)
    if DEVICE.type == "cuda":
        memory = torch.empty(2 * stride + 9, dtype=x.dtype, device=DEVICE)
    else:
        memory = torch.frombuffer(mmap.mmap(-1, 2 * (2 * stride + 9)), dtype=x.dtype)
    spread = memory.as_strided(x.shape, (stride, 1)).copy_(x)
    far, near = (with_gradient(op.sums, rows, labels, weights, classes=1) for rows in (spread, x))
    assert all(relative_error(a, b) < 1e-3 for a, b in zip(far, near, strict=True))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("name", ["shallow", "layer_norm", "moment"])
def test_a_batch_of_more_than_2_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[1] < 2**35:
        pytest.skip("needs 32 GiB of GPU memory")
    n, d, dtype = 11_000, 3 * 256 * 256, torch.bfloat16
    op = make_op(name, d, "triton")
    few, _, few_weights = make_rows(4, d, 1, dtype, op.network)
    x, weights = few.repeat(n // 4, 1), few_weights.repeat(n // 4)
    labels = (torch.arange(n, device=DEVICE) >= n - 4).long()
    sums, gradient = with_gradient(op.sums, x, labels, weights, classes=2)
    exact_sums, exact_gradient = with_gradient(op.exact, few, labels[-4:], few_weights, classes=2)
    assert relative_error(sums[0], exact_sums[1] * (n // 4 - 1)) < TOLERANCE[dtype]
    assert relative_error(sums[1], exact_sums[1]) < TOLERANCE[dtype]
    assert relative_error(gradient[-4:], exact_gradient) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 3, dtype=torch.float64)}, "x must be float32"),
        ({"x": torch.ones(2)}, r"shape \[n, d\]"),
        ({"x": torch.ones(2, 4)}, "rows of length 3"),
        ({"labels": torch.zeros(2, dtype=torch.int32)}, "labels must be"),
        ({"weights": torch.ones(3)}, "weights must be"),
        ({"classes": 0}, "classes must be"),
        ({"backend": "cuda"}, "backend must be"),
        ({"surrogate": float("nan")}, "surrogate must be"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    rows = {"x": torch.ones(2, 3), "labels": torch.zeros(2, dtype=torch.int64), "weights": torch.ones(2)}
    with pytest.raises(ValueError, match=message):
        ntk_sums(**rows | {"network": make_network(3, (4,)), "classes": 1} | change)


def test_bad_networks_and_packings_are_refused():
    weights, biases = (torch.ones(4, 3), torch.ones(2, 5)), (torch.ones(4), torch.ones(2))
    with pytest.raises(ValueError, match="2 or 3 linear layers"):
        Network(weights[:1], biases[:1])
    with pytest.raises(ValueError, match="takes 5 inputs but gets 4"):
        Network(weights, biases)
    with pytest.raises(ValueError, match="no parameters"):
        module_ntk_sums(*make_rows(2, 3, 1, torch.float32), nn.ReLU(), 1)
    with pytest.raises(ValueError, match="no d gives 4"):
        unpack_outer(torch.ones(4))


def test_without_triton_the_twin_works_and_the_error_names_the_fix(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("vpntk_kernels.") and name.endswith(".kernel")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    load.cache_clear()
    rows = make_rows(2, 3, 1, torch.float32)
    assert mean_sums(*rows, 1, backend="torch").any()
    with pytest.raises(ModuleNotFoundError, match="use backend 'torch'"):
        mean_sums(*rows, 1, backend="triton")
