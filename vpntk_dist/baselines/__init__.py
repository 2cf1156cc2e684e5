"""Rival methods, which read the private images at every step. Only `compare` imports them.

Each public module is one method. It may touch private rows only to compute a bounded value, which it hands to its
`Mechanism` for noise.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from vpntk_dist.baselines._mechanism import Mechanism
from vpntk_dist.common import plugins


@dataclass(frozen=True)
class Rival:
    #: From the mechanism to a function that draws images in [−1, 1] for labels, or for a classifier maps features
    #: to logits, as an `nn.Module`.
    train: Callable[[Mechanism], Callable[[Tensor], Tensor]]
    steps: int
    #: The chance that a step reads a unit. It is fixed, since one that followed the set's size would reveal it.
    rate: float
    #: From `--size` to the side at which it reads and draws images. None for a classifier, which reads features.
    side: Callable[[int], int] | None
    #: Its memory and time grow with the number of classes.
    most_classes: int = 100
    #: How many images of each class it makes, if it cannot make more.
    per_class: int | None = None
    #: The optional package that it needs, which is also the name of the extra.
    extra: str | None = None


def rival_names() -> list[str]:
    return plugins.choices(__name__)


def load_rival(name: str) -> Rival:
    return plugins.load(__name__, name, "--methods")
