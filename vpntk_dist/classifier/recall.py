"""How often the classifier is right on each class, as far as the release's noisy confusion counts tell."""

import torch

from vpntk_dist.classifier.rounds import CONFUSION
from vpntk_dist.common.storage import Json
from vpntk_dist.release.recipe import COUNT
from vpntk_dist.release.release import Release

#: Deviations on either side of a 95% interval.
REACH = 1.96
#: Recalls are found to so many places.
DECIMALS = 3


def class_recall(release: Release) -> dict[str, Json]:
    """By class: `recall`, and `low` and `high`, its 95% interval under the noise. Empty if nothing is classified.

    It is measured on the images that the classifier learnt from. For a merged release, it is that of the sites' own
    classifiers, each on its own images.
    """
    if CONFUSION not in release.sums or len(release.classes) == 1:
        return {}
    cells, counts = (release.sums[view] / release.recipe.view(view).scale for view in (CONFUSION, COUNT))
    right = cells.diagonal()
    wrong = cells.sum(1) - right
    variance = release.noise(CONFUSION) ** 2
    wrong_variance = (len(cells) - 1) * variance
    # The right and the wrong add up to the count. The gap is shared out by each one's variance.
    total_variance = variance + wrong_variance + release.noise(COUNT) ** 2
    gap = (counts[:, 0] - right - wrong) / total_variance
    right = right + gap * variance
    wrong = wrong + gap * wrong_variance
    # Fieller's interval: the recalls r at which (1 − r)·right − r·wrong is within reach of zero.
    r = torch.linspace(0, 1, 10**DECIMALS + 1, dtype=torch.float64)[:, None]
    spread = (1 - r) ** 2 * variance + r**2 * wrong_variance
    spread = spread - ((1 - r) * variance - r * wrong_variance) ** 2 / total_variance
    misfit = ((1 - r) * right - r * wrong).abs() / spread.sqrt()
    least, best = misfit.min(0)
    plausible = misfit.square() <= least.square() + REACH**2
    columns = r[best, 0], torch.where(plausible, r, 1).amin(0), torch.where(plausible, r, 0).amax(0)
    rows = torch.stack(columns, 1).round(decimals=DECIMALS).tolist()
    return {
        name: dict(zip(("recall", "low", "high"), row, strict=True))
        for name, row in zip(release.classes, rows, strict=True)
    }
