"""Every kernel compiles for Ampere and Hopper as it is launched, and fits. None of this needs a GPU."""

import importlib
import inspect
import pkgutil

import pytest

import vpntk_kernels

triton = pytest.importorskip("triton")
from kernel_tests.compiling import CALLS, call, compiled_for  # noqa: E402

# The shared memory that a program can have. Ampere's limit is that of its smallest GPUs, not the A100's.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async"}


def all_kernels():
    """The Triton functions that some host function names. The others are called only by kernels."""
    found = set()
    for entry in pkgutil.walk_packages(vpntk_kernels.__path__, "vpntk_kernels."):
        members = vars(importlib.import_module(entry.name))
        named = {name for value in members.values() if inspect.isfunction(value) for name in value.__code__.co_names}
        found |= {members[name] for name in named if isinstance(members.get(name), triton.JITFunction)}
    return found


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(capability):
    with compiled_for(capability) as launched:
        for arguments in CALLS:
            call(*arguments)
    assert {kernel for kernel, _ in launched} == all_kernels()
    for _, binary in launched:
        assert binary.metadata.target.arch == capability and binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_BYTES[capability], binary.name
        assert "tf32" not in binary.asm["ptx"] and "atom." not in binary.asm["ptx"], binary.name
    on_tensor_cores = {binary.name for _, binary in launched if TENSOR_CORES[capability] in binary.asm["ptx"]}
    assert on_tensor_cores == {"_activate", "_accumulate", "_class_matmul", "_gradient"}
