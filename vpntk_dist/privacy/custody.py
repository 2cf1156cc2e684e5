"""What must be settled with the custodian before private shards are spent: the unit, the names and the risks."""

import logging
from typing import Protocol

from vpntk_dist.common.errors import UserError
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee
from vpntk_shards import ShardSet, has_readable_image, most_copies

logger = logging.getLogger("vpntk")


class Terms(Protocol):
    """What the custodian asked for."""

    @property
    def unit(self) -> str | None: ...

    @property
    def classes_are_public(self) -> bool: ...

    def guarantee(self) -> Guarantee: ...


def checked_guarantee(shards: ShardSet, options: Terms) -> Guarantee:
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
    if not has_readable_image(shards):
        raise UserError(f"No image in {shards.location} can be read, so nothing is spent. Pack the images again.")
    return options.guarantee()


def warn_custodian(shards: ShardSet, guarantee: Guarantee) -> None:
    if guarantee.epsilon > WEAK_EPSILON:
        logger.warning("At ε = %g, little is protected. 1 to 10 is usual.", guarantee.epsilon)
    units = shards.manifest.persons if guarantee.unit == "person" else shards.manifest.count
    if units and guarantee.delta >= 1 / units:
        logger.warning(
            "Private: δ = %g is not below 1 / units (1/%d). Choose a smaller --delta.", guarantee.delta, units
        )
    if guarantee.unit == "image":
        logger.warning(
            "Each image is protected, not each person: a patient with 2 images gets only ε = %.3g, and one with 10 "
            "gets %.3g. %s",
            guarantee.epsilon_of_group(2),
            guarantee.epsilon_of_group(10),
            "Use --unit person." if shards.manifest.persons else "To protect people, pack with --persons FILE.",
        )
    if guarantee.unit == "image" and (copies := most_copies(shards)) > 1:
        logger.warning(
            "Private: one picture is there %d times, so it gets only ε = %.3g. Pack with --copies-as-one.",
            copies,
            guarantee.epsilon_of_group(copies),
        )
