"""The private folder of an unfinished release: its terms, charge, noisy rounds and un-noised partial sums."""

import hashlib
import os
import secrets
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, digest, write_bytes, write_json
from vpntk_dist.common.tensors import Tensors, checksum, read_tensors, write_tensors
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.noise import add_noise
from vpntk_dist.privacy.unfinished import CHARGE, TERMS, is_writable, jobs_of, read_terms
from vpntk_dist.privacy.unfinished import homes as homes
from vpntk_dist.release.recipe import Recipe
from vpntk_dist.release.release import describe_recipe
from vpntk_shards import ShardSet


def job_key(shards: ShardSet, recipe: Recipe, pinned: Tensors, guarantee: Guarantee) -> str:
    """All that a release's sums depend on, beyond rounding. It names the job's folder."""
    return digest([shards.manifest.fingerprint, [describe_recipe(recipe), checksum(pinned), asdict(guarantee)]])


@dataclass(frozen=True)
class Job:
    """Rank 0 opens it and draws its noise, while no other `embed` uses the ledger. Any rank may save partial sums."""

    folder: Path
    ledger: Ledger
    guarantee: Guarantee
    #: The release's name in the ledger.
    charge: str
    #: How many rounds were already saved when it was opened.
    done: int = 0

    @staticmethod
    def open(shards: ShardSet, key: str, ledger: Ledger, guarantee: Guarantee) -> "Job":
        """Go on with a job that the ledger has paid for, or start one. `key` covers all that the sums depend on."""
        for found in jobs_of(ledger, shards):
            if found.folder.name.startswith(f".partial-{key}-") and (job := Job.paid(found.folder, ledger, guarantee)):
                return job.made_writable(shards)
        folder = _new_home(shards) / f".partial-{key}-{digest(str(ledger.path))[:8]}"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        job = Job(folder, ledger, guarantee, secrets.token_hex(16))
        job.describe(shards, {})
        write_bytes(folder / CHARGE, job.charge.encode())
        return job

    @staticmethod
    def paid(folder: Path, ledger: Ledger, guarantee: Guarantee) -> "Job | None":
        """The job in a folder, if the ledger has its charge. One that has lost a saved round cannot go on."""
        if not (folder / CHARGE).exists():
            return None
        charge = (folder / CHARGE).read_text("ascii")
        files = [_file(folder, charge, round) for round in range(ledger.draws(charge))]
        if not files:
            return None
        if not all(file.exists() for file in files) or not all(map(os.path.getsize, files[:-1])):
            raise Job(folder, ledger, guarantee, charge)._superseded()
        saved = [_checksum(file) for file in files if file.stat().st_size]
        job = Job(folder, ledger, guarantee, charge, len(saved))
        if len(saved) < len(ledger.sealed(charge)):
            raise job._superseded()
        job._seal(saved)
        return job

    def describe(self, shards: ShardSet, terms: Json) -> None:
        """Store all that is needed to finish it, whatever a later version's defaults are."""
        known = {"shards": shards.location, "fingerprint": shards.manifest.fingerprint}
        write_json(self.folder / TERMS, "job", known | {"guarantee": asdict(self.guarantee)} | terms)

    def terms(self) -> Json:
        return read_terms(self.folder)

    def made_writable(self, shards: ShardSet) -> "Job":
        """A job whose disk has turned read-only goes on in a copy. Only the noisy rounds cannot be computed again."""
        if is_writable(self.folder):
            return self
        folder = _new_home(shards) / self.folder.name
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for file in (*self.folder.glob(f"{self.charge}-*"), *self.folder.glob(TERMS), self.folder / CHARGE):
            write_bytes(folder / file.name, file.read_bytes())
        return replace(self, folder=folder)

    @property
    def is_paid(self) -> bool:
        return self.ledger.draws(self.charge) > 0

    def partials(self, round: int) -> Path:
        """A later round's sums depend on the earlier noise, which belongs to one charge."""
        return self.folder / (f"sums-{round}-{self.charge}" if round else "sums-0")

    def is_saved(self, round: int) -> bool:
        file = _file(self.folder, self.charge, round)
        return file.exists() and file.stat().st_size > 0

    def release_round(self, round: int, sums: Tensors) -> None:
        """Get the ledger's permit, then add the noise, then save the result and seal it. Round 0 pays for all.

        An empty file holds the result's place. If it is still empty after a kill, that noise was never saved, and so
        never read by anything, and the permit still stands. Of several copies that hold it, one gets the seal.
        """
        file = _file(self.folder, self.charge, round)
        if self.is_saved(round):
            raise RuntimeError(f"Round {round} was already drawn under this charge.")
        if self.ledger.draws(self.charge) != round + 1 or not file.exists():
            write_bytes(file, b"")
            self.ledger.draw(self.charge, round, self.guarantee)
        noisy = {name: torch.from_numpy(add_noise(t.numpy(), self.guarantee.noise_std)) for name, t in sums.items()}
        write_tensors(file, noisy)
        self._seal([*self.ledger.sealed(self.charge)[:round], _checksum(file)])

    def released(self, round: int) -> Tensors:
        file = _file(self.folder, self.charge, round)
        if _checksum(file) != self.ledger.sealed(self.charge)[round]:
            raise self._superseded()
        return read_tensors(file)

    def finish(self) -> None:
        """Call this once the result is on disk."""
        self.ledger.finish(self.charge)
        self.remove()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _seal(self, checksums: list[str]) -> None:
        if not self.ledger.seal(self.charge, checksums):
            raise self._superseded()

    def _superseded(self) -> UserError:
        return UserError(
            f"The rounds in {self.folder} are not those that {self.ledger.path} has recorded: one is damaged or "
            f"missing, or a copy of these shards went on with release {self.charge}. Use that copy, or restore the "
            "folder. If you delete the folder, that charge is lost, and the same command makes a new one."
        )


def _new_home(shards: ShardSet) -> Path:
    *beside, cache = homes(shards)
    return next((home for home in beside if os.access(home, os.W_OK)), cache)


def _file(folder: Path, charge: str, round: int) -> Path:
    return folder / f"{charge}-{round}.safetensors"


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
