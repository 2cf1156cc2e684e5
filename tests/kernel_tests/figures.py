"""The tables of docs/explanation/kernels.md: `PYTHONPATH=tests python -m kernel_tests.figures NAME`."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from kernel_tests.cases import DTYPES, errors, make_op, make_rows
from vpntk_kernels.rounding import SHRINK

BACKENDS = ("torch", "triton")


def accuracy() -> None:
    for name, d, widths in (
        ("shallow", 512, (800,)),
        ("layer_norm", 512, (800,)),
        ("two_layers_norm", 128, (3000, 200)),
        ("moment", 16_384, None),
        ("outer", 384, None),
    ):
        for backend in BACKENDS:
            op = make_op(name, d, backend, surrogate=4.0, widths=widths)
            cells = []
            for dtype in DTYPES.values():
                sums, without_grad, gradient = errors(op, *make_rows(32, d, 2, dtype, op.network), 2).values()
                cells.append(f"{max(sums, without_grad):.1e} / {gradient:.1e}")
            print("", name, backend, *cells, "", sep=" | ")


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


def resources() -> None:
    import triton

    from kernel_tests.compiling import CALLS, compiled_for, launch_on_meta

    for capability, target in ((80, "sm_80"), (90, "sm_90a")):
        for call in CALLS:
            with compiled_for(capability) as launched:
                launch_on_meta(call)
            for _, binary in launched:
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "kernel.ptx").write_text(binary.asm["ptx"])
                    command = [triton.knobs.nvidia.ptxas.path, "-arch", target, "-v", "kernel.ptx"]
                    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
                used = re.findall(r"\d+ registers|\d+ bytes spill stores|serialized", log)
                print(target, call, binary.name, f"{binary.metadata.shared / 1024:g} KB shared", *used)


if __name__ == "__main__":
    {figure.__name__: figure for figure in (accuracy, summation, bf16, speed, resources)}[sys.argv[1]]()
