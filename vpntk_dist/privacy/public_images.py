"""A model keeps what its generator shows it, with no noise. So a generator's images must be public."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.privacy import register
from vpntk_shards import ShardError, file_hashes, image_files, open_shards, shard_hashes

_WHY = "A model keeps its generator's images as they are, so it would publish them. Give a folder of public images."


def require_public(folder: Path, confirmed: bool, packings: Sequence[Json], private: Iterable[str | Path] = ()) -> None:
    """Refuse any overlap that can be known, and insist on the user's word for the rest.

    Args:
        folder: The generator's images.
        confirmed: `--generator-is-public`.
        packings: The private images, each as the place of its `shards` and, where those may be gone, a `sketch`.
        private: Other folders and files of private data.
    """
    files = image_files(folder)
    real = [folder.resolve(), *(file.resolve() for file in files)]
    for place in (*private, *(packing["shards"] for packing in packings)):
        path = Path(place).resolve()
        if path.is_relative_to(real[0]) or any(file.is_relative_to(path) for file in real):
            raise UserError(f"The generator's folder {folder} overlaps with the private data in {place}. {_WHY}")
    hashes = file_hashes(files if packings else ())
    for packing in packings:
        copies = len({f"{value:016x}" for value in hashes.tolist()} & set(packing.get("sketch", ())))
        with suppress(ShardError):
            copies = max(copies, int(shard_hashes(open_shards(packing["shards"])).holds(hashes).sum()))
        if copies:
            raise UserError(f"At least {copies:,} of the images in {folder} are also private images. {_WHY}")
    if not confirmed:
        raise UserError(
            f"The model will hold images from {folder}, with no protection. If every one of them is public, "
            "confirm that with --generator-is-public."
        )


def packings_behind(release_id: str | None) -> list[Json]:
    """The private images of the ledger that a release was charged to, if that was done by this user."""
    ledgers = (copy for copy in register.copies() if any(charge["id"] == release_id for charge in copy["charges"]))
    return [packing for ledger in ledgers for packing in ledger.get("images", ())]
