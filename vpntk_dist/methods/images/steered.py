"""The prompt of the `images` preset: varied images of each class, which the classifier then steers.

    leaves or public images  →  whitened  →  the class's Gaussian  →  warp  →  flattened  →  traits imposed

The classifier moves the noise that goes in, and never the pixels that come out. A step along a logit's gradient in
standard normal noise multiplies the density by that logit's exponential, so a judge that learns to tell the classes
apart learns the classifier's rule on top of the Gaussians'. A step in the pixels would be a watermark.
"""

import math
from dataclasses import asdict, dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.rounds import WAVELETS
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.objective import Objective
from vpntk_dist.engine.prompts import Context, Prompt, Settings, require_views
from vpntk_dist.engine.resampling import resize
from vpntk_dist.generators.drawing import scored_bank
from vpntk_dist.methods.images import fields, rounds
from vpntk_dist.methods.images.canvas import DETAIL_SIDE, GRID, SIDE, Canvas, layout_side
from vpntk_dist.methods.images.estimates import Estimates
from vpntk_dist.methods.images.gaussians import Drawn, Gaussians

WARP_GRID = 3
#: With many classes, each picks from a smaller part of the bank.
MOST_FAVOURITES = 2**21
#: The pictures from which their layouts' mean and deviation are measured.
_WHITENING_ROWS = 1024
#: The deviation of the logit of how far a row is white noise.
_GRAIN_SPREAD = 2
#: A row is flattened at the rate tanh(this × its sparsity).
_FLATTENING = 2
#: A micro-batch on a CPU has at most so many rows and pixels, and on a GPU this many times the rows.
_MOST_ROWS = 64
_MOST_PIXELS = 2**22
_GPU_FACTOR = 16
_TINY = 1e-6
_RULED_OUT = -1e9


@dataclass(frozen=True)
class Steering:
    """Saved with each model, so that its samples never change."""

    #: The warp's deviation, as a share of half the image.
    warp: float = 0.03
    #: The deviation of the logarithm of the detail's strength, from place to place.
    patches: float = 0.35
    #: The mean logit of how far a row is white noise, and not a whitened picture.
    grain: float = 0.0
    #: The scale of the layout beyond its leading directions.
    rest: float = 1.0
    #: What that is multiplied by for a whitened picture. At full strength its edges would hide the subject.
    edges: float = 0.45
    #: Noise is flattened in this many steps, as far as the drawn kurtosis asks. Larger contrasts than `edge` stay.
    diffusion: int = 8
    edge: float = 0.25
    #: The lead over the other classes, in logits, that the classifier steers a row to.
    margin: float = 2.0
    #: The furthest that it moves a row's noise, in deviations.
    reach: float = 2.0
    #: How freely it moves the white noise, beside the few numbers that change the whole image.
    pliancy: float = 0.2
    #: What a row's noise is multiplied by. Below 1, images lie nearer to their class's mean.
    temperature: float = 1.0


STEERING = Steering()


class Steered(Prompt):
    """It starts from the closed form. Training makes up for what the warp and the pixels' range take away."""

    defaults = Settings(steps=30, batch_size=128, lr=0.03, parts=2, decay=True)
    #: [classes, sites]: the share of each class that the sites up to each one hold.
    shares: Tensor
    #: The mean and the inverse deviation of the pictures' layouts.
    whitening: Tensor
    bank: Tensor
    #: [classes, n]: the bank's images that the classifier finds most like each class.
    favourites: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        classes = config["classes"]
        bank = config["bank"]
        self.canvas = canvas = Canvas(config["size"], config["channels"])
        self.steering = Steering(**config["design"])
        self.teacher = Classifier(config["teacher"])  # Stored models have the classifier under this name.
        self.sites = nn.ModuleList(Gaussians(classes, canvas.width, canvas.trait_count, *s) for s in config["sites"])
        # The parts of a row's noise, as `_paint` and `_draw` name them.
        self.steerable = [canvas.trait_count + 1, 2 * WARP_GRID**2, GRID**2, 1, canvas.width]
        self.sizes = [sum(self.steerable), fields.LEAF_NOISE, 1, DETAIL_SIDE**2 if canvas.size > SIDE else 0]
        self.noise_dim = sum(self.sizes)
        favourites = min(math.ceil(bank / 2), MOST_FAVOURITES // classes)
        self.register_buffer("shares", torch.ones(classes, len(self.sites)))
        self.register_buffer("whitening", torch.zeros(2, canvas.width))
        self.register_buffer("bank", torch.zeros(bank, canvas.channels, canvas.side, canvas.side, dtype=torch.uint8))
        self.register_buffer("favourites", torch.zeros(classes, favourites, dtype=torch.int16))
        self.layout = nn.Parameter(torch.zeros(canvas.width))

    @classmethod
    def start(cls, context: Context, steering: Steering | None = None) -> Self:
        release = context.release
        require_views(release, "steered", rounds.CLASS_OUTER)
        classifier = Classifier.from_release(release, balanced=True)
        sites = [Estimates(site) for site in release.sources]
        bank, logits = _scored_bank(context) if context.generator else ((), None)
        config = {
            "classes": len(release.classes),
            "size": release.recipe.size,
            "channels": release.recipe.channels,
            "bank": len(bank),
            "design": asdict(steering or STEERING),
            "teacher": classifier.config,
            "sites": [[len(site.chosen), len(site.scales)] for site in sites],
        }
        prompt = cls(config)
        prompt.teacher = classifier
        for gaussians, estimates in zip(prompt.sites, sites, strict=True):
            assert isinstance(gaussians, Gaussians)
            gaussians.read(estimates)
        counts = torch.stack([site.counts() for site in release.sources], 1)
        prompt.shares = (counts.cumsum(1) / counts.sum(1, keepdim=True)).float()
        if isinstance(bank, Tensor) and logits is not None:
            prompt._choose_from(bank, logits)
        prompt._measure_whitening()
        return prompt

    def objective(self, context: Context) -> Objective:
        """The samples' mean layout is matched to that of all sites and classes."""
        sites = context.release.sources
        counts = torch.stack([site.counts() for site in sites])
        centres = [shares @ Estimates(site).means for shares, site in zip(counts / counts.sum(), sites, strict=True)]
        targets = {rounds.LAYOUT_CENTRE: torch.stack(centres).sum(0, keepdim=True)}
        return Objective(targets, {rounds.LAYOUT_CENTRE: 1}, context.settings.loss)

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        """While training, it gives the images as they are before the classifier steers them."""
        with torch.autocast(noise.device.type, enabled=False):  # Whitened spectra span too many digits for bf16.
            return self._draw(labels, noise.float())

    def bank_images(self) -> Tensor | None:
        return self.bank if len(self.bank) else None

    def micro_batch(self, device: torch.device) -> int:
        """Only the last enlargement works at full size."""
        rows = min(_MOST_ROWS, _MOST_PIXELS // self.canvas.size**2)
        return max(1, rows if device.type == "cpu" else rows * _GPU_FACTOR)

    def _draw(self, labels: Tensor, noise: Tensor) -> Tensor:
        latent, shapes, site, grain = noise.split(self.sizes, 1)
        sites = (torch.special.ndtr(site) > self.shares[labels, :-1]).sum(1)
        mean, inverse_deviation = self.whitening
        picture = F.normalize((self._layouts(labels, shapes) - mean) * inverse_deviation, dim=1)
        picture = picture * self.steering.temperature
        latent = latent * self.steering.temperature
        if not self.training and self.steering.reach:
            latent = latent + self._step(labels, sites, picture, latent)
        images, traits = self._paint(labels, sites, picture, latent)
        return self.canvas.finish(images, traits, grain)

    def _layouts(self, labels: Tensor, noise: Tensor) -> Tensor:
        """The layouts of pictures that know nothing of the private images."""
        canvas = self.canvas
        if not len(self.bank):
            spectra = canvas.spectrum.transform(fields.leaves(noise, canvas.channels, canvas.side))
            return F.normalize(spectra.flatten(1) * canvas.emphasis, dim=1)
        choice, mirror = noise[:, :2].unbind(1)
        count = self.favourites.shape[1]
        places = (torch.special.ndtr(choice) * count).long().clamp_max(count - 1)
        images = self.bank[self.favourites[labels, places].long()] / 255
        return canvas.layout(torch.where(mirror[:, None, None, None] > 0, images, images.flip(3)))

    def _paint(self, labels: Tensor, sites: Tensor, picture: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Images at the layouts' side, and their traits."""
        canvas = self.canvas
        steering = self.steering
        own, warp, patches, mix, white = latent.split(self.steerable, 1)
        angle = (steering.grain + _GRAIN_SPREAD * mix).sigmoid() * torch.pi / 2
        mixed = angle.cos() * canvas.width**0.5 * picture + angle.sin() * white
        drawn = self._colour(labels, sites, own, mixed)

        log_gains = (drawn.spread + steering.patches * patches - steering.patches**2 / 2).view(-1, 1, GRID, GRID)
        rest = drawn.rest * steering.rest * (steering.edges * angle.cos().square() + angle.sin().square())
        maps = canvas.maps(drawn.main + self.layout * canvas.width**-0.5)
        maps = maps + canvas.maps(rest) * fields.smooth(log_gains, canvas.side).exp()
        maps = fields.warped(maps, steering.warp * warp.view(-1, 2, WARP_GRID, WARP_GRID))
        rates = (_FLATTENING * canvas.sparsity(drawn.traits).clamp_min(0)).tanh()
        maps = fields.flattened(maps, rates, steering.edge, steering.diffusion)
        return canvas.paint(maps, drawn.traits), drawn.traits

    def _colour(self, labels: Tensor, sites: Tensor, own: Tensor, white: Tensor) -> Drawn:
        """Each row by the Gaussians of its site."""
        drawn = self.sites[0](labels, own, white)
        for number, gaussians in enumerate(self.sites[1:], 1):
            here = sites[:, None] == number
            pairs = zip(gaussians(labels, own, white), drawn, strict=True)
            drawn = Drawn(*(torch.where(here, new, old) for new, old in pairs))
        return drawn

    def _step(self, labels: Tensor, sites: Tensor, picture: Tensor, latent: Tensor) -> Tensor:
        """For each row, the shortest step that would give its class the wanted margin over the others."""
        with torch.enable_grad():
            latent = latent.detach().requires_grad_()
            images, _ = self._paint(labels, sites, picture, latent)
            logits = self._logits(images)
            own = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
            margins = (logits * own).sum(1) - logits.masked_fill(own, _RULED_OUT).logsumexp(1)
            (gradient,) = torch.autograd.grad(margins.sum(), latent)
        white = slice(-self.canvas.width, None)
        direction = gradient.clone()
        direction[:, white] *= self.steering.pliancy
        direction = F.normalize(direction, dim=1)
        slopes = (direction * gradient).sum(1).clamp_min(_TINY)
        lengths = F.softplus(self.steering.margin - margins.detach()) / slopes
        return direction * lengths.clamp_max(self.steering.reach)[:, None]

    def _logits(self, images: Tensor) -> Tensor:
        """The classifier's, from its wavelets alone. So a model needs no extractor, whose gradient is slow."""
        classifier = self.teacher
        shape = classifier.shape
        wavelets = classifier.scattering(resize(images, min(shape.size, self.canvas.side)))
        blank = wavelets.new_zeros(len(images), 1)
        parts = zip(shape.design.parts, shape.widths, strict=True)
        signals = [wavelets if part.signal == WAVELETS else blank.expand(-1, width) for part, width in parts]
        return classifier.logits(*signals)

    def _choose_from(self, bank: Tensor, logits: Tensor) -> None:
        self.bank = bank if self.canvas.channels == 3 else bank.float().mean(1, keepdim=True).round().byte()
        self.favourites = logits.log_softmax(1).T.topk(self.favourites.shape[1]).indices.short().contiguous()

    def _measure_whitening(self) -> None:
        labels = torch.arange(_WHITENING_ROWS) % self.config["classes"]
        layouts = self._layouts(labels, torch.randn(_WHITENING_ROWS, fields.LEAF_NOISE))
        deviations = layouts.std(0)
        self.whitening = torch.stack([layouts.mean(0), torch.where(deviations > _TINY, 1 / deviations, 0)])


def _scored_bank(context: Context) -> tuple[Tensor, Tensor]:
    """The whole classifier scores it, through the extractor if the release has one."""
    classifier = Classifier.from_release(context.release, balanced=True).to(context.ranks.device)
    return scored_bank(context, classifier, layout_side(context.release.recipe.size))
