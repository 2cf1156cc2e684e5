"""What views read, besides the pixels and the extractor's output."""

from collections.abc import Iterable
from typing import ClassVar

from torch import nn

from vpntk_dist.common.registry import SIGNALS
from vpntk_dist.release.recipe import PIXELS, Recipe, SignalSpec, Tap
from vpntk_dist.release.release import Release


class Signal(nn.Module):
    """`forward` takes a batch of each signal in `spec.needs`, and gives [n, …]. A row may depend on no other row.

    It must give the right shape before `adapt` too, so that a release's size is known before it is charged.
    """

    #: What it is computed from, where a view names its kind and no `SignalSpec` declares it.
    needs: ClassVar[tuple[str, ...]] = (PIXELS,)
    #: Whether it is slow enough for `--cache` to keep it.
    costly: ClassVar[bool] = False
    #: Whether the private pass rounds long rows to fp16, to keep them in half the space. Views still get fp32.
    compact: ClassVar[bool] = False
    #: False if it is so cheap that the private pass keeps what it needs in its place.
    kept: ClassVar[bool] = True
    #: For any kernel that it calls. The feature map sets it.
    backend = "auto"

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        """`shapes` are those of one sample of each signal that it needs."""
        super().__init__()
        self.spec = spec

    def adapt(self, earlier: Release) -> None:
        """Called once, before the first round that reads it, with the noisy sums of the rounds before that."""


def load_signal(kind: str) -> type[Signal]:
    return SIGNALS.load(kind)


def find_signal(name: str, declared: Iterable[SignalSpec]) -> SignalSpec | None:
    """How a signal is computed. None for the pixels and the extractors' outputs."""
    if name == PIXELS or Tap.of(name):
        return None
    return next((spec for spec in declared if spec.name == name), None) or SignalSpec(
        name, name, load_signal(name).needs
    )


def ancestry(names: Iterable[str], declared: Iterable[SignalSpec]) -> list[str]:
    """These signals and all that they are computed from, each after what it needs."""
    found: list[str] = []
    for name in names:
        spec = find_signal(name, declared)
        found += ancestry(spec.needs, declared) if spec else [PIXELS]
        found.append(name)
    return list(dict.fromkeys(found))


def taps(names: Iterable[str], declared: Iterable[SignalSpec]) -> list[Tap]:
    """The extractors' outputs that these signals are computed from."""
    return [tap for name in ancestry(names, declared) if (tap := Tap.of(name))]
