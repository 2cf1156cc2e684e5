"""Running a Triton kernel: compiled on a GPU, interpreted on a CPU.

Triton reads a kernel's annotations. `int` means int32 and `float` means fp32, and neither may be None. A stride that is
often 1 is annotated `tl.tensor`: only then does Triton compile for that case, in which its loads can be wide.
"""

from typing import Any

import torch
from torch import Tensor

from vpntk_kernels.tiles import Tile


def launch(kernel: Any, programs: int, tile: Tile, first: Tensor, *args: Any, **constants: Any) -> None:
    """Run `kernel` on the device of its first argument, with the tile's sides as its constants M, N and K.

    Grids have one axis, because CUDA limits the other two to 65,535 programs.
    """
    sides = {"M": tile.m, "N": tile.n, "K": tile.k}
    constants |= {name: side for name, side in sides.items() if name in kernel.arg_names}
    if first.device.type == "cpu":
        from vpntk_kernels.interpreter import interpret

        check_arguments(kernel, first, *args)
        interpret(kernel, (programs,), first, *args, **constants)
    else:
        run_compiled(kernel, programs, first, *args, **constants, num_warps=tile.warps, num_stages=tile.stages)


def check_arguments(kernel: Any, *args: Any) -> None:
    """Refuse what a GPU's launcher would refuse, and the interpreter would let pass."""
    for parameter, value in zip(kernel.params, args, strict=False):
        if parameter.annotation_type == "i32":
            fits = isinstance(value, int) and -(2**31) <= value < 2**31
        elif parameter.annotation_type == "fp32":
            fits = isinstance(value, int | float)
        else:
            fits = value.device == args[0].device if isinstance(value, Tensor) else isinstance(value, int | None)
        if not fits:
            raise TypeError(f"on a GPU, {kernel.fn.__name__} cannot take that {parameter.name}")


def run_compiled(kernel: Any, programs: int, first: Tensor, *args: Any, **constants: Any) -> None:
    with torch.cuda.device(first.device):
        kernel[(programs,)](first, *args, **constants)
