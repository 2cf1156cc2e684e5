"""The private folder of an unfinished release: its charge, its noisy stages and its un-noised partial sums."""

import os
import secrets
import shutil
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import write_bytes
from vpntk_dist.common.tensors import Tensors, read_tensors, write_tensors
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.noise import add_noise
from vpntk_shards import ShardSet

#: The decoding workers of a killed run hold its lock for a few seconds.
LOCK_SECONDS = 8


class Job:
    """Only rank 0 opens a job and draws its noise. Any rank may write partial sums into its folder."""

    def __init__(self, shards: ShardSet, key: str, ledger: Ledger, guarantee: Guarantee) -> None:
        """`key` covers the manifest and every option that the sums depend on."""
        beside = shards.is_local and os.access(shards.location, os.W_OK)
        self.folder = (Path(shards.location) if beside else user_cache_path("vpntk")) / f".partial-{key}"
        self._ledger, self._guarantee = ledger, guarantee
        self._lock = FileLock(self.folder / "lock", timeout=LOCK_SECONDS)
        self._charge = ""

    def open(self) -> tuple[str, int]:
        """Take the lock. Returns the charge's name, and how many stages were already released under it."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise UserError("Another run is making this release. Wait for it, or choose another --out.") from None
        record = self.folder / "charge"
        if record.exists():
            self._charge = record.read_text("ascii")
            stages = self._ledger.draws(self._charge)
            if all(self._file(stage).exists() for stage in range(stages)):
                return self._charge, stages
        # Noise that was drawn and then lost is not drawn again: the release starts over under a new charge.
        self._charge = secrets.token_hex(16)
        write_bytes(record, self._charge.encode())
        return self._charge, 0

    def release_stage(self, stage: int, sums: Tensors) -> None:
        """Charge the ledger, then add the noise, then save the result."""
        self._ledger.draw(self._charge, stage, self._guarantee)
        noisy = {name: torch.from_numpy(add_noise(t.numpy(), self._guarantee.noise_std)) for name, t in sums.items()}
        write_tensors(self._file(stage), noisy)

    def released(self, stage: int) -> Tensors:
        return read_tensors(self._file(stage))

    def close(self) -> None:
        """Release the lock, and remove the folder if there is nothing in it to resume."""
        if self._lock.is_locked and self.folder.exists():
            files = {path.name for path in self.folder.rglob("*") if path.is_file()}
            if files <= {"lock", "charge"}:
                self.remove()
        self._lock.release()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _file(self, stage: int) -> Path:
        return self.folder / f"{self._charge}-{stage}.safetensors"
