"""The prompt network of the `painter` preset.

A judge trained on synthetic images seizes on anything that tells their classes apart, such as the artefacts of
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
from vpntk_dist.engine.fitting.denoise import shrink_classes, shrink_maps, spectral_groups
from vpntk_dist.engine.objective import Objective, released_targets, shares
from vpntk_dist.engine.prompts import Context, Prompt, Settings, require_views
from vpntk_dist.engine.resampling import resize
from vpntk_dist.generators.drawing import draw_bank, pick
from vpntk_dist.methods.images.fields import smooth, warped
from vpntk_dist.methods.images.spectrum import Spectrum
from vpntk_dist.methods.images.style import Style, Traits
from vpntk_dist.release.release import Release
from vpntk_kernels import unpack_outer

#: The views that are matched, and what their shares are multiplied by in the loss. Styles are imposed instead.
#: The deep layers make things recognisable. More weight on them does not raise a judge's accuracy.
EMPHASIS = {"spectrum": 6, "coarse_mean": 12, "coarse_outer": 8, "tints": 4}
EMPHASIS |= {"stage0": 4, "stage1": 4, "stage2": 1, "stage3": 1}
#: The deviation of the free shapes before training.
_FIRST_SHAPES = 0.05
#: The logarithm of a Gaussian's kurtosis, the most by which patches raise it, and how far they overshoot that.
_GAUSSIAN_LOG_KURTOSIS = 1.1
_MOST_EXCESS = 3
_PATCH_GAIN = 1.4
#: The refiner's gains: on its inner convolutions, on its map of places, and on what it adds to the picture.
_INNER_GAIN = 0.3
_PLACE_GAIN = 4
_OUTPUT_GAIN = 0.1
#: A style's variances are at least this part of what noise alone would show.
_NOISE_FLOOR = 0.35


@dataclass(frozen=True)
class Brushwork:
    """Saved with each model. One that saved none has these values, so they must not change."""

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
        self.brushwork = brushwork = Brushwork(**config.get("design", {}))
        self.style = Style(Spectrum(config["size"]))
        classes = config["classes"]
        traits = len(self.style.usual)
        side = self.style.spectrum.side
        kept = self.style.spectrum.kept
        # The parts of a row's noise, as `forward` names them.
        self.sizes = [traits, brushwork.shapes, 2 * brushwork.warp_grid**2, brushwork.grid**2, 3 * side**2]
        self.noise_dim = sum(self.sizes)
        self.register_buffer("style_mean", torch.zeros(classes, traits))
        self.register_buffer("style_root", torch.zeros(classes, traits, traits))
        self.register_buffer("template", torch.zeros(classes, 3, kept, kept))
        self.register_buffer("alignment", torch.zeros(1))
        self.register_buffer("textures", torch.zeros(classes, config["bank"], 3, side, side, dtype=torch.uint8))
        self.layout = nn.Parameter(torch.zeros(3, kept, kept))
        self.own_layout = nn.Parameter(torch.zeros(classes, 3, kept, kept))
        shape = (3, min(kept, brushwork.shape_side), min(kept, brushwork.shape_side))
        free_shapes = _FIRST_SHAPES * torch.randn(brushwork.shapes, *shape)
        self.shapes = nn.Parameter(torch.cat([torch.zeros(traits, *shape), free_shapes]))
        self.place_gain = nn.Parameter(torch.zeros(3, brushwork.grid, brushwork.grid))
        self.softening = nn.Parameter(torch.zeros(len(self.style.bands)))
        self.refiner = Refiner(brushwork.channels, brushwork.grid)

    @classmethod
    def start(cls, context: Context) -> Self:
        release = context.release
        require_views(release, "painter", "style_centre", "style_mean", "style_outer", "spectrum", "coarse_mean")
        bank = context.settings.bank if context.generator else 0
        config = {"classes": len(release.classes), "size": release.recipe.size, "bank": bank}
        prompt = cls(config | {"design": asdict(Brushwork())})
        spectrum = prompt.style.spectrum
        prompt.style_mean, prompt.style_root = style_gaussian(release)
        means = shrink_spectra(*release.mean("spectrum"), release.proportions()).float()
        expected = spectrum.fine(spectrum.prior[None])
        prompt.template = means * expected.norm() * torch.where(expected > 0, 1 / expected, 0)
        strength = release.proportions().float() @ means.flatten(1).norm(dim=1)
        prompt.alignment = (strength[None] / prompt.brushwork.aligned).clamp_max(1).square()
        if bank:
            prompt.textures = draw_bank(context, lambda images: resize(images, spectrum.side).mul(255).round().byte())
        return prompt

    def objective(self, context: Context) -> Objective:
        release = context.release
        proportions = release.proportions()
        emphasis = self.brushwork.emphasis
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
        brushwork = self.brushwork
        spectrum = self.style.spectrum
        side = spectrum.side
        z_style, z_shape, z_warp, z_patch, white = noise.split(self.sizes, 1)
        traits = self.style.traits(self.style_mean[labels] + (self.style_root[labels] @ z_style[:, :, None])[:, :, 0])
        prior = spectrum.prior / spectrum.prior.norm(dim=(1, 2), keepdim=True)
        # Without alignment, a layout that follows z_style would only let a judge work back to the class's mean.
        shapes = torch.einsum("nk,kahw->nahw", torch.cat([z_style * self.alignment, z_shape], 1), self.shapes)
        templates = self.template + self.layout + brushwork.own_pace * self.alignment * self.own_layout
        layout = spectrum.invert((_padded(templates.index_select(0, labels), side) + _padded(shapes, side)) * prior)
        offsets = brushwork.warp * z_warp.view(-1, 2, brushwork.warp_grid, brushwork.warp_grid)
        content = warped(layout, offsets)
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
        excess = (traits.log_kurtosis - _GAUSSIAN_LOG_KURTOSIS).clamp(0, _MOST_EXCESS)
        s = (excess / 4).sqrt()[:, :, None, None]
        patches = _PATCH_GAIN * s * noise.view(-1, 1, self.brushwork.grid, self.brushwork.grid) - s.square()
        return smooth(patches + self.place_gain, self.style.spectrum.side).exp()


class Refiner(nn.Module):
    """Convolutions that know where they are, and not the class. At first they change nothing.

    They enlarge bilinearly: a transposed convolution would hide unwanted detail in a chequered pattern.
    """

    def __init__(self, channels: int, grid: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(inputs, channels, 4, stride=2, padding=1) for inputs in (3, channels))
        self.place = nn.Parameter(torch.zeros(channels, grid, grid))
        self.middle = nn.Conv2d(channels, channels, 3, padding=1)
        self.skip = nn.Conv2d(channels, channels, 1)
        self.out = nn.Conv2d(channels, 3, 3, padding=1, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, content: Tensor) -> Tensor:
        half = F.silu(self.down[0](content.contiguous(memory_format=torch.channels_last)))
        quarter = _INNER_GAIN * self.down[1](half)
        quarter = F.silu(quarter + _PLACE_GAIN * smooth(self.place, quarter.shape[-1]))
        quarter = quarter + F.silu(_INNER_GAIN * self.middle(quarter))
        half = F.silu(self.skip(half) + resize(quarter, half.shape[-1]))
        return content + resize(_OUTPUT_GAIN * self.out(half), content.shape[-1])


def _padded(coefficients: Tensor, side: int) -> Tensor:
    return F.pad(coefficients, (0, side - coefficients.shape[-1]) * 2)


def shrink_spectra(means: Tensor, noise: Tensor, proportions: Tensor) -> Tensor:
    """Wiener's filter on class means of the signal `spectrum`. Returns [classes, 3, side, side]."""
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
    values = values.clamp_min(_NOISE_FLOOR * noise * math.sqrt(offset.shape[1] / 2))
    values = values / values.sum(1, keepdim=True).clamp_min(1)  # Clipped rows lie in the unit ball.
    root = vectors * values.sqrt()[:, None] @ vectors.mT
    return (release.centre("style_centre") + radius * offset).float(), (radius * root).float()
