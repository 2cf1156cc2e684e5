"""What one view asks of a block of images: of each class's mean row, and of each image's own.

    class   n · ‖mean row − goal‖², where a direction counts as far as the release is sure of it
    image   closeness · ‖row − class's row‖²  +  ‖(row − mean row − its leaning), among the classes' directions‖²

Maps are long rows of norm 1. For them the closeness is the same as a longer goal, and is computed so.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from vpntk_dist.classifier.views import Centred
from vpntk_dist.engine.views import View
from vpntk_dist.methods.vpntk.goal import Estimate
from vpntk_dist.methods.vpntk.tuning import Tuning

#: Noise must not make the rows' distance from their centre seem less than this.
_LEAST_RADIUS = 0.1
#: Images lean in at most so many of the directions in which the classes differ.
_MOST_LEANINGS = 32
_TINY = 1e-12


class Block(NamedTuple):
    labels: Tensor
    #: [classes, n]: which images each class has, and the same over their number.
    members: Tensor
    averaging: Tensor
    #: [n, classes], standard normal: how each image leans towards each class, or away from it.
    leanings: Tensor


class MapAim:
    def __init__(self, estimate: Estimate, proportions: Tensor, tuning: Tuning, view: View) -> None:
        #: What `loss` is given, as the extractor makes it.
        self.signal = view.spec.signal
        self._view = view
        overall = proportions @ estimate.means
        self._goal = tuning.pull * overall.lerp(estimate.means, tuning.guidance)

    def loss(self, maps: Tensor, block: Block) -> Tensor:
        """[n]: each image's part."""
        means = block.averaging @ self._view.scaled(maps.flatten(1))
        return (means - self._goal).square().sum(1) @ block.members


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

        (self.signal,) = signal.spec.needs
        self._centres = signal.standardiser.centres
        #: Centred rows have norm 1, so they cannot show how far an image strays. These are from before the centring.
        self.homes, radius = _uncentred(overall + departures, self._centres)
        self._closeness = tuning.closeness / radius.square()

        classes = len(departures)
        differences = (departures - departures.mean(0)).cpu()
        axes = torch.linalg.svd(differences, full_matrices=False).Vh[: min(classes - 1, _MOST_LEANINGS)].T
        self._axes = axes.to(departures.device)
        self._places = (tuning.leaning / classes**0.5 * differences @ axes).to(departures.device)

    def loss(self, raw: Tensor, block: Block) -> Tensor:
        """The norms count as constants. Otherwise an image would gain by straying, which dilutes any other miss."""
        rows = raw
        for centre in self._centres:
            rows = rows - centre
            rows = rows / rows.detach().norm(dim=1, keepdim=True).clamp_min(_TINY)
        strays = (raw - self.homes[block.labels]).square().sum(1)
        losses = self.of_classes(block.averaging @ rows) @ block.members + self.of_leanings(rows, block)
        return losses.addcmul(strays, self._closeness)

    def of_classes(self, means: Tensor) -> Tensor:
        misses = means - self.goal
        leading = (self._more_trust * (misses @ self._directions.T).square()).sum(1)
        return leading + (self._trust * misses.square()).sum(1)

    def of_leanings(self, rows: Tensor, block: Block) -> Tensor:
        """Real images vary most where the classes do: a road may run through a forest or a town."""
        misses = rows @ self._axes - block.leanings @ self._places
        return (misses - (block.averaging @ misses.detach())[block.labels]).square().sum(1)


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
