"""Prompt training, exact on any number of ranks and micro-batches, and its checkpoints.

The loss is not a sum over samples: it is a function of the whole batch's embedding. So the embedding is summed over
micro-batches and ranks first. The loss's gradient with respect to it is then pulled back through each micro-batch.
"""

import logging
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.common import seeds
from vpntk_dist.common.errors import SharedError, UserError
from vpntk_dist.common.monitor import phase
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import Tensors, prefixed, read_tensors, under, write_tensors
from vpntk_dist.engine.fitting.ddp_engine import Engine
from vpntk_dist.engine.objective import Objective
from vpntk_dist.engine.prompts import Context, Prompt

logger = logging.getLogger("vpntk")
#: Takes the step of that number, counted from 0, and gives its loss.
Step = Callable[[int], Tensor]
#: The fewest rows of a class in one part of a batch.
FEWEST_ROWS = 2
#: In a trainer's state: the loss of each step so far.
LOSSES = "losses"


class Trainer:
    def __init__(
        self, prompt: Prompt, objective: Objective, engine: Engine, context: Context, micro_batch: int | None = None
    ) -> None:
        device = context.ranks.device
        self.prompt = prompt
        self.objective = objective.to(device)
        self.engine = engine
        self.feature_map = context.feature_map
        self.settings = context.settings
        self.ranks = context.ranks
        self.specs = [context.release.recipe.view(name) for name in objective.shapes]
        self.losses: list[float] = []
        #: The images of the last micro-batch, for whoever watches.
        self.latest: Tensor | None = None
        # Every class gets the same number of rows in every part. Weights restore the released proportions.
        classes = len(context.release.classes)
        parts = self.settings.parts
        each = max(FEWEST_ROWS, self.settings.batch_size // (classes * parts))
        rows = torch.arange(each * classes * parts, device=device)
        self.labels = rows % classes
        self.parts = rows // classes % parts
        self.weights = context.release.proportions().float().to(device)[self.labels] / each
        self.pieces = _pieces(len(rows), micro_batch or prompt.micro_batch(device), self.ranks)

    def state(self) -> Tensors:
        """It names no engine and no rank, so any of them can go on from it."""
        losses = torch.tensor(self.losses, dtype=torch.float64)
        return self.engine.state() | prefixed("objective", self.objective.state_dict()) | {LOSSES: losses}

    def restore(self, state: Tensors) -> None:
        """An optimiser or an objective whose part is missing starts afresh."""
        self.losses = state[LOSSES].tolist()
        self.engine.restore(state, len(self.losses))
        self.objective.load_state_dict(under("objective", state), strict=False)

    def step(self, number: int) -> Tensor:
        """Take step `number`, counted from 0, and return its loss."""
        loss = self.accumulate(lambda rows: self.noise(rows, number))
        self.engine.step(self.learning_rate(number))
        return loss

    def noise(self, rows: range, number: int) -> Tensor:
        return seeds.noise_rows(rows, self.prompt.noise_dim, self.ranks.device, "fit", self.settings.seed, number)

    def learning_rate(self, number: int) -> float:
        fall = (1 + math.cos(math.pi * number / self.settings.steps)) / 2 if self.settings.decay else 1
        return self.settings.lr * fall

    def accumulate(self, noise: Callable[[range], Tensor]) -> Tensor:
        """Leave the whole batch's gradient with the engine, and return the loss."""
        *earlier, final = self.pieces
        with torch.no_grad():
            rest = sum(self._embed(rows, noise) for rows in earlier)
        # The final micro-batch keeps its graph, so a batch that fits in memory is run only once.
        with self.engine.micro_batch(last=not earlier):
            local = self._embed(final, noise)
            embedding = self.ranks.sum(local.detach() + rest).requires_grad_()
            loss = self.objective(embedding)
            # Engines average over ranks, and the ranks' shares of the embedding add up.
            pull = torch.autograd.grad(loss, embedding)[0] * self.ranks.size
            penalty = self.settings.alpha * self.prompt.penalty()
            self.engine.backward(local.flatten() @ pull.flatten() + penalty)
        for rows in earlier:
            with self.engine.micro_batch(last=rows is earlier[-1]):
                self.engine.backward(self._embed(rows, noise).flatten() @ pull.flatten())
        self.objective.update(embedding.detach())
        return (loss + penalty).detach()

    def _embed(self, rows: range, noise: Callable[[range], Tensor]) -> Tensor:
        own = slice(rows.start, rows.stop)
        labels = self.labels[own]
        output = self.engine.forward(labels, noise(rows)).float()
        if self.prompt.output == "images":
            self.latest = output.detach()
        signals = self.prompt.signals(output, self.feature_map, self.specs)
        parts = (self.parts[own], self.settings.parts)
        sums = self.feature_map.sums(
            self.specs, signals, labels, self.weights[own], parts=parts, surrogate=self.settings.surrogate
        )
        return self.objective.flatten(sums, self.settings.parts)


def _pieces(rows: int, micro_batch: int, ranks: Ranks) -> list[range]:
    """This rank's micro-batches. Every rank has the same number of them."""
    if rows < ranks.size:
        raise UserError(f"A batch of {rows} cannot be shared by {ranks.size} ranks. Raise --batch-size.")
    each = min(-(-rows // (micro_batch * ranks.size)), rows // ranks.size)
    in_all = each * ranks.size
    mine = range(ranks.rank * each, (ranks.rank + 1) * each)
    return [range(rows * piece // in_all, rows * (piece + 1) // in_all) for piece in mine]


class Checkpoint:
    """The state of an unfinished fit, beside its output."""

    def __init__(self, out: Path, key: str, ranks: Ranks) -> None:
        """`key` covers the release and the settings, so that another fit's state is never taken up."""
        out = out.resolve()
        self.path = out.with_name(f".{out.name}.checkpoint-{key}.safetensors")
        self.ranks = ranks

    def save(self, state: Tensors) -> None:
        with phase("writing"):
            self.ranks.main(lambda: write_tensors(self.path, state))

    def read(self) -> Tensors | None:
        return self.ranks.main(lambda: read_tensors(self.path) if self.path.exists() else None)

    def remove(self) -> None:
        self.ranks.main(lambda: self.path.unlink(missing_ok=True))


def train(trainer: Trainer, step: Step, checkpoint: Checkpoint, every: int) -> None:
    """Take the steps that the trainer has not yet taken, with a checkpoint after `every` of them."""
    steps = trainer.settings.steps
    losses = trainer.losses
    if losses and trainer.ranks.is_main:
        logger.info("Resuming from step %d.", len(losses))
    with trainer.ranks.progress("fit", steps, "step", len(losses), images=len(trainer.labels)) as progress:
        while len(losses) < steps:
            recent = []
            for number in range(len(losses), min(steps, len(losses) + every)):
                recent.append(step(number))
                progress.update(samples=trainer.latest, loss=recent[-1])
            losses += torch.stack(recent).tolist()  # The host does not wait for the device at each step.
            if not all(map(math.isfinite, losses)):
                checkpoint.remove()
                raise SharedError("The loss is no longer finite. Lower --lr.")
            if len(losses) < steps:
                checkpoint.save(trainer.state())
