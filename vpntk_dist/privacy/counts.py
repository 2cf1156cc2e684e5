"""A small release of its own: how often classifiers give each label to each class of the test images."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.privacy.noise import add_noise
from vpntk_shards import ShardSet

#: A unit's weights add up to at most 1 and are never negative, so this is how far it moves one table.
_TABLE_SENSITIVITY = {"replace": math.sqrt(2), "add-remove": 1.0}
#: Covers the rounding of a person's weights and of their float64 sum.
_SHRINK = 1 - 1e-9


@dataclass(frozen=True)
class NoisyCounts:
    #: Units [classifier, true class, label given].
    tables: np.ndarray
    #: On each cell.
    noise_std: float
    #: As `Ledger.public_record` gives it.
    record: Json


def counts_ledger(test: ShardSet, guarantee: Guarantee, write: bool = True) -> Ledger:
    """The test images' own ledger, if it takes this charge. Without `write`, nothing is changed."""
    if guarantee.unit == "person" and test.manifest.persons is None:
        raise UserError("Scores for each person need to know who is in each test image. Pack them with --persons FILE.")
    ledger = find_ledger(test, None, guarantee, write)
    ledger.admit(guarantee)
    return ledger


def release_counts(
    test: ShardSet, judged: Sequence[tuple[np.ndarray, np.ndarray]], classes: int, guarantee: Guarantee
) -> NoisyCounts:
    """Charge the test images' ledger once, and add noise to one confusion table for each classifier.

    Args:
        test: The shards.
        judged: For each classifier, every image's true class and the label that it got, in stored order. An image
            with −1 for either adds nothing. A label must depend on that image alone, and on no other test image.
        classes: The side of a table.
        guarantee: For all the tables together.
    """
    weights = np.full(test.manifest.count, _SHRINK)
    ledger = counts_ledger(test, guarantee)
    if guarantee.unit == "person":
        weights /= test.person_images()
    exact = np.zeros((len(judged), classes, classes))
    for table, (truths, labels) in zip(exact, judged, strict=True):
        counted = (truths >= 0) & (labels >= 0)
        np.add.at(table, (truths[counted], labels[counted]), weights[counted])
    noise_std = guarantee.sigma * _TABLE_SENSITIVITY[guarantee.adjacency] * math.sqrt(len(judged))
    charge = secrets.token_hex(16)
    ledger.draw(charge, 0, guarantee)
    return NoisyCounts(add_noise(exact, noise_std), noise_std, ledger.public_record(charge))
