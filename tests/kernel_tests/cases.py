"""Seeded inputs for every op, and the comparison with its float64 reference."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import vpntk_kernels
from vpntk_kernels import Network, reference

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 1e-2}

# Hidden widths, and whether there is a LayerNorm.
NETWORKS = {
    "shallow": ((45,), False),
    "layer_norm": ((45,), True),
    "two_layers": ((45, 19), False),
    "two_layers_norm": ((45, 19), True),
}
OPS = (*NETWORKS, "mean", "moment", "outer")


@dataclass(frozen=True)
class Op:
    """`sums` and `exact` both take (x, labels, weights, classes=...)."""

    sums: Callable[..., Tensor]
    exact: Callable[..., Tensor]
    network: Network | None = None


def make_network(d: int, widths: tuple[int, ...], layer_norm: bool = False, outputs: int = 3) -> Network:
    generator = torch.Generator().manual_seed(1)
    shapes = list(itertools.pairwise((d, *widths, outputs)))
    weights = tuple(torch.randn(q, p, generator=generator) / p**0.5 for p, q in shapes)
    biases = tuple(torch.randn(q, generator=generator) / p**0.5 for p, q in shapes)
    return Network(weights, biases, layer_norm)


def make_op(name: str, d: int, backend: str, surrogate: float = 0.0, widths: tuple[int, ...] | None = None) -> Op:
    if name == "module":
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return module_op(
                nn.Sequential(nn.Linear(d, 9), nn.Tanh(), nn.Linear(9, 2)), backend if backend == "triton" else "torch"
            )
    if name not in NETWORKS:
        sums, exact = (getattr(source, f"{name}_sums") for source in (vpntk_kernels, reference))
        return Op(partial(sums, backend=backend), exact)
    usual, layer_norm = NETWORKS[name]
    network = make_network(d, (widths or usual)[: len(usual)], layer_norm)
    return Op(
        partial(vpntk_kernels.ntk_sums, network=network, backend=backend, surrogate=surrogate),
        partial(reference.ntk_sums, network=network, surrogate=surrogate),
        network,
    )


def module_op(module: nn.Module, backend: str = "auto") -> Op:
    module.to(DEVICE)
    return Op(
        partial(vpntk_kernels.module_ntk_sums, module=module, backend=backend),
        partial(reference.module_ntk_sums, module=module),
    )


def make_rows(
    n: int, d: int, classes: int, dtype: torch.dtype, network: Network | None = None, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Rows with norms on both sides of 1, none so close to a ReLU's kink that rounding could flip its mask."""
    generator = torch.Generator().manual_seed(seed)
    spare = 2 * n + 4
    norms = 2 ** (6 * torch.rand(spare, 1, generator=generator) - 2)
    x = (torch.randn(spare, d, generator=generator) * norms / d**0.5).to(dtype)
    if network is not None:
        x = x[_clear_of_kinks(x, network)]
    assert len(x) >= n
    labels = torch.randint(classes, (n,), generator=generator)
    weights = 0.1 + 0.9 * torch.rand(n, generator=generator)
    return x[:n].to(DEVICE), labels.to(DEVICE), weights.to(DEVICE)


def _clear_of_kinks(x: Tensor, network: Network) -> Tensor:
    network = network.to(dtype=x.dtype).to(dtype=torch.float64)
    h, clear = x.double(), torch.ones(len(x), dtype=torch.bool)
    for weight, bias in zip(network.weights[:-1], network.biases[:-1], strict=True):
        z = h @ weight.T + bias
        clear &= z.abs().amin(1) > 2e-5 * z.abs().mean(1)
        h = z.relu()
    return clear


def with_gradient(function: Callable[..., Tensor], x: Tensor, *rest: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The sums, and the gradient of their inner product with a fixed random tensor."""
    x = x.detach().requires_grad_()
    sums = function(x, *rest, classes=classes)
    pull = torch.randn(sums.shape, generator=torch.Generator().manual_seed(2)).to(sums)
    return sums.detach(), torch.autograd.grad(sums, x, pull)[0]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    assert actual.shape == expected.shape
    return float((actual.double() - expected).norm() / expected.norm())


def errors(op: Op, x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> dict[str, float]:
    """Relative L2 errors. A call that needs no gradient may take another path, so it is measured too."""
    sums, gradient = with_gradient(op.sums, x, labels, weights, classes=classes)
    assert (sums.dtype, gradient.dtype) == (torch.float32, x.dtype)

    def exact(wide: Tensor, *rest: Tensor, classes: int) -> Tensor:
        if op.network is None:
            return op.exact(wide, *rest, classes=classes)
        return op.exact(wide, *rest, classes=classes, network=op.network.to(dtype=x.dtype))

    exact_sums, exact_gradient = with_gradient(exact, x.double(), labels, weights, classes=classes)
    return {
        "sums": relative_error(sums, exact_sums),
        "sums without grad": relative_error(op.sums(x, labels, weights, classes=classes), exact_sums),
        "gradient": relative_error(gradient, exact_gradient),
    }


def assert_matches(op: Op, x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> None:
    for name, error in errors(op, x, labels, weights, classes).items():
        assert error < TOLERANCE[x.dtype], name
