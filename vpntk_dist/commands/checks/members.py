"""Whether shards hold the images that a release was made from.

The noise is meant to hide just that, so no statistic of the release can say. Its ledger can.
"""

from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.privacy import register
from vpntk_dist.privacy.ledger import Ledger
from vpntk_shards import ShardSet


def require_members(record: Json, members: ShardSet, named: str | Path | None) -> None:
    """`record` is the release's. Of a merged one, any site's images will do. `named` is `--ledger`."""
    own = Path(members.manifest.ledger or Path(members.location) / "ledger.json")
    files = [Path(named)] if named else [own] * own.exists()
    at_hand = [Ledger(file).state() for file in files]
    names = {site.get("id") for site in record.get("sites", [record])}
    pictures = register.Pictures.of(members)

    def is_of_members(charge: Json, ledger: Json) -> bool:
        """Earlier versions recorded the pictures for a whole ledger, or not at all."""
        if "pictures" in charge:
            return charge["pictures"] == register.checksum(pictures.content)
        sketches = [entry["sketch"] for entry in ledger.get("images", ())]
        return pictures.entry()["sketch"] in sketches if sketches else ledger in at_hand

    verdicts = [
        is_of_members(charge, ledger)
        for ledger in (*at_hand, *register.copies())
        for charge in ledger["charges"]
        if charge["id"] in names or None in names  # A release of format 1 does not name its charge.
    ]
    if not verdicts:
        raise UserError(
            f"No ledger here has this release, so nothing shows that {members.location} holds its images. "
            "Give the shards that were embedded as --members, or the release's ledger as --ledger."
        )
    if not any(verdicts):
        raise UserError(
            f"By its ledger, this release was not made from the images in {members.location}, so an attack with them "
            "would prove nothing. Give the shards that were embedded as --members."
        )
