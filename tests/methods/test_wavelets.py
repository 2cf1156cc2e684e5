"""The wavelets of a nearly flat image are small differences, and no setting of the caller's may round them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vpntk_dist.classifier.scattering import Scattering

FLAT = 0.7 + 0.004 * torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_autocast_and_the_kernel_leave_the_rows_as_they_are():
    scattering = Scattering(3)
    expected = scattering(FLAT)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(scattering(FLAT), expected)
    assert (scattering(FLAT, "triton") - expected).norm() < 1e-4 * expected.norm()


def test_no_convolution_reaches_a_gpu_or_an_exported_graph():
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.name())
            return op(*args, **kwargs or {})

    scattering = Scattering(3).to("meta")
    with Watch():
        scattering(FLAT.to("meta").requires_grad_()).sum().backward()
    program = torch.export.export(Scattering(3), (FLAT,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert "aten::mm" in seen and not any("conv" in str(op) for op in (*seen, *(n.target for n in program.graph.nodes)))
    assert torch.allclose(program.module()(FLAT), Scattering(3)(FLAT), atol=1e-3)
