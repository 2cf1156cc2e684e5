"""The tables of docs/explanation/kernels.md: `PYTHONPATH=tests python -m kernel_tests.figures NAME`."""

import statistics
import sys
import time

import torch

from kernel_tests.cases import make_op, make_rows
from vpntk_kernels.rounding import SHRINK

BACKENDS = ("torch", "triton")


def summation() -> None:
    for n in (256, 4096):
        ops = [make_op("shallow", 64, backend, widths=(128,)) for backend in BACKENDS]
        x, labels, _ = make_rows(n, 64, 1, torch.float32, ops[0].network)
        rows = x, labels, torch.ones_like(x[:, 0])
        exact = SHRINK * ops[0].exact(*rows, classes=1)
        print("", n, *(f"{(op.sums(*rows, classes=1) - exact).norm():.1e}" for op in ops), "", sep=" | ")


def bf16() -> None:
    """What rounding the rows and the network to bf16 does to the sums of the `paper` preset's NTK view."""
    x, labels, _ = make_rows(4096, 512, 10, torch.float32)
    x, weights = torch.nn.functional.normalize(x.relu()) * 512**0.5, torch.ones_like(x[:, 0])
    whole, rounded = (make_op("shallow", 512, backend, widths=(800,)) for backend in BACKENDS)
    sums = whole.sums(x, labels, weights, classes=10)
    error = (rounded.sums(x.bfloat16(), labels, weights, classes=10) - sums).norm()
    print(f"{error / sums.norm():.1e} of the sums; {error / sums.numel() ** 0.5:.1e} on each coordinate")


def speed() -> None:
    """The peers of `bench` on one thread. They take turns and are timed in CPU time, so a busy machine will do."""
    from vpntk_dist.commands.bench import kernel

    def rate(peer: kernel.Peer) -> float:
        x, labels, weights = (tensor[: peer.rows].detach() for tensor in batch)
        for _ in range(2):
            start = time.process_time()
            sums = peer.sums(x.requires_grad_(work.backward), labels, weights)
            if work.backward:
                torch.autograd.grad(sums, x, sums.detach())
        return peer.rows / (time.process_time() - start)

    torch.set_num_threads(1)
    for work in kernel.CPU_WORK:
        batch, network = kernel.make_inputs(work, torch.device("cpu"))
        peers = kernel.peers(work, batch[1], network, compiled=True)
        slow = [name for name in ("vmap", "loop") if name in peers]
        turns = [{name: rate(peers[name]) for name in peers if name not in ("triton", *slow)} for _ in range(41)]
        rates = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
        rates |= {name: rate(peers[name]) for name in slow}
        quartiles = statistics.quantiles(turn["twin"] / turn["compiled"] for turn in turns)
        print(work, *(f"{name} {value / 1000:.3g}" for name, value in rates.items()), *(f"{q:.2f}" for q in quartiles))


if __name__ == "__main__":
    {figure.__name__: figure for figure in (summation, bf16, speed)}[sys.argv[1]]()
