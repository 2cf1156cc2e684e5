"""Class-wise sums of bounded per-row embeddings, as Triton kernels and as their PyTorch twins.

Every `*_sums` function takes rows `x` (fp32, fp16 or bf16), unsorted int64 `labels` [n] and fp32 `weights` [n] in
[0, 1]. It returns fp32 [classes, dim] and, except for `residual_sums`, is differentiable with respect to `x`. As
computed, one row adds a vector of L2 norm at most its weight. A row that is not finite, or whose label is outside
[0, classes), adds exactly zero.

`layer_statistics` and `layer_positions` turn an extractor's map into such rows.

`backend` is "triton", "torch" or "auto" (on CUDA, Triton or whatever `tuning` found faster; otherwise the twin). On
CPU tensors, "triton" runs Triton's interpreter. Triton is imported on first use.
"""

from vpntk_kernels.backend import fastest_dtype, uses_triton
from vpntk_kernels.layers import layer_positions, layer_statistics
from vpntk_kernels.module_ntk import module_ntk_sums
from vpntk_kernels.moments import mean_sums, moment_sums
from vpntk_kernels.ntk import ntk_sums
from vpntk_kernels.ntk.network import Network
from vpntk_kernels.outer import outer_sums, unpack_outer
from vpntk_kernels.pixels import modulus, stretch
from vpntk_kernels.residual import residual_sums
from vpntk_kernels.rounding import BLOCK_ROWS, true_fp32
from vpntk_kernels.trials.comparison import Verdict, compare
from vpntk_kernels.trials.search import tuning

__all__ = [
    "BLOCK_ROWS",
    "Network",
    "Verdict",
    "compare",
    "fastest_dtype",
    "layer_positions",
    "layer_statistics",
    "mean_sums",
    "module_ntk_sums",
    "modulus",
    "moment_sums",
    "ntk_sums",
    "outer_sums",
    "residual_sums",
    "stretch",
    "true_fp32",
    "tuning",
    "unpack_outer",
    "uses_triton",
]
