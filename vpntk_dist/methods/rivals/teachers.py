"""What G-PATE and DataLens share: teachers on disjoint parts of the data, and a generator that follows their votes.

A teacher is the best discriminator between two kernel density estimates, of its own images of a class and of generated
ones. That needs no training, so thousands fit on a CPU. Its gradient at an image points from the generated images near
it to the teacher's own images near it. A teacher without an image of the class abstains.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.methods.rivals.generator import Generator, signed
from vpntk_dist.methods.rivals.mechanism import Mechanism

#: A teacher has at least about so many units.
UNITS = 4
MOST_TEACHERS = 4000
#: The most values in all teachers' gradients at one image.
VALUES = 2**21
#: The kernel's variance, for each pixel.
BANDWIDTH = 0.02
#: The generated images of a class that a teacher compares with.
FAKES = 32
#: The generator is moved after at most `BATCH` queries, and at least `MOVES` times if the classes allow.
BATCH = 20
MOVES = 50
#: Each move is so many steps of Adam.
FITS = 10
LEARNING_RATE = 0.02
#: For each class.
FEWEST_QUERIES = 4


class _ClassImages(NamedTuple):
    """One class's private images, sorted by teacher."""

    images: Tensor
    squared_norms: Tensor
    #: Each image's teacher, counted among those that have the class, and where each teacher's images start.
    owners: Tensor
    starts: Tensor


class Teachers:
    def __init__(self, mechanism: Mechanism) -> None:
        rows = mechanism.rows
        counts = mechanism.counts
        device = mechanism.device
        self.pixels = rows.values.shape[1:].numel()
        count = max(1, min(int(counts.sum()) // UNITS, MOST_TEACHERS, VALUES // self.pixels))
        #: How many teachers should have an image of each class, by the noisy counts.
        self.voters = -count * torch.expm1(-counts / count)
        parts = mechanism.partition(count)
        self._classes: list[_ClassImages] = []
        for label in range(rows.classes):
            places = (rows.labels == label).nonzero()[:, 0]
            owners, order = parts[places].sort()
            _, owners, sizes = owners.unique_consecutive(return_inverse=True, return_counts=True)
            images = signed(rows.values[places[order]].flatten(1))
            held = images, images.square().sum(1), owners, sizes.cumsum(0) - sizes
            self._classes.append(_ClassImages(*(tensor.to(device) for tensor in held)))

    def gradients(self, image: Tensor, label: int, fakes: Tensor, basis: Tensor | None = None) -> Tensor:
        """Private: one row for each teacher that votes. With `basis` [pixels, k], in those coordinates."""
        images, squares, owners, starts = self._classes[label]
        scale = 2 * BANDWIDTH * self.pixels
        away = (-(fakes - image).square().sum(1) / scale).softmax(0) @ fakes
        exponents = (2 * images @ image - squares) / scale
        largest = exponents.new_zeros(len(starts)).scatter_reduce(0, owners, exponents, "amax", include_self=False)
        weights = (exponents - largest[owners]).exp()
        weights /= torch.zeros_like(largest).index_add(0, owners, weights)[owners]
        if basis is not None:
            images = images @ basis
            away = away @ basis
        places = torch.arange(len(images), device=images.device)
        return F.embedding_bag(places, images, starts, mode="sum", per_sample_weights=weights).sub_(away)


def affordable(mechanism: Mechanism, teachers: Teachers, noise: float, sensitivity: float) -> float:
    """How many queries the budget buys, if the noise of each is to be `noise` times the usual number of voters."""
    precision = mechanism.spend.steps / mechanism.spend.sigma**2
    return precision * (noise * float(teachers.voters.mean()) / sensitivity) ** 2


def follow(
    mechanism: Mechanism, name: str, wanted: float, ask: Callable[[Tensor, int, Tensor], Tensor], stride: float
) -> Callable[[Tensor], Tensor]:
    """Train a generator on `wanted` queries, or as many as there are steps. Together they spend the whole budget.

    `ask(image, label, fakes)` takes one step of the mechanism, and gives a direction in which to move the image.
    """
    classes = mechanism.rows.classes
    device = mechanism.device
    queries = min(mechanism.spend.steps, max(round(wanted), FEWEST_QUERIES * classes))
    mechanism.respace(queries)
    generator = Generator(classes, mechanism.rows.values.shape[1:]).to(device)
    optimizer = torch.optim.Adam(generator.parameters(), LEARNING_RATE, fused=True)
    with Ranks.alone().progress(name, queries, "query") as bar:
        for labels, asked in _batches(queries, classes, device):
            noise = generator.noise(labels)
            with torch.no_grad():
                images = generator(labels, noise)
                fakes = generator(labels.repeat_interleave(FAKES)).unflatten(0, (-1, FAKES))
                answers = torch.stack(list(map(ask, images, labels.tolist(), fakes)))
            # Later answers move the images less, which averages the noise of the earlier ones.
            pace = stride / (1 + asked / classes) ** 0.5
            targets = (images + pace * answers).clamp(-1, 1)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * pace / stride
            for _ in range(FITS):
                F.mse_loss(generator(labels, noise), targets).backward()
                optimizer.step()
                optimizer.zero_grad()
            bar.update(len(labels))
    return generator.draw


def _batches(queries: int, classes: int, device: torch.device) -> Iterator[tuple[Tensor, int]]:
    """The classes in turn, with the number of queries before them."""
    size = min(BATCH, max(classes, queries // MOVES))
    for start in range(0, queries, size):
        yield torch.arange(start, min(start + size, queries), device=device) % classes, start
