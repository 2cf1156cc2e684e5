"""The prompt of the `vpntk` preset. `fit` reads the release and may train the network; `sample` does the descent."""

import math
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Self, TypeVar, cast

import torch
from torch import Tensor, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.rounds import WAVELETS
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.extractors import resize
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.prompts import Context, Prompt, SampleBlock, Settings, require_views
from vpntk_dist.generators.drawing import pick, scored_bank
from vpntk_dist.methods.images.steered import Steered, Steering
from vpntk_dist.methods.vpntk.descent import Descent, Pace
from vpntk_dist.methods.vpntk.goal import Aim, Goal, Loss, alignment, site_maps
from vpntk_dist.methods.vpntk.network import PromptNetwork
from vpntk_dist.methods.vpntk.painting import JITTER_NOISE, Painting, enlarged
from vpntk_dist.methods.vpntk.rounds import BANDS, FEATURES, LEAST_SIDE, MOST_SIDE, NTK, POSITIONS, TEXTURES
from vpntk_dist.methods.vpntk.signals import Bands, BandShape
from vpntk_dist.release.release import Release

STARTS = Steering(temperature=1.0, rest=1.0, reach=0)
#: As far as the images are aligned, the starts are calmer: the descent sharpens a face more easily than it finds one.
ALIGNED_STARTS = {"temperature": 0.75, "rest": 0.5}
AIM = Aim()
PACE = Pace()
#: What changes on the largest canvas, where a flaw shows more and most pixels are invented. Sides between lie between.
FINE_AIM = {"pull": 80.0, "smoothness": 0.07, "jitter": 0.07, "grain": 0.56}
FINE_PACE = {"steps": 0.8, "rate": 0.11, "damping": 0.57}
#: The same, as far as the images are aligned: then a start must keep the parts that the mean image has.
FINE_STARTS = {"temperature": 0.5, "rest": 0.1, "diffusion": 0, "grain": 8.0, "warp": 0.0}
#: The norm of the mean layout from which images count as wholly aligned.
ALIGNED = 0.5
_Constants = TypeVar("_Constants", Aim, Pace, Steering)
#: How many starting images are looked at to read the release.
EXAMPLES = 320
#: How far an image's bands may exceed a real one's, as a logarithm.
TOLERANCE = 0.15
#: The images that descend together, where the extractor is fed at its least side.
CPU_BLOCK = 40
GPU_BLOCK = 512
#: What `run` makes at 32 px: about a quarter of an hour on one core, and fewer where each image takes more steps.
CPU_COUNT = 400
GPU_COUNT = 10_000


class Pixels(Prompt):
    """A row's noise is that of its start, then that of its target, then what the loss needs to jitter it."""

    defaults = Settings(steps=0, batch_size=16, lr=3e-3, surrogate=4.0, decay=True)
    joint = True
    has_effort = True
    needs_release = True
    #: uint8 [classes, n, 3, side, side]: the starting images, if a generator gave them.
    bank: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        classes = config["classes"]
        width = config["widths"][FEATURES]
        self.aim = Aim(**config["aim"])
        self.pace = Pace(**config["pace"])
        self.painting = Painting(Bands(**config["bands"]), config["channels"])
        side = self.painting.side
        self.sampler = _frozen(Steered(config["sampler"]))
        self.goals = nn.ModuleList(Goal(classes, config["widths"]) for _ in range(config["sites"]))
        self.network = PromptNetwork(classes, width, side, config["channels"])
        self.register_buffer("bank", torch.zeros(classes, config["bank"], 3, side, side, dtype=torch.uint8))
        self.noise_sizes = [self.sampler.noise_dim, width, JITTER_NOISE + side**2]
        self.noise_dim = sum(self.noise_sizes)

    @classmethod
    def start(cls, context: Context) -> Self:
        release = context.release
        recipe = release.recipe
        require_views(release, "pixels", POSITIONS)
        shape = _band_shape(release)
        side = shape.bands.spectrum.side
        fineness = _fineness(side)
        aligned = min(1, alignment(release.sources[0]) / ALIGNED)
        steering = _towards(STARTS, ALIGNED_STARTS, aligned)
        steering = _towards(steering, FINE_STARTS, fineness * aligned)
        sampler = Steered.start(replace(context, generator=None), steering)
        bank = _chosen_bank(context, side) if context.generator else None
        config = {
            "classes": len(release.classes),
            "size": recipe.size,
            "bands": shape.spec.options["bands"],
            "channels": recipe.channels,
            "sites": len(release.sources),
            "widths": {view: release.sums[view].shape[1] for view in (FEATURES, TEXTURES, POSITIONS, WAVELETS, NTK)},
            "bank": 0 if bank is None else bank.shape[1],
            "sampler": sampler.config,
            "aim": asdict(_towards(AIM, FINE_AIM, fineness)),
            "pace": asdict(_towards(PACE, FINE_PACE, fineness)),
        }
        prompt = cls(config)
        prompt.sampler.load_state_dict(sampler.state_dict())
        if bank is not None:
            prompt.bank = bank
        # One rank reads for all, so that rounding cannot set them apart.
        prompt.load_state_dict(context.ranks.main(lambda: prompt._read(context, shape)))
        return prompt

    def objective(self, context: Context) -> Loss:
        if context.ranks.device.type == "cuda":
            context.feature_map.extract = torch.compile(context.feature_map.extractor, dynamic=False)
        return Loss(cast(list[Goal], list(self.goals)), self.aim, self.painting, context)

    def forward(self, labels: Tensor, noise: Tensor) -> Tensor:
        """What the network makes of the starts, at the painting's side."""
        with torch.autocast(noise.device.type, enabled=False):
            starts = self._starts(labels, noise.float())
        prompts = self._prompts(starts, labels, noise.float())
        with torch.autocast(noise.device.type, enabled=False):
            return self.painting(starts, [prompts], *self.painting.limits(starts))

    def prepare(self, context: Context) -> None:
        descent = partial(Descent, self.painting, self.objective(context), self.pace, device=context.ranks.device)
        self._descent = lru_cache(maxsize=2)(descent)  # A set's blocks differ by one row at most.

    def draw(self, block: SampleBlock) -> Tensor:
        steps = round(self.pace.steps * self.painting.side * block.effort)
        if not self.network.is_trained:
            steps = max(1, steps)
        with torch.no_grad():
            starts = self._starts(block.labels, block.noise)
            warm = self._prompts(starts, block.labels, block.noise)
        _, target_noise, _ = block.noise.split(self.noise_sizes, 1)
        images = self._descent(len(starts)).run(starts, warm, block.labels, target_noise, steps, block.report)
        size = self.config["size"]
        return enlarged(images, size).clamp(0, 1) if size > self.painting.side else resize(images, size)

    def bank_images(self) -> Tensor | None:
        return self.bank.flatten(0, 1).unique(dim=0) if self.bank.numel() else None

    def micro_batch(self, device: torch.device) -> int:
        rows = GPU_BLOCK if device.type == "cuda" else CPU_BLOCK
        return rows * LEAST_SIDE**2 // max(LEAST_SIDE, self.painting.side) ** 2

    @classmethod
    def usual_count(cls, device: torch.device, size: int) -> int:
        if device.type == "cuda":
            return GPU_COUNT
        side = min(max(size, PACE.layout), MOST_SIDE)
        return round(CPU_COUNT * PACE.layout / side * (LEAST_SIDE / max(side, LEAST_SIDE)) ** 2)

    def _starts(self, labels: Tensor, noise: Tensor) -> Tensor:
        own, _, _ = noise.split(self.noise_sizes, 1)
        starts = pick(self.bank, labels, own[:, 0]) / 255 if self.bank.numel() else self.sampler(labels, own)
        if self.config["channels"] == 1:
            starts = starts.mean(1, keepdim=True)
        return resize(starts, self.painting.side).expand(-1, 3, -1, -1)

    def _prompts(self, starts: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
        _, target_noise, _ = noise.split(self.noise_sizes, 1)
        targets = cast(Goal, self.goals[0]).targets(labels, target_noise, self.aim.spread)
        return self.network(starts, targets, labels)

    @torch.no_grad()
    def _read(self, context: Context, shape: BandShape) -> Tensors:
        """Its state, with the estimates that come from the release and from a look at some starting images."""
        release = context.release
        labels = torch.arange(EXAMPLES) % len(release.classes)
        starts = self._starts(labels, torch.randn(EXAMPLES, self.noise_dim))
        real = shape.shape_of(release.mean(BANDS)[0].float())
        self.painting.headroom[: len(real)] = real - shape.bands.shape(starts).mean(0)[: len(real)] + TOLERANCE
        starts = self.painting.bands.limited(starts, self.painting.limits(starts)[1]).clamp(0, 1)
        goals = cast(list[Goal], list(self.goals))
        for goal, site, feature_map in zip(goals, release.sources, site_maps(context), strict=True):
            goal.read(site, release, _examples(starts, feature_map), feature_map)
            goal.guide(self.config["widths"], site.proportions(), self.aim.guidance)
        return self.state_dict()


def _fineness(side: int) -> float:
    """0 up to the side of the starts' layout, and 1 on the largest canvas."""
    return max(0, math.log(side / PACE.layout) / math.log(MOST_SIDE / PACE.layout))


def _towards(constants: _Constants, ends: Json, part: float) -> _Constants:
    """The constants, with those in `ends` moved that part of the way there. Each takes the type of its end."""
    starts = asdict(constants)
    moved = {name: type(end)(starts[name] + part * (end - starts[name])) for name, end in ends.items()}
    return replace(constants, **moved)


def _frozen(sampler: Steered) -> Steered:
    """Its one parameter becomes a buffer, so that the engines train the network alone."""
    layout = sampler.layout.data
    del sampler.layout
    sampler.register_buffer("layout", layout)
    return sampler


def _band_shape(release: Release) -> BandShape:
    spec = next(signal for signal in release.recipe.signals if signal.name == BANDS)
    return BandShape(spec, [], release.recipe)


def _chosen_bank(context: Context, side: int) -> Tensor:
    """For each class, the generator's images that the classifier finds most like it."""
    classifier = Classifier.from_release(context.release, balanced=True)
    classifier.extractor = context.feature_map.extractor
    images, logits = scored_bank(context, classifier.to(context.ranks.device), side)
    each = min(context.settings.bank, max(1, len(images) // logits.shape[1]))
    return images[logits.log_softmax(1).T.topk(each).indices]


def _examples(starts: Tensor, feature_map: FeatureMap) -> Tensors:
    signals = {view: feature_map.recipe.view(view).signal for view in (FEATURES, TEXTURES, POSITIONS)}
    device = feature_map.compute.device
    batches = [feature_map.signals(batch.to(device), signals.values()) for batch in starts.split(CPU_BLOCK)]
    return {view: torch.cat([batch[signal] for batch in batches]).cpu() for view, signal in signals.items()}
