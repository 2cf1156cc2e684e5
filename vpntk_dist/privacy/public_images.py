"""A model keeps what its generator shows it, with no noise. So a generator's images must be public."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.privacy import register
from vpntk_shards import ShardError, file_hashes, image_files, open_shards, shard_hashes

_WHY = "A model keeps its generator's images as they are, so it would publish them. Give public images."


def require_public(shown: Path, confirmed: bool, packings: Sequence[Json], private: Iterable[str | Path] = ()) -> None:
    """Refuse any overlap that can be known, and insist on the user's word for the rest.

    Args:
        shown: A folder of the generator's images, or a file of their features.
        confirmed: `--generator-is-public`.
        packings: The private images, each as the place of its `shards` and, if it has one, its `ledger`.
        private: Other folders and files of private data.
    """
    files = image_files(shown) if shown.is_dir() else []
    real = [shown.resolve(), *(file.resolve() for file in files)]
    for place in (*private, *(packing["shards"] for packing in packings)):
        path = Path(place).resolve()
        if path.is_relative_to(real[0]) or any(file.is_relative_to(path) for file in real):
            raise UserError(f"The generator's {shown} overlaps with the private data in {place}. {_WHY}")
    hashes = register.distinct(file_hashes(files if packings else ()))
    for packing in packings if files else ():
        copies = register.overlap(packing["ledger"], hashes).common if "ledger" in packing else 0
        with suppress(ShardError):
            copies = max(copies, int(shard_hashes(open_shards(packing["shards"])).holds(hashes).sum()))
        if copies:
            raise UserError(f"{copies:,} of the images in {shown} are also private images. {_WHY}")
    if not confirmed:
        raise UserError(
            f"The model will hold the images of {shown}, or their features, with no protection. If every one of them "
            "is public, confirm that with --generator-is-public."
        )


def packings_behind(record: Json) -> list[Json]:
    """The private images behind a release's `record`, and behind each of its sites, as far as this user charged them.

    A release of format 1 does not name its charge, so any ledger may be its own.
    """
    charges = {site.get("id") for site in record.get("sites", [record])}
    ledgers = [
        ledger
        for ledger in register.copies()
        if None in charges or any(entry["id"] in charges for entry in ledger["charges"])
    ]
    return [{"shards": entry["shards"], "ledger": ledger} for ledger in ledgers for entry in ledger.get("images", ())]
