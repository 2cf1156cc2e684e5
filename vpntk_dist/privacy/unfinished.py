"""Finding the jobs that a ledger has paid for, and whose result is not written yet. Finishing one costs nothing."""

import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json
from vpntk_dist.privacy import register
from vpntk_dist.privacy.ledger import Ledger
from vpntk_shards import ShardError, ShardSet

JOBS = ".partial-*"
#: The files of a job's folder that hold its name in the ledger, and what it releases.
CHARGE = "charge"
TERMS = "job.json"


@dataclass(frozen=True)
class PaidJob:
    folder: Path
    #: Its entry in the ledger.
    charge: Json
    #: What `Job.describe` stored. Empty for a job of an earlier version.
    terms: Json

    @property
    def options(self) -> Json:
        return self.terms.get("options", {})

    def __str__(self) -> str:
        given = {name.replace("_", "-"): value for name, value in self.options.items() if value is not None}
        flags = shlex.join(word for name, value in given.items() for word in (f"--{name}", str(value)))
        return (
            f"A release at ε = {self.charge['epsilon']:g} was paid for on {self.charge['time'].partition('T')[0]}, and "
            f"is unfinished in {self.folder}. Finishing it costs nothing: repeat the command that began it"
            f"{f', with {flags}' if flags else ''}."
        )


def homes(shards: ShardSet) -> list[Path]:
    """Where jobs may lie: beside local shards, or else in the user's cache."""
    return [Path(shards.location)] * shards.is_local + [user_cache_path("vpntk")]


def is_writable(job: Path) -> bool:
    return os.access(job, os.W_OK) and os.access(job.parent, os.W_OK)


def read_terms(job: Path) -> Json:
    """Empty if there are none, or they are damaged. The job is then found by its folder's name."""
    with suppress(UserError):
        return read_json(job / TERMS, "job")
    return {}


def jobs_of(ledger: Ledger, shards: ShardSet | None = None) -> list[PaidJob]:
    """A ledger's unfinished jobs, beside these shards or any others that it has counted."""
    if not (ledger.path.exists() or ledger.restores):
        return []
    state = ledger.state()
    return _found(state, [*(homes(shards) if shards else ()), *_homes_of(state)])


def paid_jobs(shards: ShardSet, named: str | Path | None = None) -> list[PaidJob]:
    """The unfinished jobs of these shards and of their ledger, without reading an image. `named` is `--ledger`."""
    jobs = []
    for path in filter(None, (named, shards.manifest.ledger, Path(shards.location) / "ledger.json")):
        with suppress(UserError, OSError):  # `find_ledger` says what is wrong with a ledger.
            jobs += jobs_of(Ledger(path), shards)
    for copy in register.copies():
        listed = _homes_of(copy)
        jobs += _found(copy, listed if Path(shards.location) in listed else [Path(shards.location)])
    return list({job.charge["id"]: job for job in jobs}.values())


@contextmanager
def mentioning_paid_jobs(shards: ShardSet, named: str | Path | None = None) -> Iterator[None]:
    """Whatever is refused within, the user also learns what can be finished for nothing."""
    try:
        yield
    except (UserError, ShardError) as error:
        notes = [str(job) for job in paid_jobs(shards, named) if str(job.folder) not in str(error)]
        error.args = (" ".join([str(error), *notes]),)
        raise


def _homes_of(ledger: Json) -> list[Path]:
    return [*(Path(entry["shards"]) for entry in ledger.get("images", ())), user_cache_path("vpntk")]


def _found(ledger: Json, places: Iterable[Path]) -> list[PaidJob]:
    """Of several copies of one job, the one that has got furthest, and else the first that can be written."""
    charges = {entry["id"]: entry for entry in ledger["charges"] if not entry.get("done")}
    copies: dict[str, list[Path]] = {}
    for folder in (folder for place in places for folder in sorted(place.glob(JOBS))):
        with suppress(OSError, ValueError):
            copies.setdefault((folder / CHARGE).read_text("ascii"), []).append(folder)
    jobs = []
    for charge in sorted(charges.keys() & copies.keys()):
        with suppress(FileNotFoundError):  # Another command has just finished it.
            folder = max(copies[charge], key=lambda folder: (_saved_rounds(folder, charge), is_writable(folder)))
            jobs.append(PaidJob(folder, charges[charge], read_terms(folder)))
    return jobs


def _saved_rounds(folder: Path, charge: str) -> int:
    return sum(file.stat().st_size > 0 for file in folder.glob(f"{charge}-*.safetensors"))
