"""The kernels' speed beside that of their peers. `docs/explanation/kernels.md` says what each peer does."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.functional import linear, normalize, one_hot
from torch.utils.benchmark import Timer

from vpntk_kernels import (
    Network,
    layer_statistics,
    moment_sums,
    ntk_sums,
    outer_sums,
    residual_sums,
    tuning,
    uses_triton,
)
from vpntk_kernels.layers.twin import closed as closed_statistics
from vpntk_kernels.reference import ntk_features

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
OUTPUTS = 10
CLIP = 0.5
LOOP_ROWS = 64
VMAP_CHUNKS = 8
#: A layer's statistics, forward and backward, and whether its positions are standardised.
LAYERS = {"statistics": False, "standardised statistics": True}

Sums = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Work:
    #: "forward" or "forward+backward" of the NTK sums, "moments", "outer", "residual", or one of `LAYERS`.
    op: str
    dtype: str
    n: int
    d: int
    width: int  # of the network, or of a layer's map of d channels; otherwise 0
    classes: int

    @property
    def backward(self) -> bool:
        return self.op in ("forward+backward", *LAYERS)


@dataclass(frozen=True)
class Peer:
    sums: Sums | None  # None where it is not to be run
    rows: int  # the slow peers get only the first rows


GPU_WORK = (
    Work("statistics", "bf16", 512, 64, 64, 1),
    Work("standardised statistics", "bf16", 2048, 384, 16, 1),
    *(Work("forward", "bf16", n, d, 1024, c) for n, d in ((65_536, 512), (16_384, 12_288)) for c in (2, 10, 100)),
    Work("forward+backward", "bf16", 4096, 512, 1024, 10),
    Work("moments", "bf16", 2048, 65_536, 0, 10),
    Work("outer", "fp32", 16_384, 384, 0, 10),
    Work("residual", "fp32", 16_384, 4096, 0, 10),
)
CPU_WORK = (
    Work("forward", "fp32", 1024, 512, 1024, 10),
    Work("forward+backward", "fp32", 256, 512, 1024, 2),
    Work("moments", "fp32", 128, 16_384, 0, 2),
    Work("outer", "fp32", 256, 384, 0, 2),
    Work("residual", "fp32", 512, 4096, 0, 10),
    Work("statistics", "fp32", 40, 64, 56, 1),
    Work("standardised statistics", "fp32", 40, 384, 16, 1),
)
QUICK_WORK = (
    *(replace(work, n=16, d=24, width=min(work.width, 32), classes=2) for work in CPU_WORK[:4]),
    Work("statistics", "fp32", 2, 24, 4, 1),
)
#: The peers of the one row that `--only ntk` times.
FIRST_PEERS = ("triton", "twin", "compiled", "two_gemms")


def rate(work: Callable[[], object], items: int, seconds: float) -> float:
    """Items a second, where a call handles `items`: after one call to warm up, the median over about `seconds`."""
    work()
    timer = Timer("work()", globals={"work": work}, num_threads=torch.get_num_threads())
    return items / timer.blocked_autorange(min_run_time=seconds).median


def kernel_rows(device: torch.device, quick: bool, brief: bool = False) -> list[dict[str, Any]]:
    """A row for each piece of work: the fields of `Work`, and "samples_per_s" for each peer that applies to it.

    A rate is None where its peer cannot run: "triton" without Triton, and "compiled" without a compiler or if `quick`.
    On a GPU, the NTK sums also have "auto", which users get: the fastest way that tuning finds.
    `brief` times only the NTK's forward pass, at one size, beside a few peers, and tunes nothing.
    """
    rows = []
    works = _works(device, quick)
    for work in [next(work for work in works if work.op == "forward")] if brief else works:
        batch, network = make_inputs(work, device)
        with tuning():
            rates = {
                name: _samples_per_s(peer, batch, work.backward, seconds=0.01 if quick else 0.5)
                for name, peer in peers(work, batch[1], network, compiled=not quick).items()
                if name in FIRST_PEERS or not brief
            }
        rows.append({**asdict(work), "samples_per_s": rates})
    return rows


def traced_kernels(device: torch.device, quick: bool) -> dict[str, Callable[[], object]]:
    """For the first work of each operation, one call as users get it. Each has been run once, to compile and tune."""
    calls: dict[str, Callable[[], object]] = {}
    for work in _works(device, quick):
        if (name := f"kernel: {work.op}") not in calls:
            batch, network = make_inputs(work, device)
            ways = peers(work, batch[1], network, compiled=False)
            on_gpu = device.type == "cuda" and (ways.get("auto") or ways["triton"]).sums
            calls[name] = partial(_call, on_gpu or ways["twin"].sums, batch, work.backward)
            calls[name]()
    return calls


def _call(sums: Any, batch: tuple[Tensor, ...], backward: bool) -> None:
    x, labels, weights = batch
    result = sums(x.requires_grad_(backward), labels, weights)
    if backward:
        torch.autograd.grad(result, x, torch.ones_like(result))


def _works(device: torch.device, quick: bool) -> tuple[Work, ...]:
    if quick:
        return QUICK_WORK
    return GPU_WORK if device.type == "cuda" else CPU_WORK


def make_inputs(work: Work, device: torch.device) -> tuple[tuple[Tensor, Tensor, Tensor], Network | None]:
    """Rows, unsorted labels and weights, and the network if the work has one."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[work.dtype]) / math.sqrt(shape[-1])

    labels = torch.randint(work.classes, (work.n,), generator=generator, device=device)
    is_layer = work.op in LAYERS
    x = normal(work.n, work.width, work.width, work.d).permute(0, 3, 1, 2) if is_layer else normal(work.n, work.d)
    batch = x, labels, torch.ones(work.n, device=device)
    if is_layer or not work.width:
        return batch, None
    weights = normal(work.width, work.d), normal(OUTPUTS, work.width)
    return batch, Network(weights, (normal(work.width), normal(OUTPUTS)))


def peers(work: Work, labels: Tensor, network: Network | None, compiled: bool) -> dict[str, Peer]:
    """The ways to do the work. All but "two_gemms" give the same sums."""
    # The closed forms are told the largest class's size, which spares them a wait for the GPU.
    sizes: dict[str, Any] = {"classes": work.classes, "longest": int(labels.bincount().max())}
    ours: Callable[..., Tensor]
    others = {}
    if work.op == "residual":
        head = torch.randn(work.classes, work.d, generator=torch.Generator().manual_seed(0)).to(labels.device)
        ours = partial(_residual_sums, head=head)
        closed = partial(_closed_residual, head=head)
    elif work.op in LAYERS:
        ours = partial(_statistics, standardise=LAYERS[work.op])
        closed = partial(_closed_statistics, standardise=LAYERS[work.op])
    elif network is None:
        ours = moment_sums if work.op == "moments" else outer_sums
        closed = (
            partial(_closed_moments, classes=work.classes) if work.op == "moments" else partial(_closed_outer, **sizes)
        )
    else:
        ours = partial(ntk_sums, network=network)
        matrix, bias, readout = _operands(network)
        closed = partial(_closed_ntk, matrix=matrix, bias=bias, readout=readout, **sizes)
        chunk = max(1, (2**28 if labels.is_cuda else 2**22) // network.dim)
        # A backward pass keeps every chunk's gradients.
        vmap_rows = min(work.n, chunk if work.backward else chunk * VMAP_CHUNKS)
        others = {
            "vmap": Peer(partial(_vmap_ntk, network=network, classes=work.classes, chunk=chunk), vmap_rows),
            "loop": Peer(partial(_loop_ntk, network=network, classes=work.classes), min(work.n, LOOP_ROWS)),
            "two_gemms": Peer(lambda x, labels, weights: linear(x, matrix).T @ x, work.n),
        }
    has_triton = importlib.util.find_spec("triton") is not None and uses_triton("triton", labels.device)
    whole: dict[str, Sums | None] = {
        "triton": partial(ours, classes=work.classes, backend="triton") if has_triton else None,
        "twin": partial(ours, classes=work.classes, backend="torch"),
        "compiled": partial(torch.compile(closed.func, dynamic=False), **closed.keywords) if compiled else None,
        "eager": closed,
    }
    if labels.is_cuda and network is not None:
        whole["auto"] = partial(ours, classes=work.classes)
    return {name: Peer(sums, work.n) for name, sums in whole.items()} | others


def eager_ntk(network: Network, classes: int) -> Callable[[Tensor, Tensor, Tensor, int], Tensor]:
    """The `eager` peer for one hidden layer. It takes rows, labels, weights and the size of the largest class."""
    operands = _operands(network)
    outputs = len(network.weights[1])
    return lambda x, labels, weights, longest: _closed_ntk(x, labels, weights, *operands, classes, longest, outputs)


def _operands(network: Network) -> tuple[Tensor, Tensor, Tensor]:
    """The first layer's matrix and bias, and the sum of the output layer's rows."""
    return network.weights[0], network.biases[0], network.weights[1].float().sum(0)


def _samples_per_s(peer: Peer, batch: tuple[Tensor, ...], backward: bool, seconds: float) -> float | None:
    if peer.sums is None:
        return None
    x, labels, weights = (tensor[: peer.rows].detach() for tensor in batch)
    forward = partial(peer.sums, x.requires_grad_(backward), labels, weights)
    try:
        if not backward:
            return rate(forward, peer.rows, seconds)
        pull = torch.randn_like(forward())
        return rate(lambda: torch.autograd.grad(forward(), x, pull), peer.rows, seconds)
    except BackendCompilerFailed:
        return None


def _by_class(labels: Tensor, weights: Tensor, classes: int, longest: int) -> tuple[Tensor, Tensor]:
    """Each class's rows [classes, longest], and their weights. The padding has weight 0."""
    keys, order = labels.sort()
    bounds = torch.searchsorted(keys, torch.arange(classes + 1, device=labels.device))
    places = bounds[:-1, None] + torch.arange(longest, device=labels.device)
    index = order[places.clamp_max(len(labels) - 1)]
    return index, weights[index] * (places < bounds[1:, None])


def _closed_ntk(
    x: Tensor,
    labels: Tensor,
    weights: Tensor,
    matrix: Tensor,
    bias: Tensor,
    readout: Tensor,
    classes: int,
    longest: int,
    outputs: int = OUTPUTS,
) -> Tensor:
    index, weights = _by_class(labels, weights, classes, longest)
    rows = x[index]
    # Gathering z keeps the padding out of the product, but would cost a backward pass a second scatter.
    h = (linear(rows, matrix, bias) if x.requires_grad else linear(x, matrix, bias)[index]).relu().float()
    mask = h > 0
    first = (mask * readout.square()).sum(2) * (rows.float().square().sum(2) + 1)
    scale = (weights * (first + outputs * (h.square().sum(2) + 1)).rsqrt())[..., None]
    scaled = mask * scale
    large = (scaled.to(x.dtype).mT @ rows) * readout[:, None]
    last = math.sqrt(outputs) * torch.cat([(scale * h).sum(1), scale.sum(1)], 1)
    return torch.cat([large.flatten(1), scaled.sum(1) * readout, last], 1)


def _closed_moments(x: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Tensor:
    squares = x.float().square()
    selector = one_hot(labels, classes).T * (weights / math.sqrt(2))
    first = (selector * squares.sum(1).rsqrt()).to(x.dtype) @ x
    second = (selector * squares.square().sum(1).rsqrt()).to(x.dtype) @ squares.to(x.dtype)
    return torch.cat([first, second], 1).float()


def _closed_outer(x: Tensor, labels: Tensor, weights: Tensor, classes: int, longest: int) -> Tensor:
    index, weights = _by_class(labels, weights, classes, longest)
    rows = x[index]
    scale = weights / rows.float().square().sum(2).clamp_min(1)
    i, j = torch.triu_indices(x.shape[1], x.shape[1], device=x.device)
    return ((rows * scale[..., None]).to(x.dtype).mT @ rows)[:, i, j] * torch.where(i == j, 1.0, math.sqrt(2))


def _residual_sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, classes: int, **backend: Any) -> Tensor:
    """Takes `classes` as the other sums do, though the head already says it."""
    return residual_sums(x, labels, weights, head, CLIP, **backend)


def _statistics(x: Tensor, labels: Tensor, weights: Tensor, classes: int, **options: Any) -> Tensor:
    return layer_statistics(x, **options)


def _closed_statistics(x: Tensor, labels: Tensor, weights: Tensor, standardise: bool) -> Tensor:
    return closed_statistics(x.flatten(2).mT, standardise, least_variance=1e-6)


def _closed_residual(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor) -> Tensor:
    residuals = linear(x, head).softmax(1) - one_hot(labels, len(head))
    scale = weights / (residuals.norm(dim=1) * x.norm(dim=1)).clamp_min(CLIP)
    return (residuals * scale[:, None]).T @ x


def _vmap_ntk(x: Tensor, labels: Tensor, weights: Tensor, network: Network, classes: int, chunk: int) -> Tensor:
    # One output, scaled by √outputs, stands for the equal rows of the output layer, as it does in the kernels.
    root = math.sqrt(OUTPUTS)
    theta = network.weights[0], network.biases[0], network.weights[1].sum(0) / root, network.biases[1][0]

    def output(theta: tuple[Tensor, ...], row: Tensor) -> Tensor:
        return root * (linear(row, *theta[:2]).relu() @ theta[2] + theta[3])

    sums = weights.new_zeros(classes, network.dim)
    for rows, row_labels, row_weights in zip(x.split(chunk), labels.split(chunk), weights.split(chunk), strict=True):
        parts = torch.func.vmap(torch.func.grad(output), in_dims=(None, 0))(theta, rows)
        gradients = torch.cat([part.reshape(len(rows), -1) for part in parts], 1)
        sums.index_add_(0, row_labels, normalize(gradients) * row_weights[:, None])
    return sums


def _loop_ntk(x: Tensor, labels: Tensor, weights: Tensor, network: Network, classes: int) -> Tensor:
    totals = [weights.new_zeros(network.dim) for _ in range(classes)]
    for row, label, weight in zip(x, labels.tolist(), weights.tolist(), strict=True):
        totals[label].add_(ntk_features(row, network), alpha=weight)
    return torch.stack(totals)
