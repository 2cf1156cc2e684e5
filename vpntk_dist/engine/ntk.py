"""The NTK view: a network's parameter gradient at a sample, normalised. φ(x) = ∇θ f(x) / ‖∇θ f(x)‖."""

import math
import pkgutil
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from vpntk_dist.common import local_names, seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import digest
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.views import Target, View
from vpntk_dist.release.recipe import Recipe, ViewSpec
from vpntk_kernels import Network, module_ntk_sums, ntk_sums


class Ntk(View):
    """The normalised parameter gradient of a fixed random ReLU network, of any signal.

    Options: `widths` of one or two hidden layers, `outputs` and `layer_norm`.

    Without a radius, rows are scaled to a mean square of 1. The gradient barely sees a row's scale, so prompts
    would otherwise drift in it. Weights are uniform in ±1/√inputs, as in `nn.Linear`.
    """

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        layers = list(enumerate(pairwise([self.width, *spec.options["widths"], spec.options.get("outputs", 1)])))
        self.network = Network(
            tuple(seeds.uniform((m, n), seed, spec.name, "weight", i) / math.sqrt(n) for i, (n, m) in layers),
            tuple(seeds.uniform((m,), seed, spec.name, "bias", i) / math.sqrt(n) for i, (n, m) in layers),
            spec.options.get("layer_norm", False),
        )
        self.dim = self.network.dim

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        x = self.scaled(rows) * (math.sqrt(self.width) if self.spec.radius is None else 1)
        options = {"backend": target.backend, "surrogate": target.surrogate}
        return ntk_sums(x.to(target.dtype), target.groups, target.weights, self.network, target.count, **options)  # type: ignore[arg-type]


_KIND = "module-ntk"


class ModuleNtk(View):
    """The normalised parameter gradient of a user's own network, for `--ntk-network`.

    A release must never choose code to run. So it stores the weights, and only a key for the factory's name.
    """

    def __init__(self, spec: ViewSpec, shape: tuple[int, ...], seed: int) -> None:
        super().__init__(spec, shape, seed)
        if (name := local_names.recall(spec.options["key"])) is None:
            raise UserError("This release is the NTK of its maker's own network. Name its code with --ntk-network.")
        try:
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seeds.derive("network", seed))
                self.network = pkgutil.resolve_name(name)(self.shape)
            if not isinstance(self.network, nn.Module):
                raise TypeError("it does not return an nn.Module")
            probe = torch.ones(1, *self.shape), torch.zeros(1, dtype=torch.int64), torch.ones(1)
            self.dim = module_ntk_sums(*probe, self.network, 1).shape[1]
        except Exception as error:  # It is the user's code, and may raise anything.
            raise UserError(
                f"--ntk-network {name} cannot be used ({error!r}). Name an importable function that takes a row's "
                f"shape, here {self.shape}, and returns a module for batches of such rows."
            ) from None

    def sums(self, rows: Tensor, target: Target) -> Tensor:
        x = self.scaled(rows) * (math.sqrt(self.width) if self.spec.radius is None else 1)
        x = x.view(-1, *self.shape)
        return module_ntk_sums(x, target.groups, target.weights, self.network, target.count, backend=target.backend)

    def pinned(self) -> Tensors:
        return {name: tensor.detach().cpu().clone() for name, tensor in self.network.state_dict().items()}

    def restore(self, pinned: Tensors) -> None:
        try:
            self.network.load_state_dict(pinned)
        except RuntimeError:
            raise UserError("The release was made with another network. Name its code with --ntk-network.") from None


def with_network(recipe: Recipe, name: str) -> Recipe:
    """The recipe with this network in place of each random one."""
    if not any(view.kind == "ntk" for view in recipe.views):
        raise UserError(f"--preset {recipe.preset} has no random network to replace. Use paper, features or dp-ntk.")

    def own(view: ViewSpec) -> ViewSpec:
        grid = {"grid": view.options["grid"]} if "grid" in view.options else {}
        return replace(view, kind=_KIND, options={"key": digest(["network", name]), **grid})

    changed = replace(recipe, views=tuple(own(view) if view.kind == "ntk" else view for view in recipe.views))
    name_network(changed, name)
    return changed


def name_network(recipe: Recipe, name: str) -> None:
    """Say which code a recipe's own network has on this machine."""
    for view in recipe.views:
        if view.kind == _KIND:
            local_names.remember(view.options["key"], name)
