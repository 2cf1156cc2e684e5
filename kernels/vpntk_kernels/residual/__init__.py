"""The sum of a linear head's clipped per-sample gradients under the cross-entropy loss.

    r = softmax(head·x) − onehot(y)        g = r·xᵀ        sums = Σ w·g / max(‖g‖, clip)

As ‖g‖ = ‖r‖·‖x‖, no per-sample gradient is stored: one product gives r, and a second the sums. The second has a
block axis: 256 rows at a time are added in fp32, and those partial sums in float64. So one call takes any number of
rows, and what a row adds does not depend on that number.
"""

import torch
from torch import Tensor

from vpntk_kernels.backend import check_rows, implementation
from vpntk_kernels.dispatch import Backend, Call, dispatch
from vpntk_kernels.residual import twin
from vpntk_kernels.rounding import true_fp32

# Within these, a row's coefficients w·r / max(‖g‖, clip) cannot overflow.
SMALLEST_CLIP = 2.0**-60
LARGEST_CLIP = 2.0**60


@torch.no_grad()
def residual_sums(
    x: Tensor,
    labels: Tensor,
    weights: Tensor,
    head: Tensor,
    clip: float,
    *,
    backend: Backend = "auto",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Sum weight·g / max(‖g‖, clip) over the rows: `x` [n, d] and `head` [classes, d] give [classes, d] in `dtype`.

    Both products are in fp32, whatever the dtypes. The result has no gradient. For a bias, give `x` a constant column.
    """
    if head.ndim != 2 or head.shape[1:] != x.shape[1:] or not head.is_floating_point():
        raise ValueError(
            f"head must be floating-point [classes, d] for x [n, d], not {head.dtype} {list(head.shape)} "
            f"for {list(x.shape)}"
        )
    check_rows(x, labels, weights, len(head))
    if not SMALLEST_CLIP <= clip <= LARGEST_CLIP:
        raise ValueError(f"clip must be between 2⁻⁶⁰ and 2⁶⁰, not {clip}")
    if len(x) == 0:
        return weights.new_zeros(head.shape, dtype=dtype)
    head = head.detach().to(x.device, torch.float32).contiguous()
    # As a tensor, the clip may change from call to call without anything being compiled again.
    bound = weights.new_full((1,), clip, dtype=torch.float64)
    call = Call.of("residual", x, len(head))
    return dispatch(call, backend, _sums, twin.closed, x, labels, weights, head, bound).to(dtype)


def _sums(x: Tensor, labels: Tensor, weights: Tensor, head: Tensor, clip: Tensor, triton: bool) -> Tensor:
    with true_fp32(x.device):
        return implementation("residual", triton).sums(x, labels, weights, head, clip)
