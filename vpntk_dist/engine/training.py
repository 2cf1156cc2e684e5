"""One step of prompt training, exact on any number of ranks and micro-batches.

The loss is not a sum over samples: it is a function of the whole batch's embedding. So the embedding is summed over
micro-batches and ranks first. The loss's gradient with respect to it is then pulled back through each micro-batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.ddp_engine import Engine
from vpntk_dist.engine.draws import noise_rows, split
from vpntk_dist.engine.objective import Objective
from vpntk_dist.engine.prompts import Context, Prompt


class Trainer:
    def __init__(
        self, prompt: Prompt, objective: Objective, engine: Engine, context: Context, micro_batch: int | None = None
    ) -> None:
        self.prompt, self.objective, self.engine = prompt, objective.to(context.ranks.device), engine
        self.feature_map, self.settings, self.ranks = context.feature_map, context.settings, context.ranks
        self.specs = [context.release.recipe.view(name) for name in objective.shapes]
        # Every class gets the same number of rows in every part. Weights restore the released proportions.
        classes, parts = len(context.release.classes), self.settings.parts
        each = max(2, self.settings.batch_size // (classes * parts))
        rows = torch.arange(each * classes * parts, device=self.ranks.device)
        self.labels, self.parts = rows % classes, rows // classes % parts
        self.weights = context.release.proportions().float().to(self.ranks.device)[self.labels] / each
        self.pieces = _pieces(len(rows), micro_batch or prompt.micro_batch(self.ranks.device), self.ranks)

    def step(self, number: int) -> Tensor:
        """Take step `number`, counted from 0, and return its loss."""
        loss = self.accumulate(lambda rows: self.noise(rows, number))
        self.engine.step(self.learning_rate(number))
        return loss

    def noise(self, rows: range, number: int) -> Tensor:
        return noise_rows(rows, self.prompt.noise_dim, self.ranks.device, "fit", self.settings.seed, number)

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
        labels, parts, weights = (t[rows.start : rows.stop] for t in (self.labels, self.parts, self.weights))
        signals = self.prompt.signals(self.engine.forward(labels, noise(rows)).float(), self.feature_map, self.specs)
        count, surrogate = self.settings.parts, self.settings.surrogate
        sums = self.feature_map.sums(self.specs, signals, labels, weights, parts=(parts, count), surrogate=surrogate)
        return self.objective.flatten(sums, count)


def _pieces(rows: int, micro_batch: int, ranks: Ranks) -> list[range]:
    """This rank's micro-batches. Every rank has the same number of them."""
    if rows < ranks.size:
        raise UserError(f"A batch of {rows} cannot be shared by {ranks.size} ranks. Raise --batch-size.")
    each = min(-(-rows // (micro_batch * ranks.size)), rows // ranks.size)
    return split(rows, each * ranks.size)[ranks.rank * each :][:each]
