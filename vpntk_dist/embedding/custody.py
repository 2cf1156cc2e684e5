"""What must be settled with the custodian before private shards are spent: the unit, the names and the ledger."""

import logging
from pathlib import Path

from vpntk_dist.api._shared import Budgeted
from vpntk_dist.api.embed import EmbedOptions
from vpntk_dist.common.errors import UserError
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_shards import ShardSet

logger = logging.getLogger("vpntk")


def checked_guarantee(shards: ShardSet, options: EmbedOptions) -> Guarantee:
    manifest = shards.manifest
    if options.unit is None and manifest.persons is not None:
        raise UserError("These shards know who is in each image. Say what to protect: --unit person or --unit image.")
    if options.unit == "person" and manifest.persons is None:
        raise UserError("--unit person needs to know who is in each image. Pack the shards with --persons FILE.")
    if not (manifest.classes_declared or options.classes_are_public):
        raise UserError(
            "A release publishes the class names, and these were taken from the private data. "
            "Confirm them with --classes-are-public, or declare them with pack --classes."
        )
    return options.guarantee()


def warn_custodian(shards: ShardSet, guarantee: Guarantee) -> None:
    if guarantee.epsilon > WEAK_EPSILON:
        logger.warning("At ε = %g, little is protected. 1 to 10 is usual.", guarantee.epsilon)
    units = shards.manifest.persons if guarantee.unit == "person" else shards.manifest.count
    if units and guarantee.delta >= 1 / units:
        logger.warning(
            "Private: δ = %g is not below 1 / units (1/%d). Choose a smaller --delta.", guarantee.delta, units
        )


def find_ledger(shards: ShardSet, options: Budgeted, guarantee: Guarantee, write: bool = True) -> Ledger:
    """The ledger that a release from these shards is charged to."""
    path = options.ledger or shards.manifest.ledger
    if (path is None and not shards.is_local) or "://" in str(path):
        raise UserError("A ledger must be a file that can be locked, not in an object store. Give one with --ledger.")
    ledger = Ledger(path or Path(shards.location) / "ledger.json")
    if write:
        ledger.path.parent.mkdir(parents=True, exist_ok=True)
    return ledger
