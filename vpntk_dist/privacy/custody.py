"""What must be settled with the custodian before private shards are spent: the unit, the names and the risks."""

import logging
from collections.abc import Sequence
from typing import Protocol

from vpntk_dist.common.errors import UserError
from vpntk_dist.privacy import register
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee
from vpntk_shards import ShardSet, most_copies, unreadable_classes

logger = logging.getLogger("vpntk")
#: An id that has half of all images, and at least so many, is taken for a placeholder such as ANONYMOUS.
_PLACEHOLDER_IMAGES = 20
#: How many class names a refusal quotes.
_QUOTED = 8


class Terms(Protocol):
    """What the custodian asked for."""

    @property
    def unit(self) -> str | None: ...

    @property
    def classes_are_public(self) -> bool: ...

    def guarantee(self) -> Guarantee: ...


def checked_guarantee(shards: ShardSet, options: Terms) -> Guarantee:
    """The terms of a new release, if these shards can keep them and are worth its cost."""
    manifest = shards.manifest
    if options.unit is None and manifest.persons is not None:
        raise UserError(
            "These shards know who is in each image. Say what to protect: --unit person or --unit image. "
            "If the ids are not persons, pack with --no-persons."
        )
    if options.unit == "person" and manifest.persons is None:
        raise UserError("--unit person needs to know who is in each image. Pack the shards with --persons FILE.")
    if not (manifest.classes_declared or options.classes_are_public):
        raise UserError(
            "A release publishes the class names, and these were taken from the private data: "
            f"{_some(manifest.classes)}. "
            "Confirm them with --classes-are-public, or declare them with pack --classes."
        )
    if manifest.count == 0:
        raise UserError(f"{shards.location} holds no image, so nothing is spent. Pack the images again.")
    if lost := unreadable_classes(shards):
        raise UserError(
            f"No image of {_some(lost)} in {shards.location} can be read, so nothing is spent. "
            "Mend or --exclude those files, and pack again."
        )
    if options.unit == "person":
        _require_several_persons(shards)
    elif register.is_in_use() and not manifest.copies_declared and (copies := most_copies(shards)) > 1:
        raise UserError(
            f"One picture is there {copies:,} times, so it would get only "
            f"ε = {options.guarantee().epsilon_of_group(copies):.3g}. Pack the source again, which keeps each picture "
            "once. If the source is gone, vpntk index does that to these shards."
        )
    return options.guarantee()


def _require_several_persons(shards: ShardSet) -> None:
    """All of a person's images weigh as much as one, so the noise would drown them."""
    count = shards.manifest.count
    most = int(shards.person_images().max())
    if most == count or most >= max(_PLACEHOLDER_IMAGES, count / 2):
        raise UserError(
            f"One person's id has {most:,} of the {count:,} images, as after de-identification, and they would "
            "count as one unit. Pack again with each patient's id: --person-column, --person-pattern or --persons."
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_QUOTED])) + ", …" * (len(names) > _QUOTED)


def warn_custodian(shards: ShardSet, guarantee: Guarantee) -> None:
    """What the chosen terms mean. The statement is true in each of these cases."""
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
    if guarantee.unit == "image" and shards.manifest.copies_declared and (copies := most_copies(shards)) > 1:
        epsilon = guarantee.epsilon_of_group(copies)
        logger.warning("Private: --keep copies left one picture %d times, so it gets only ε = %.3g.", copies, epsilon)
