"""The prompt network of the `painter` preset.

A classifier trained on synthetic images seizes on anything that tells their classes apart, such as the artefacts of
a network that knows the class. So the class enters in two places only, both read from the release with the noise
filtered out: a Gaussian over styles, and a template. Everything else is shared by the classes:

    template + shapes·z  →  warp  →  + random field  →  convolutions  →  the drawn style is imposed
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.common.storage import Json
from vpntk_dist.engine.denoise import shrink_classes, shrink_maps, spectral_groups
from vpntk_dist.engine.extractors import resize
from vpntk_dist.engine.objective import Objective, released_targets, shares
from vpntk_dist.engine.prompts import Context, Prompt, Settings, require_views
from vpntk_dist.generators.drawing import draw_bank, pick
from vpntk_dist.methods.images.fields import smooth, warped
from vpntk_dist.methods.images.spectrum import Spectrum
from vpntk_dist.methods.images.style import Style, Traits
from vpntk_dist.release.release import Release
from vpntk_kernels import unpack_outer

#: The views that are matched, and what their shares are multiplied by in the loss. Styles are imposed instead.
#: The deep layers make things recognisable. More weight on them does not raise a classifier's accuracy.
EMPHASIS = {"spectrum": 6, "coarse_mean": 12, "coarse_outer": 8, "tints": 4}
EMPHASIS |= {"stage0": 4, "stage1": 4, "stage2": 1, "stage3": 1}


@dataclass(frozen=True)
class Brushwork:
    """Saved with each model. Models of format 1 saved none, and have these values."""

    #: The number of free shapes, and how many frequencies on a side a shape has.
    shapes: int = 16
    shape_side: int = 16
    #: The sides of the grids of gains and of the warp, and the warp's deviation as a share of half the image.
    grid: int = 8
    warp_grid: int = 3
    warp: float = 0.02
    channels: int = 32
    #: How fast a class's template moves, beside the shared one. Faster, it would learn the release's noise.
    own_pace: float = 0.4
    #: The norm of the mean `spectrum` from which images count as aligned. Faces have 0.4, and aerial views 0.03.
    aligned: float = 0.25
    emphasis: dict[str, float] = field(default_factory=lambda: dict(EMPHASIS))


class Painter(Prompt):
    defaults = Settings(steps=120, batch_size=120, lr=0.02, parts=2, decay=True)
    style_mean: Tensor
    style_root: Tensor
    #: Like `layout` and `shapes`, a spectrum in units of the prior.
    template: Tensor
    #: From 0 to 1: whether things have their places in these images.
    alignment: Tensor
    #: A generator's images, which stand in for the field's white noise.
    textures: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        self.design = design = Brushwork(**config.get("design", {}))
        self.style = Style(Spectrum(config["size"]))
        classes, traits = config["classes"], len(self.style.usual)
        side, kept = self.style.spectrum.side, self.style.spectrum.kept
        self.sizes = [traits, design.shapes, 2 * design.warp_grid**2, design.grid**2, 3 * side**2]
        self.noise_dim = sum(self.sizes)
        self.register_buffer("style_mean", torch.zeros(classes, traits))
        self.register_buffer("style_root", torch.zeros(classes, traits, traits))
        self.register_buffer("template", torch.zeros(classes, 3, kept, kept))
        self.register_buffer("alignment", torch.zeros(1))
        self.register_buffer("textures", torch.zeros(classes, config["bank"], 3, side, side, dtype=torch.uint8))
        self.layout = nn.Parameter(torch.zeros(3, kept, kept))
        self.own_layout = nn.Parameter(torch.zeros(classes, 3, kept, kept))
        shape = (3, min(kept, design.shape_side), min(kept, design.shape_side))
        self.shapes = nn.Parameter(torch.cat([torch.zeros(traits, *shape), 0.05 * torch.randn(design.shapes, *shape)]))
        self.place_gain = nn.Parameter(torch.zeros(3, design.grid, design.grid))
        self.softening = nn.Parameter(torch.zeros(len(self.style.bands)))
        self.refiner = Refiner(design.channels, design.grid)

    @classmethod
    def start(cls, context: Context) -> Self:
        release = context.release
        require_views(release, "painter", "style_centre", "style_mean", "style_outer", "spectrum", "coarse_mean")
        bank = context.settings.bank if context.generator else 0
        prompt = cls(
            {"classes": len(release.classes), "size": release.recipe.size, "bank": bank, "design": asdict(Brushwork())}
        )
        spectrum = prompt.style.spectrum
        prompt.style_mean, prompt.style_root = style_gaussian(release)
        means = shrink_spectra(*release.mean("spectrum"), release.proportions()).float()
        expected = spectrum.fine(spectrum.prior[None])
        prompt.template = means * expected.norm() * torch.where(expected > 0, 1 / expected, 0)
        strength = release.proportions().float() @ means.flatten(1).norm(dim=1)
        prompt.alignment = (strength[None] / prompt.design.aligned).clamp_max(1).square()
        if bank:
            prompt.textures = draw_bank(context, lambda images: resize(images, spectrum.side).mul(255).round().byte())
        return prompt

    def objective(self, context: Context) -> Objective:
        release, proportions, emphasis = context.release, context.release.proportions(), self.design.emphasis
        means = {"spectrum": shrink_spectra(*release.mean("spectrum"), proportions).flatten(1)}
        means["coarse_mean"] = shrink_classes(*release.mean("coarse_mean"), proportions)
        for name, view in context.feature_map.views.items():
            if view.spec.kind == "moments":
                means[name] = shrink_maps(*release.mean(name), release.proportions(name), view.shape[-1])
        targets = {name: t for name, t in released_targets(release, means).items() if name in emphasis}
        weights = {name: share * emphasis[name] for name, share in shares(release).items() if name in targets}
        return Objective(targets, weights, context.settings.loss)

    def bank_images(self) -> Tensor | None:
        return self.textures.flatten(0, 1) if self.config["bank"] else None

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        spectrum, side = self.style.spectrum, self.style.spectrum.side
        z_style, z_shape, z_warp, z_patch, white = noise.split(self.sizes, 1)
        traits = self.style.traits(self.style_mean[labels] + (self.style_root[labels] @ z_style[:, :, None])[:, :, 0])
        prior = spectrum.prior / spectrum.prior.norm(dim=(1, 2), keepdim=True)
        # Without alignment, a layout that follows z_style would only let a classifier work back to the class's mean.
        shapes = torch.einsum("nk,kahw->nahw", torch.cat([z_style * self.alignment, z_shape], 1), self.shapes)
        templates = self.template + self.layout + self.design.own_pace * self.alignment * self.own_layout
        layout = spectrum.invert((_padded(templates.index_select(0, labels), side) + _padded(shapes, side)) * prior)
        content = warped(layout, self.design.warp * z_warp.view(-1, 2, self.design.warp_grid, self.design.warp_grid))
        detail = spectrum.invert(self._white(labels, white) * prior)
        content = self.refiner(content + detail * self._gains(traits, z_patch))
        traits = traits._replace(log_amplitudes=traits.log_amplitudes + self.alignment * self.softening)
        images = spectrum.to_images(self.style.impose(spectrum.transform(content), traits))
        return resize(images.clamp(0, 1), self.config["size"])

    def _white(self, labels: Tensor, noise: Tensor) -> Tensor:
        spectrum = self.style.spectrum
        if not self.config["bank"]:
            return noise.view(-1, *spectrum.prior.shape)
        textures = spectrum.from_images(pick(self.textures, labels, noise[:, 0]) / 255)
        whitened = textures * torch.where(spectrum.prior > 0, 1 / spectrum.prior, 0)
        return F.normalize(whitened.flatten(2), dim=2).view_as(whitened) * spectrum.side

    def _gains(self, traits: Traits, noise: Tensor) -> Tensor:
        """Detail that comes in patches has heavy tails: the kurtosis of exp(s·z)·noise is 3·exp(4s²)."""
        s = ((traits.log_kurtosis - 1.1).clamp(0, 3) / 4).sqrt()[:, :, None, None]
        patches = 1.4 * s * noise.view(-1, 1, self.design.grid, self.design.grid) - s.square()
        return smooth(patches + self.place_gain, self.style.spectrum.side).exp()


class Refiner(nn.Module):
    """Convolutions that know where they are, and not the class. At first they change nothing.

    They enlarge bilinearly: a transposed convolution would hide unwanted detail in a chequered pattern.
    """

    def __init__(self, channels: int, grid: int) -> None:
        super().__init__()
        self.down = nn.ModuleList([nn.Conv2d(3, channels, 4, 2, 1), nn.Conv2d(channels, channels, 4, 2, 1)])
        self.place = nn.Parameter(torch.zeros(channels, grid, grid))
        self.middle, self.skip = nn.Conv2d(channels, channels, 3, 1, 1), nn.Conv2d(channels, channels, 1)
        self.out = nn.Conv2d(channels, 3, 3, 1, 1, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, content: Tensor) -> Tensor:
        half = F.silu(self.down[0](content.contiguous(memory_format=torch.channels_last)))
        quarter = 0.3 * self.down[1](half)
        quarter = F.silu(quarter + 4 * smooth(self.place, quarter.shape[-1]))
        quarter = quarter + F.silu(0.3 * self.middle(quarter))
        half = F.silu(self.skip(half) + resize(quarter, half.shape[-1]))
        return content + resize(0.1 * self.out(half), content.shape[-1])


def _padded(coefficients: Tensor, side: int) -> Tensor:
    return F.pad(coefficients, (0, side - coefficients.shape[-1]) * 2)


def shrink_spectra(means: Tensor, noise: Tensor, proportions: Tensor) -> Tensor:
    """The same for means of the source `spectrum`. Returns [classes, 3, side, side]."""
    side = math.isqrt(means.shape[1] // 3)
    return shrink_classes(means, noise, proportions, spectral_groups(torch.arange(3), side)).view(-1, 3, side, side)


def style_gaussian(release: Release) -> tuple[Tensor, Tensor]:
    """Each class's mean style [classes, d], and the symmetric root of its covariance [classes, d, d]."""
    radius = release.recipe.view("style_outer").radius or 1
    offset, _ = release.mean("style_mean")
    offset = offset / offset.norm(dim=1, keepdim=True).clamp_min(1)
    second, noise = release.mean("style_outer")
    second = unpack_outer(shrink_classes(second, noise, release.proportions()))
    values, vectors = torch.linalg.eigh(second - offset[:, :, None] * offset[:, None])
    values = values.clamp_min(0.35 * noise * math.sqrt(offset.shape[1] / 2))
    values = values / values.sum(1, keepdim=True).clamp_min(1)  # Clipped rows lie in the unit ball.
    root = vectors * values.sqrt()[:, None] @ vectors.mT
    return (release.centre("style_centre") + radius * offset).float(), (radius * root).float()
