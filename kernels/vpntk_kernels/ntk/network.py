"""The fixed network whose parameter gradients are the NTK features."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

LAYER_NORM_EPS = 1e-5
#: An entry whose square underflows would be missing from the norm, so it must not reach the sums.
SMALLEST_READOUT = 2.0**-60


@dataclass(frozen=True)
class Operands:
    """A network as the kernels read it, for one device and one dtype of rows."""

    weights: tuple[Tensor, ...]  # hidden layers only: the first in the rows' dtype, the second in fp32
    biases: tuple[Tensor, ...]  # fp32
    readout: Tensor  # fp32 [width]: v, the column sums of the output layer
    magnitudes: Tensor  # float64 [2]: the first layer's ‖W‖_F and ‖b‖
    outputs: int
    layer_norm: bool
    dim: int


@dataclass(frozen=True, eq=False)
class Network:
    """A ReLU MLP with one or two hidden layers, whose outputs are summed.

    `weights[l]` is [out, in] and `biases[l]` is [out], as in `nn.Linear`. With `layer_norm`, a LayerNorm without affine
    terms comes before the last layer. The kernels round the network to the dtype of the rows and keep that copy, so
    the tensors must not be changed in place.
    """

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]
    layer_norm: bool = False

    def __post_init__(self) -> None:
        if len(self.weights) not in (2, 3) or len(self.biases) != len(self.weights):
            raise ValueError("a Network has 2 or 3 linear layers, each with a bias; use module_ntk_sums for others")
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if weight.ndim != 2 or weight.numel() == 0 or bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"layer {index} needs a weight [out, in] and a bias [out], "
                    f"not {list(weight.shape)} and {list(bias.shape)}"
                )
            if index and weight.shape[1] != len(self.weights[index - 1]):
                raise ValueError(
                    f"layer {index} takes {weight.shape[1]} inputs but gets {len(self.weights[index - 1])}"
                )

    @property
    def dim(self) -> int:
        """The embedding's length: each hidden layer's weight and bias, then one output's row and bias."""
        return sum(weight.numel() + len(weight) for weight in self.weights[:-1]) + self.weights[-1].shape[1] + 1

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> "Network":
        return Network(
            tuple(weight.to(device=device, dtype=dtype) for weight in self.weights),
            tuple(bias.to(device=device, dtype=dtype) for bias in self.biases),
            self.layer_norm,
        )

    def operands(self, device: torch.device, dtype: torch.dtype) -> Operands:
        if (device, dtype) in self._prepared:
            return self._prepared[device, dtype]
        with torch.inference_mode(False), torch.no_grad():
            operands = self.to(device, dtype)._prepare()
        # Tensors made while a CUDA graph is being captured hold nothing until it is replayed.
        if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            self._prepared[device, dtype] = operands
        return operands

    @cached_property
    def _prepared(self) -> dict[tuple[torch.device, torch.dtype], Operands]:
        return {}

    def _prepare(self) -> Operands:
        first, *middle, last = (weight.detach().contiguous() for weight in self.weights)
        biases = tuple(bias.detach().float().clone() for bias in self.biases[:-1])
        readout = last.sum(0, dtype=torch.float64).float()
        return Operands(
            weights=(first, *(weight.float().clone() for weight in middle)),
            biases=biases,
            readout=torch.where(readout.abs() < SMALLEST_READOUT, 0, readout),
            magnitudes=torch.stack([torch.linalg.vector_norm(t, dtype=torch.float64) for t in (first, biases[0])]),
            outputs=len(last),
            layer_norm=self.layer_norm,
            dim=self.dim,
        )
