"""The prompt of the `vpntk` preset. `fit` reads the release, and `sample` does the descent."""

from dataclasses import asdict
from functools import lru_cache
from typing import Self

import msgspec
import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.prompts import Context, Prompt, SampleBlock, Settings, require_views
from vpntk_dist.engine.resampling import resize
from vpntk_dist.methods.vpntk.canvas import Canvas
from vpntk_dist.methods.vpntk.descent import Descent, Octave, canvas_sides, judging
from vpntk_dist.methods.vpntk.goal import Estimate, read_means, site_maps
from vpntk_dist.methods.vpntk.loss import Site, passes
from vpntk_dist.methods.vpntk.outline import Guide, alignment
from vpntk_dist.methods.vpntk.rounds import BANDS
from vpntk_dist.methods.vpntk.signals import Bands, BandShape
from vpntk_dist.methods.vpntk.starts import Starts, headroom, levels
from vpntk_dist.methods.vpntk.tuning import ALIGNED_TUNING, EXAMPLES, Tuning, towards
from vpntk_dist.release.release import Release

#: The images that descend together, up to the side `BLOCK_SIDE`. Larger ones come in smaller blocks.
CPU_BLOCK = 40
GPU_BLOCK = 256
BLOCK_SIDE = 256
#: What `run` makes up to the side `CPU_COUNT_SIDE`, in about ten minutes on one core. It makes fewer large images.
CPU_COUNT = 400
CPU_COUNT_SIDE = 64
GPU_COUNT = 10_000
#: Compiling the extractors takes minutes, so it is done only for a set of so many images at `--effort 1`.
COMPILED_FROM = 50_000


class Pixels(Prompt):
    """Nothing is trained in `fit`: each image gets a prompt of its own when it is drawn."""

    defaults = Settings(steps=0, batch_size=CPU_BLOCK, lr=0)
    joint = True
    has_effort = True
    needs_release = True
    #: [axes, bands]: how far an image's levels may lie above those of its start.
    headroom: Tensor

    def __init__(self, config: Json) -> None:
        super().__init__(config)
        self.tuning = msgspec.convert(config["tuning"], Tuning)
        self.starts = Starts(config["starts"])
        self.noise_dim = self.starts.sampler.noise_dim
        self._size = config["size"]
        self._sides = canvas_sides(config["bands"]["side"])
        self._first_bands = self._bands(self._sides[0])
        self.guide = Guide(self._first_bands, config["classes"])
        for number, shapes in enumerate(config["shapes"].values()):
            for name, shape in zip(Estimate._fields, shapes, strict=True):
                self.register_buffer(f"{name}{number}", torch.zeros(shape))
        if config["shapes"]:
            self.register_buffer("headroom", torch.zeros(self.starts.channels, Bands(**config["bands"]).count))

    @classmethod
    def start(cls, context: Context) -> Self:
        release = context.release
        require_views(release, "pixels", BANDS)
        bands = _band_shape(release).spec.options["bands"]
        aligned = alignment(release)
        starts = Starts.start(context, canvas_sides(bands["side"])[0], aligned)
        config = {
            "classes": len(release.classes),
            "size": release.recipe.size,
            "sites": len(release.sources),
            "bands": bands,
            "starts": starts.config,
            "tuning": asdict(towards(Tuning(), ALIGNED_TUNING, aligned)),
            "shapes": {},
        }
        prompt = cls(config)
        prompt.starts = starts
        # One rank reads for all, so that rounding cannot set them apart.
        context.ranks.main(lambda: prompt.guide.read(release, starts))
        prompt.guide.load_state_dict(context.ranks.broadcast(prompt.guide.state_dict()))
        prompt._keep(*context.ranks.main(lambda: prompt._read(context)))
        return prompt

    def draw_at(self, size: int) -> None:
        super().draw_at(size)
        self._size = size

    def prepare(self, context: Context) -> None:
        """A model that holds no means, as those of earlier versions do not, reads them from its release now."""
        device = context.ranks.device
        if not self.config["shapes"]:
            self._keep(*self._read(context))
            self.to(device)
        self._feature_map = context.feature_map
        self._passes = passes(self._sites(context))
        self._descent = lru_cache(maxsize=1)(self._new_descent)

    def draw(self, block: SampleBlock) -> Tensor:
        device = block.labels.device
        compiled = device.type == "cuda" and block.count * block.effort >= COMPILED_FROM
        with seeds.seeded(block.seed, device):  # Recording draws numbers, which the first block must not miss.
            descent = self._descent(len(block.labels), compiled)
        starts = self.starts(block.labels, block.noise, self._sides[0])
        ceiling = (levels(self._first_bands, starts, self.headroom.shape[1]) + self.headroom).exp()
        starts = self.guide(starts, block.labels, ceiling)
        leanings = torch.randn(len(starts), self.config["classes"], device=device)
        images = descent.run(starts, ceiling, block, leanings)
        return resize(images, self._size).expand(-1, 3, -1, -1)

    def bank_images(self) -> Tensor | None:
        bank = self.starts.bank
        return bank.flatten(0, 1).unique(dim=0) if bank.numel() else None

    def micro_batch(self, device: torch.device) -> int:
        return block_rows(device, self._sides[-1])

    @classmethod
    def usual_count(cls, device: torch.device, size: int) -> int:
        return GPU_COUNT if device.type == "cuda" else CPU_COUNT * CPU_COUNT_SIDE // max(size, CPU_COUNT_SIDE)

    def _bands(self, side: int) -> Bands:
        return Bands(**self.config["bands"] | {"side": side})

    def _new_descent(self, rows: int, compiled: bool) -> Descent:
        """It ends with the first octave that is as large as the images that are asked for."""
        if compiled:
            self._feature_map.compile()
        octaves = []
        for side in self._sides:
            canvas = Canvas(self._bands(side).to(self.headroom.device), rows, self.starts.channels, self.tuning)
            octaves.append(Octave(canvas, judging(self._passes, side, side == self._sides[-1]), self.tuning))
            if side >= self._size:
                break
        return Descent(octaves, self.tuning)

    def _sites(self, context: Context) -> list[Site]:
        release = context.release
        counts = torch.stack([site.counts() for site in release.sources]).to(self.headroom)
        sites = []
        for site, feature_map in enumerate(site_maps(release, context.feature_map)):
            estimates = {
                view: Estimate(*(self.get_buffer(f"{name}{number}")[site] for name in Estimate._fields))
                for number, view in enumerate(self.config["shapes"])
            }
            sites.append(Site(feature_map, estimates, counts[site], counts.sum(0), self.tuning))
        return sites

    def _read(self, context: Context) -> tuple[list[dict[str, Estimate]], Tensor]:
        """Each site's means, and the headroom. Both come from the release and from a look at some starting images."""
        release = context.release
        device = self.starts.bank.device
        labels = torch.arange(EXAMPLES, device=device) % len(release.classes)
        noise = seeds.noise_rows(range(EXAMPLES), self.noise_dim, device, "examples", context.settings.seed)
        examples = self.starts(labels, noise, min(self._sides[-1], BLOCK_SIDE))
        maps = site_maps(release, context.feature_map)
        means = [read_means(site, own, examples) for site, own in zip(release.sources, maps, strict=True)]
        real = _band_shape(release).shape_of(release.mean(BANDS)[0].float()).to(device)
        return means, headroom(self._first_bands, resize(examples, self._sides[0]), real)

    def _keep(self, sites: list[dict[str, Estimate]], room: Tensor) -> None:
        """Each part of each view's estimate becomes a buffer, with a row for each site."""
        shapes = {}
        for number, view in enumerate(sorted(sites[0])):
            parts = [torch.stack(part) for part in zip(*(site[view] for site in sites), strict=True)]
            shapes[view] = [list(part.shape) for part in parts]
            for name, part in zip(Estimate._fields, parts, strict=True):
                self.register_buffer(f"{name}{number}", part)
        self.config = self.config | {"shapes": shapes}
        self.register_buffer("headroom", room)


def block_rows(device: torch.device, side: int) -> int:
    rows = GPU_BLOCK if device.type == "cuda" else CPU_BLOCK
    return max(1, rows * BLOCK_SIDE**2 // max(BLOCK_SIDE, side) ** 2)


def _band_shape(release: Release) -> BandShape:
    spec = next(signal for signal in release.recipe.signals if signal.name == BANDS)
    return BandShape(spec, [], release.recipe)
