"""The loop of `sample`: one block of images descends on a small canvas, and again on each of twice the side."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from vpntk_dist.engine.fitting.graphed import as_graph
from vpntk_dist.engine.prompts import SampleBlock
from vpntk_dist.engine.resampling import moving, resampled, resizing
from vpntk_dist.methods.vpntk.canvas import Canvas
from vpntk_dist.methods.vpntk.loss import Pass
from vpntk_dist.methods.vpntk.rounds import REACH
from vpntk_dist.methods.vpntk.tuning import Tuning

#: A side is halved for as long as that leaves a canvas of at least this.
LEAST_CANVAS = 48
#: Keeps a gradient of zero from being divided by its norm.
_TINY = 1e-30


def canvas_sides(size: int) -> list[int]:
    sides = [size]
    while sides[0] // 2 >= LEAST_CANVAS:
        sides.insert(0, sides[0] // 2)
    return sides


def judging(passes: Sequence[Pass], side: int, is_last: bool) -> list[Pass]:
    """Of each extractor, the pass that is nearest to a canvas's side and the one below it.

    Real images were enlarged for any pass above their own side, so the last canvas gets those too.
    """
    chosen: list[Pass] = []
    for _, group in groupby(passes, lambda own: own.role):
        rising = list(group)
        nearest = min(len(rising) - 1, sum(own.side * REACH < side for own in rising))
        chosen += rising[max(0, nearest - 1) : None if is_last else nearest + 1]
    return chosen


class Octave:
    """A canvas and the passes that judge it. On a GPU, each pass and the canvas's step are replayed as CUDA graphs."""

    def __init__(self, canvas: Canvas, passes: Sequence[Pass], tuning: Tuning) -> None:
        self.canvas = canvas
        self.passes = passes
        self._tuning = tuning
        device = canvas.pixels.device
        self._labels = torch.zeros(len(canvas.pixels), dtype=torch.int64, device=device)
        self._leanings = torch.zeros(len(canvas.pixels), passes[0].feature_map.classes, device=device)
        self._pulls = []
        for own in passes:
            to_its_side = resizing(canvas.side, own.side, own.feature_map.recipe.enlarging)
            pull = partial(self._pull, own, to_its_side.to(device))
            self._pulls.append(as_graph(pull, device, repeatable=True))
        self._step = as_graph(canvas.step, device)

    def period(self, own: Pass) -> int:
        """A transformer costs several times what a convolutional network does."""
        return 1 if own.is_convolutional else self._tuning.period

    def descend(self, labels: Tensor, leanings: Tensor, rates: Tensor, steps: int) -> Iterator[Tensor]:
        """Move the canvas from what was loaded, and give the loss at each step. `rates` is by band."""
        self._labels.copy_(labels)
        self._leanings.copy_(leanings)
        periods = [self.period(own) for own in self.passes]
        quickest = min(periods)
        losses = rates.new_zeros(len(periods))
        for step in range(steps):
            for number, (pull, period) in enumerate(zip(self._pulls, periods, strict=True)):
                if step % (period // quickest) == 0:
                    losses[number] = pull()
            torch.mul(rates, min(1, 2 * (1 - step / steps)), out=self.canvas.rates)
            self._step()
            yield losses.sum()

    def _pull(self, own: Pass, to_its_side: Tensor) -> Tensor:
        """Add a pass's gradient to the canvas's, at norm 1, so that no extractor outshouts another.

        The extractor sees the block zoomed and shifted a little, or the images would learn to fool that one network.
        """
        pixels = self.canvas.pixels
        moves = torch.empty(3, device=pixels.device).uniform_(-self._tuning.jitter, self._tuning.jitter)
        rows, columns = moving(own.side, 1 + moves[0], moves[1:]) @ to_its_side
        loss = own.loss(resampled(pixels, rows, columns), self._labels, self._leanings)
        (gradient,) = torch.autograd.grad(loss, pixels)
        # A pass that is taken less often counts for more, as far as its steps point in different directions.
        self.canvas.gradient.addcdiv_(gradient, gradient.norm() + _TINY, value=self.period(own) ** 0.5)
        return loss.detach() / len(pixels)


class Descent:
    """For blocks of as many rows as the canvases have."""

    def __init__(self, octaves: Sequence[Octave], tuning: Tuning) -> None:
        self.octaves = octaves
        self._tuning = tuning

    def run(self, images: Tensor, ceiling: Tensor, block: SampleBlock, leanings: Tensor) -> Tensor:
        """From starting images to those of the last octave."""
        steps = max(1, round(self._tuning.steps * block.effort))
        # A step's time grows about as the canvas's side does.
        work = steps * sum(octave.canvas.side for octave in self.octaves)
        done = 0
        earlier_bands = 0
        for number, octave in enumerate(self.octaves):
            canvas = octave.canvas
            canvas.load(images, ceiling)
            rates = torch.full_like(canvas.rates, self._tuning.rate)
            rates[:earlier_bands] *= self._tuning.settling**number
            for loss in octave.descend(block.labels, leanings, rates, steps):
                done += canvas.side
                block.report(done / work, loss=loss)
            images = canvas.pixels.detach()
            earlier_bands = canvas.bands - 1  # The last lay partly beyond this canvas.
        return images.clone()
