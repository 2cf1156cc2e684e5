"""Each launch is compiled for sm_90 and passed to Triton's C launcher, and then interpreted to get its values."""

import ctypes
import subprocess
from collections import Counter
from pathlib import Path

import torch
from triton import knobs
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver

from gpu.pretend.device import OnDevice, note_launch, on_host
from vpntk_kernels import launch
from vpntk_kernels.interpreter import interpret

#: What an H100 gives one program.
SHARED_BYTES, THREADS = 227 * 1024, 1024
#: By kernel, the launches that reached the driver.
launches = Counter()


def install(folder):
    library = folder / "libcuda.so.1"
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    reached = ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "launches")
    knobs.nvidia.libcuda_path = str(folder)
    cuda = CudaDriver()
    cuda.get_device_capability = lambda device: (9, 0)
    cuda.get_current_device = lambda: 0
    cuda.get_current_stream = lambda device: 0
    cuda.utils.get_device_properties = lambda device: {"max_shared_mem": SHARED_BYTES}
    cuda.utils.load_binary = lambda *binary: (0, 0, 0, 0, THREADS)
    driver.set_active(cuda)

    def run(kernel, programs, *args, **constants):
        if any(isinstance(value, torch.Tensor) and not isinstance(value, OnDevice) for value in args):
            raise ValueError(f"A pointer argument of {kernel.__name__} cannot be accessed from Triton (cpu tensor?)")
        note_launch(kernel.__name__, args)
        before = reached.value
        kernel[(programs,)](*args, **constants)
        launches[kernel.__name__] += reached.value - before
        own = {name: value for name, value in constants.items() if name in kernel.arg_names}
        interpret(kernel, (programs,), *map(on_host, args), **own)

    launch.run_compiled = run
