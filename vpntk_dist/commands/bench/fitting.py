"""A step of `fit` on a `paper` release, beside the same step in eager PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from vpntk_dist.commands.bench.kernel import eager_ntk
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.fitting.ddp_engine import DdpEngine
from vpntk_dist.engine.fitting.graphed import fastest_step
from vpntk_dist.engine.fitting.training import Trainer
from vpntk_dist.engine.ntk import Ntk
from vpntk_dist.engine.prompts import Context
from vpntk_dist.methods.vpntk.paper import Shift, ShiftSettings
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import COUNT
from vpntk_dist.release.release import Release


def fit_steps(feature_map: FeatureMap, batch_size: int | None = None) -> dict[str, Callable[[], Tensor]]:
    """Both run on one device, from the same made-up release and the same bank of features.

    Ours also computes the mask's surrogate gradient, which the eager step is spared.
    """
    view = feature_map.views["ntk"]
    ranks = Ranks.alone()
    classes = feature_map.classes
    assert isinstance(view, Ntk)
    rng = torch.Generator().manual_seed(0)
    sums = {COUNT: torch.full((classes, 1), 100.0), "ntk": torch.randn(classes, view.dim, generator=rng)}
    names = tuple(map(str, range(classes)))
    release = Release(feature_map.recipe, Guarantee(1), names, {name: t.double() for name, t in sums.items()})
    settings = replace(Shift.defaults, batch_size=batch_size or Shift.defaults.batch_size)
    context = Context(release, feature_map, settings, ranks)
    bank = torch.rand(classes, settings.bank, view.width, generator=rng)

    def trainer() -> Trainer:
        prompt = Shift.from_bank(bank, ShiftSettings.kappa).to(ranks.device)
        return Trainer(prompt, prompt.objective(context), DdpEngine(prompt, settings, ranks), context)

    ours = fastest_step(trainer())
    numbers = count()
    peer = trainer()
    closed = eager_ntk(view.network.to(ranks.device), classes)
    optimizer = torch.optim.Adam(peer.prompt.parameters(), settings.lr)

    def eager() -> Tensor:
        noise = torch.randn(len(peer.labels), peer.prompt.noise_dim, device=ranks.device)
        rows = peer.prompt(peer.labels, noise) * view.width**0.5
        embedding = closed(rows, peer.labels, peer.weights, len(rows) // classes)
        loss = peer.objective(embedding.view(1, -1)) + settings.alpha * peer.prompt.penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return {"vpntk": lambda: ours(next(numbers)), "eager": eager}
