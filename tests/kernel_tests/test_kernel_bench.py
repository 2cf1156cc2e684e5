import json
from dataclasses import replace

import pytest
import torch

from kernel_tests.cases import DEVICE, relative_error
from vpntk_dist.commands.bench import kernel
from vpntk_kernels import reference


@pytest.mark.parametrize("work", kernel.QUICK_WORK[:4], ids=lambda work: work.op)
def test_the_peers_compute_the_whole_result(work):
    work = replace(work, classes=3)
    (x, labels, weights), network = kernel.make_inputs(work, DEVICE)
    x.requires_grad_(work.backward)
    if network is None:
        expected = (reference.moment_sums if work.op == "moments" else reference.outer_sums)(x, labels, weights, 3)
    else:
        expected = reference.ntk_sums(x, labels, weights, network, 3)
    peers = kernel.peers(work, labels, network, compiled=False)
    for name in [name for name, peer in peers.items() if peer.sums is not None and name != "two_gemms"]:
        sums = peers[name].sums(x, labels, weights)
        assert relative_error(sums.detach(), expected.detach()) < 1e-5, name
        if work.backward:
            gradients = (
                torch.autograd.grad(total.square().sum(), x, retain_graph=True)[0] for total in (sums, expected)
            )
            assert relative_error(*gradients) < 1e-5, name


@pytest.mark.parametrize(("op", "width"), [("residual", 0), *((op, 3) for op in kernel.LAYERS)])
def test_the_other_peers_agree(op, width):
    work = kernel.Work(op, "fp32", 16, 24, width, 3)
    batch, _ = kernel.make_inputs(work, DEVICE)
    peers = kernel.peers(work, batch[1], None, compiled=False)
    assert relative_error(peers["twin"].sums(*batch), peers["eager"].sums(*batch)) < 1e-5


def test_quick_rows():
    pytest.importorskip("triton")
    rows = json.loads(json.dumps(kernel.kernel_rows(DEVICE, quick=True)))
    assert [row["op"] for row in rows] == ["forward", "forward+backward", "moments", "outer", "statistics"]
    for row in rows:
        assert set(row) == {"op", "dtype", "n", "d", "width", "classes", "samples_per_s"}
        rates = row["samples_per_s"]
        assert rates.pop("compiled") is None and all(rate > 0 for rate in rates.values())
        assert set(rates) - {"auto"} == {"triton", "twin", "eager"} | (
            {"vmap", "loop", "two_gemms"} if "forward" in row["op"] else set()
        )
