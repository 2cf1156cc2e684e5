"""The private folder of an unfinished release: its charge, its noisy rounds and its un-noised partial sums."""

import hashlib
import logging
import os
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from platformdirs import user_cache_path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import digest, write_bytes
from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.noise import add_noise
from vpntk_shards import ShardSet

logger = logging.getLogger("vpntk")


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
        for home in homes(shards):
            for folder in sorted(home.glob(f".partial-{key}-*")):
                if job := Job.paid(folder, ledger, guarantee):
                    return job
        folder = homes(shards)[0] / f".partial-{key}-{digest(str(ledger.path))[:8]}"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        job = Job(folder, ledger, guarantee, secrets.token_hex(16))
        write_bytes(folder / "charge", job.charge.encode())
        return job

    @staticmethod
    def paid(folder: Path, ledger: Ledger, guarantee: Guarantee) -> "Job | None":
        """The job in a folder, if the ledger has its charge. One that has lost a saved round cannot go on."""
        if not (folder / "charge").exists():
            return None
        charge = (folder / "charge").read_text("ascii")
        files = [_file(folder, charge, round) for round in range(ledger.draws(charge))]
        if not files:
            return None
        if not all(file.exists() for file in files) or not all(map(os.path.getsize, files[:-1])):
            logger.warning("%s lacks a round that was drawn for it, so going on takes a new charge.", folder)
            return None
        saved = [_checksum(file) for file in files if file.stat().st_size]
        job = Job(folder, ledger, guarantee, charge, len(saved))
        if len(saved) < len(ledger.sealed(charge)):
            raise job._superseded()
        job._seal(saved)
        return job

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

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _seal(self, checksums: list[str]) -> None:
        if not self.ledger.seal(self.charge, checksums):
            raise self._superseded()

    def _superseded(self) -> UserError:
        return UserError(
            f"The rounds in {self.folder} are not those that {self.ledger.path} has recorded: one is damaged, or a "
            f"copy of these shards went on with release {self.charge}. Use that copy, or restore the folder. "
            "If you delete the folder, the same command makes a new release, at a new charge."
        )


def homes(shards: ShardSet) -> list[Path]:
    """Where jobs may lie. New ones go in the first."""
    beside = shards.is_local and os.access(shards.location, os.W_OK)
    return [Path(shards.location)] * beside + [user_cache_path("vpntk")]


def _file(folder: Path, charge: str, round: int) -> Path:
    return folder / f"{charge}-{round}.safetensors"


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
