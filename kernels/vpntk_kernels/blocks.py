"""Pieces that several Triton kernels share."""

import torch
import triton
import triton.language as tl


def lift(dtype: torch.dtype) -> float:
    """The power of two by which coefficients in [0, 1] are raised, so that fp16 holds the small ones too."""
    return 2.0**14 if dtype == torch.float16 else 1.0


@triton.jit
def span(index: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """The indices that tile number `index` covers. They are int64, and so is every offset made from them."""
    return index.to(tl.int64) * SIDE + tl.arange(0, SIDE)


@triton.jit
def truncate(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 towards zero to a value that `dtype` holds exactly, so that a later cast cannot enlarge it."""
    if dtype == tl.bfloat16:
        value = (value.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    elif dtype == tl.float16:
        value = (value.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
        value = tl.where(tl.abs(value) < 2.0**-14, 0.0, value)
    return value


@triton.jit
def matmul(
    total: tl.tensor,
    a_rows: tl.tensor,
    rows_ok: tl.tensor,
    b_columns: tl.tensor,
    columns_ok: tl.tensor,
    b_step: int,
    depth: int,
    K: tl.constexpr,
) -> tl.tensor:
    """total + A·B in the dtype of B, from pointers to the start of each row of A and of each column of B."""
    steps = tl.arange(0, K)
    a_at = a_rows[:, None] + steps[None, :]
    b_at = b_columns[None, :] + steps.to(tl.int64)[:, None] * b_step
    for start in range(0, depth, K):
        inside = steps < depth - start
        a = tl.load(a_at, rows_ok[:, None] & inside[None, :], other=0.0)
        b = tl.load(b_at, inside[:, None] & columns_ok[None, :], other=0.0)
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
        a_at += K
        b_at += tl.cast(b_step, tl.int64) * K
    return total
