"""What the painter needs to make pictures: each class's style, its layout, and how its parts look and vary."""

import torch
from torch import Tensor

from vpntk_dist.engine.signals import Signal
from vpntk_dist.methods.images.spectrum import Spectrum
from vpntk_dist.methods.images.style import Style
from vpntk_dist.release.recipe import Preset, Recipe, SignalSpec, ViewSpec

_VIEWS = [
    ViewSpec("style_centre", "mean", 0.04, "style", radius=10),
    ViewSpec("style_mean", "mean", 0.06, "style", radius=4, centre="style_centre"),
    ViewSpec("style_outer", "outer", 0.2, "style", radius=4, centre="style_centre"),
    ViewSpec("spectrum", "mean", 0.22, "spectrum"),
    ViewSpec("coarse_centre", "mean", 0.01, "coarse", radius=10, by_class=False),
    ViewSpec("coarse_mean", "mean", 0.14, "coarse", radius=5, centre="coarse_centre"),
    ViewSpec("coarse_outer", "outer", 0.13, "coarse", radius=5, centre="coarse_centre", by_class=False),
    ViewSpec("tints", "moments", 0.07, "tints", options={"grid": 8}),
    ViewSpec("stage0", "moments", 0.03, "stage0", options={"grid": 16}),
    ViewSpec("stage1", "moments", 0.03, "stage1", options={"grid": 8}),
    ViewSpec("stage2", "moments", 0.04, "stage2", by_class=False, options={"grid": 8}),
    ViewSpec("stage3", "moments", 0.03, "stage3", by_class=False, options={"grid": 4}),
]
_ROUNDS = [[view for view in _VIEWS if not view.centre], [view for view in _VIEWS if view.centre]]
PAINTER = Preset(
    lambda setup: _ROUNDS, prompt="painter", extractor="timm/resnet18.a1_in1k", most_classes=200, feeds_at_size=True
)


class Cosines(Signal):
    """The pixels' whole cosine spectrum, on one brightness axis and two colour axes."""

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.spectrum = Spectrum(recipe.size)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.spectrum.from_images(pixels.float().expand(-1, 3, -1, -1))


class Fine(Cosines):
    """The cosine spectrum, whitened by a public prior."""

    needs = ("cosines",)

    def forward(self, cosines: Tensor) -> Tensor:
        return self.spectrum.fine(cosines)


class Tints(Cosines):
    """The pixels, with colour made as strong as brightness."""

    needs = ("cosines",)

    def forward(self, cosines: Tensor) -> Tensor:
        return self.spectrum.tints(cosines)


class Coarse(Cosines):
    """The style, and the lowest mirror-symmetric frequencies."""

    needs = ("cosines", "style")

    def forward(self, cosines: Tensor, style: Tensor) -> Tensor:  # type: ignore[override]
        return torch.cat([style, self.spectrum.lowest(cosines)], 1)


class StyleSignal(Signal):
    """About sixteen numbers for an image's colour and texture."""

    needs = ("cosines",)

    def __init__(self, spec: SignalSpec, shapes: list[tuple[int, ...]], recipe: Recipe) -> None:
        super().__init__(spec, shapes, recipe)
        self.style = Style(Spectrum(recipe.size))

    def forward(self, cosines: Tensor) -> Tensor:
        return self.style(cosines)
