"""What one view asks of a block of images: of each class's mean row, and of each image's own.

    class   n · ‖mean row − goal‖², where a direction counts as far as the release is sure of it
    image   closeness · ‖row − class's row‖²  +  ‖(row − mean row − its leaning), among the classes' directions‖²

Maps are long rows of norm 1. For them the closeness is the same as a longer goal, and is computed so.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vpntk_dist.classifier.views import Centred
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.methods.vpntk.goal import Estimate
from vpntk_dist.methods.vpntk.tuning import Tuning

#: Noise must not make the rows' distance from their centre seem less than this.
_LEAST_RADIUS = 0.1
#: Images lean in at most so many of the directions in which the classes differ.
_MOST_LEANINGS = 32


class Block(NamedTuple):
    labels: Tensor
    #: [classes, n]: takes rows to their classes' means.
    averaging: Tensor
    #: [n, classes], standard normal: how each image leans towards each class, or away from it.
    leanings: Tensor


class MapAim:
    def __init__(self, estimate: Estimate, proportions: Tensor, tuning: Tuning) -> None:
        overall = proportions @ estimate.means
        self.goal = tuning.pull * overall.lerp(estimate.means, tuning.guidance)

    def of_classes(self, means: Tensor) -> Tensor:
        """[classes]."""
        return (means - self.goal).square().sum(1)


class RowAim:
    """A filtered mean says that classes are alike wherever noise hid their difference, which is false.

    So such directions count for little, and their goal is shrunk that much less. The images are then free to differ
    there as the other directions make them.
    """

    def __init__(self, estimate: Estimate, proportions: Tensor, tuning: Tuning, signal: Centred) -> None:
        overall = proportions @ estimate.means
        departures = tuning.guidance * (estimate.means - overall)
        trust = tuning.least_trust + (1 - tuning.least_trust) * estimate.gains
        leading, self._trust = trust.tensor_split([-1], 1)
        self._directions = estimate.directions
        self._more_trust = leading - self._trust
        regained = (departures @ self._directions.T * (1 / leading - 1 / self._trust)) @ self._directions
        self.goal = overall + departures / self._trust + regained

        self._centred = signal.spec.name
        #: Centred rows have norm 1, so they cannot show how far an image strays. Those before the centring do.
        self.raw = signal.spec.needs[0]
        self.homes, radius = _uncentred(overall + departures, signal.standardiser.centres)
        self._closeness = tuning.closeness / radius.square()

        classes = len(departures)
        differences = (departures - departures.mean(0)).cpu()
        axes = torch.linalg.svd(differences, full_matrices=False).Vh[: min(classes - 1, _MOST_LEANINGS)].T
        self._axes = axes.to(departures.device)
        self._places = (tuning.leaning / classes**0.5 * differences @ axes).to(departures.device)

    def of_classes(self, means: Tensor) -> Tensor:
        misses = means - self.goal
        leading = (self._more_trust * (misses @ self._directions.T).square()).sum(1)
        return leading + (self._trust * misses.square()).sum(1)

    def of_images(self, signals: Tensors, block: Block) -> Tensor:
        """[n]. Real images vary most where the classes do: a road may run through a forest or a town."""
        strays = (signals[self.raw] - self.homes[block.labels]).square().sum(1)
        misses = signals[self._centred] @ self._axes - block.leanings @ self._places
        misses = misses - (block.averaging @ misses.detach())[block.labels]
        return misses.square().sum(1).addcmul(strays, self._closeness)


def _uncentred(rows: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Undo the centrings of some class means. Also gives the raw rows' usual distance from the first centre.

    Unit rows that lie at about r from that centre c, in directions whose mean is m, have 1 = ‖c‖² + 2r·⟨c, m⟩ + r².
    """
    first = centres[0]
    rows = torch.cat([torch.zeros_like(first)[None], rows])
    for centre in centres[1:].flip(0):
        rows = centre + (1 - centre @ centre).clamp_min(0).sqrt() * rows
    along = first @ rows[0]
    radius = ((along.square() + 1 - first @ first).clamp_min(0).sqrt() - along).clamp_min(_LEAST_RADIUS)
    return first + radius * rows[1:], radius
