"""Which ledgers have counted some of a set's pictures or persons."""

from typing import NamedTuple

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.privacy import register
from vpntk_dist.privacy.register import Overlap, Pictures

#: Two sets have one ledger if this share of the smaller one is also in the other.
SAME = 0.1


class Shared(NamedTuple):
    #: The register's copy.
    ledger: Json
    overlap: Overlap
    #: The persons in common, where no picture is. They may be other people with the same ids.
    namesakes: int


def sharing(pictures: Pictures, unit: str, at_hand: str | None) -> list[Shared]:
    """All such ledgers, less those that a fresh start of the same images replaced. `at_hand` is a ledger's id."""
    found = []
    for ledger_id in register.ids():
        copy = register.copy(ledger_id)
        shared = _shared(copy or {"id": ledger_id}, pictures, unit)
        may_share = shared.overlap.common > 0 or shared.overlap.is_unknown
        if copy is not None:
            found += [shared] * may_share
        # The next write of the ledger at hand mends its copy.
        elif ledger_id != at_hand and (may_share or not register.indexes_of(shared.ledger)):
            raise UserError(
                f"{register.file_of(ledger_id)} is damaged, and it {'counted' if may_share else 'may have counted'} "
                "some of these images. Put a copy of its ledger in its place, or delete it to forget that ledger."
            )

    def is_replaced(old: Shared) -> bool:
        successors = (new for new in found if old.ledger["id"] in new.ledger.get("replaces", ()))
        return any(new.overlap.common >= (1 - SAME) * old.overlap.common for new in successors)

    return [shared for shared in found if not is_replaced(shared)]


def about_persons(found: list[Shared]) -> str:
    """What a refusal adds where only ids, or only a doubt, tie these images to a ledger."""
    notes = ""
    for ledger, overlap, namesakes in found:
        if namesakes:
            notes += (
                f" {ledger['path']} has counted {namesakes:,} of these persons' ids. If they are other people here, "
                "pack again with --id-scope NAME."
            )
        elif not overlap.common:
            notes += (
                f" Too little is left of the images of {ledger['path']} to tell whether these are among them. "
                "If they are not, say so with --fresh-ledger REASON."
            )
    return notes


def _shared(ledger: Json, pictures: Pictures, unit: str) -> Shared:
    """Where both sides protect single images, a person's new images are new units."""
    by_picture = register.overlap(ledger, pictures.content)
    if not len(pictures.persons) or unit == ledger.get("unit") == "image":
        return Shared(ledger, by_picture, 0)
    by_person = register.person_overlap(ledger, pictures.persons)
    return Shared(ledger, register.largest([by_picture, by_person]), 0 if by_picture.common else by_person.common)
