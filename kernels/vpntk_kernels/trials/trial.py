"""One call on made-up rows, and what can be measured on it: its results, its norm bound and its time."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vpntk_kernels import reference
from vpntk_kernels.dispatch import Call, Choice
from vpntk_kernels.moments import mean_sums, moment_sums
from vpntk_kernels.ntk import ntk_sums
from vpntk_kernels.ntk.network import Network
from vpntk_kernels.outer import outer_sums
from vpntk_kernels.residual import residual_sums

OPERATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "ntk": (ntk_sums, reference.ntk_sums),
    "mean": (mean_sums, reference.mean_sums),
    "moments": (moment_sums, reference.moment_sums),
    "outer": (outer_sums, reference.outer_sums),
    "residual": (residual_sums, reference.residual_sums),
}
#: The largest relative L2 error that passes.
TOLERANCE = {torch.float32: 5e-5, torch.float16: 2e-2, torch.bfloat16: 2e-2}
TIMED_SECONDS = 0.05


class Trial:
    """The inputs come from the call's shapes and a fixed seed. No global generator is touched."""

    def __init__(self, call: Call, device: torch.device) -> None:
        self.call = call
        self.device = device
        # Small inputs are the same on every device. Large ones would take a CPU too long.
        large = device.type == "cuda" and call.n * call.d > 2**16
        self._generator = torch.Generator(device if large else "cpu").manual_seed(0)
        self._pull: Tensor | None = None
        self.labels = (self._uniform(call.n) * call.classes).long().clamp_max(call.classes - 1)
        self.weights = 0.1 + 0.9 * self._uniform(call.n)
        self.options: dict[str, Any] = {"classes": call.classes}
        if call.op == "ntk":
            x = self._coarse(call.n, call.d) / 8
            self.options |= {"network": self._network(), "surrogate": call.surrogate}
        else:
            # Norms lie on both sides of 1.
            x = (self._uniform(call.n, call.d) - 0.5) * (2 ** (4 * self._uniform(call.n, 1)) / math.sqrt(call.d))
        if call.op == "residual":
            self.options = {"head": 4 * self._uniform(call.classes, call.d) - 2, "clip": 0.5}
        self.x = x.to(call.dtype)

    def results(self, choice: Choice | None) -> list[Tensor]:
        """The sums, then the gradient if the call has a backward pass. With no choice, the reference's."""
        return self._run(choice, self.x, self.labels, self.weights)

    def error(self, choice: Choice, expected: list[Tensor]) -> float:
        """The larger relative L2 error of the sums and the gradient. It is NaN if either is."""
        pairs = zip(self.results(choice), expected, strict=True)
        errors = [(a.float() - b.float()).norm() / b.float().norm().clamp_min(1e-30) for a, b in pairs]
        return float(torch.stack(errors).max())

    def largest_norm(self, choice: Choice) -> float:
        """The most that a row adds, over its weight. Beside it lie rows of NaN and infinity, which must add nothing."""
        call = self.call
        # Each class gets one row, so nothing is summed. A residual reaches every class, so there is one in all.
        alone = min(call.n, 1 if call.op == "residual" else call.classes)
        x = self.x * 16
        x[alone::2, -1] = math.nan
        x[alone + 1 :: 2, 0] = math.inf
        labels = torch.arange(call.n, device=self.device) % call.classes
        if call.op == "residual":  # The least likely label gives a gradient that needs clipping.
            labels[:1] = (x[:1].float() @ self.options["head"].T).argmin(1)
        sums = self._run(choice, x, labels, self.weights)[0]
        rows = sums.view(1, -1) if call.op == "residual" else sums[:alone]
        norms = torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=torch.float64) for part in rows.split(16)])
        return float((norms / self.weights[:alone]).max())

    def seconds(self, choice: Choice) -> float:
        """The median time of a call, among enough calls for launches to overlap with work."""
        from torch.utils.benchmark import Timer

        timer = Timer(
            "run(choice)", globals={"run": self.results, "choice": choice}, num_threads=torch.get_num_threads()
        )
        return timer.blocked_autorange(min_run_time=TIMED_SECONDS).median

    def _run(self, choice: Choice | None, x: Tensor, labels: Tensor, weights: Tensor) -> list[Tensor]:
        fast, exact = OPERATIONS[self.call.op]
        x = x.detach().requires_grad_(self.call.backward)
        with torch.set_grad_enabled(self.call.backward):
            if choice is None:
                sums = exact(x, labels, weights, **self.options)
            else:
                sums = fast(x, labels, weights, **self.options, backend=choice)
        if not self.call.backward:
            return [sums]
        if self._pull is None:
            self._pull = self._uniform(*sums.shape) - 0.5
        return [sums.detach(), *torch.autograd.grad(sums, x, self._pull.to(sums.dtype))]

    def _network(self) -> Network:
        """Its first pre-activations are exact in any order of summation, and never zero, so no mask can flip there."""
        weights = []
        biases = []
        for inputs, outputs in itertools.pairwise((self.call.d, *self.call.widths)):
            unit = 2.0 ** -(3 + inputs.bit_length() // 2)
            weights.append(self._coarse(outputs, inputs) * unit)
            biases.append((8 * self._coarse(outputs) + 0.5) * unit / 8)
        return Network(tuple(weights), tuple(biases), self.call.layer_norm)

    def _coarse(self, *shape: int) -> Tensor:
        """Whole numbers from −8 to 8."""
        return (16 * self._uniform(*shape) - 8).round()

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._generator.device).to(self.device)
