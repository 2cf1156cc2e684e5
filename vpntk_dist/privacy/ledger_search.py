"""Which ledger a set of shards is charged to. No slip may start a count from zero: only `--fresh-ledger` does."""

import logging
import secrets
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, digest, write_bytes
from vpntk_dist.privacy import register
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import FRESH_START, Ledger
from vpntk_dist.privacy.options import Budgeted
from vpntk_dist.privacy.register import Pictures
from vpntk_dist.privacy.sharing import SAME, about_persons, sharing
from vpntk_shards import ShardSet

logger = logging.getLogger("vpntk")
_AFRESH = "To count from zero on purpose, give a new --ledger with --fresh-ledger REASON."
_NOT_A_FILE = "A ledger must be a file that can be locked, not in an object store. Give one with --ledger."


def find_ledger(
    shards: ShardSet, options: Budgeted | None, guarantee: Guarantee, write: bool = True, default: Path | None = None
) -> Ledger:
    """`default` takes the place of `SHARDS/ledger.json`. Without `write`, no ledger is changed.

    With `write`, the ledger lists the images before the register is unlocked, so that another command finds it.
    """
    options = options or Budgeted()
    own = shards.manifest.ledger or default or (Path(shards.location) / "ledger.json" if shards.is_local else None)
    named = options.ledger or shards.manifest.ledger
    if "://" in str(named):
        raise UserError(_NOT_A_FILE)
    declared = Ledger(place) if (place := named or own) else None
    pictures = Pictures.of(shards)
    with register.locked():
        shared = sharing(pictures, guarantee.unit, declared.id if declared else None)
        known = [found.ledger for found in shared if found.overlap.share >= SAME]
        ledger = declared
        try:
            if ledger is not None and options.fresh_ledger is not None:
                ledger.is_fresh = True
                if write:
                    _start_afresh(ledger, options.fresh_ledger, guarantee, [found.ledger for found in shared])
            elif ledger is not None and ledger.path.exists():
                _check_existing(ledger, pictures, own, known)
            else:
                if ledger is not None and named and not _account_file(ledger).exists():
                    _check_new(ledger, shards, own, known)
                ledger = _by_pictures(declared, known)
        except UserError as error:
            raise UserError(f"{error}{about_persons(shared)}") from None
        ledger.pictures = pictures
        ledger.declared = declared.path if declared else None
        ledger.account = _account(ledger, declared, shards, write)
        if write:
            _require_writable(ledger)
            # Images whose release will be refused must not be tied to this ledger.
            if ledger.preview(guarantee, options.budget)["within_budget"]:
                ledger.create(guarantee)
    return ledger


def known_ledgers(shards: ShardSet) -> list[Path]:
    """Where the ledgers lie that have counted these images."""
    hashes = Pictures.of(shards).content
    return [Path(copy["path"]) for copy in register.copies() if register.overlap(copy, hashes).share >= SAME]


def _start_afresh(ledger: Ledger, reason: str, guarantee: Guarantee, earlier: list[Json]) -> None:
    if not reason.strip():
        raise UserError("Say in --fresh-ledger why the count starts from zero. The ledger keeps it.")
    state = ledger.state() if ledger.path.exists() else {"events": [], "charges": []}
    if any(event["event"] == FRESH_START and event["reason"] == reason for event in state["events"]):
        return  # The same command again.
    if state["charges"]:
        raise UserError(f"{ledger.path} has charges, and a ledger is never emptied. {_AFRESH}")
    _require_writable(ledger)
    ledger.create(guarantee)
    _account_file(ledger).unlink(missing_ok=True)
    earlier = [copy for copy in earlier if copy["id"] != ledger.id]
    ledger.record(FRESH_START, reason, replaces=[copy["id"] for copy in earlier])
    for copy in filter(_is_in_place, earlier):
        with suppress(OSError):  # The new ledger has the record in any case.
            Ledger(copy["path"]).record(f"{FRESH_START} in {ledger.path}", reason)


def _check_existing(ledger: Ledger, pictures: Pictures, own: str | Path | None, known: list[Json]) -> None:
    state = ledger.state()
    if any(copy["id"] == ledger.id for copy in known) or register.overlap(state, pictures.content).share >= SAME:
        return
    if own is not None and Ledger(own).path != ledger.path and Path(own).exists():
        raise _other_ledger(own)
    if known and state.get("images"):  # A ledger of format 1 does not say which images it has counted.
        raise _other_ledger(known[0]["path"])


def _check_new(ledger: Ledger, shards: ShardSet, own: str | Path | None, known: list[Json]) -> None:
    """The ledger is named, and its file does not exist."""
    for copy in known:
        if copy["path"] == str(ledger.path):
            restore = shlex.join(["cp", str(register.file_of(copy["id"])), str(ledger.path)])
            raise UserError(f"The ledger {ledger.path} is missing. Put it back, or restore it: {restore}. {_AFRESH}")
    _require_never_used(ledger)
    if own is not None and Ledger(own).path != ledger.path and (shards.manifest.ledger or Path(own).exists()):
        raise _other_ledger(own)
    if any(map(_is_in_place, known)) or len(known) > 1:
        raise _other_ledger(known[0]["path"])


def _by_pictures(declared: Ledger | None, known: list[Json]) -> Ledger:
    """There is no file in the declared place, so the pictures decide."""
    if len(known) > 1:
        paths = " and ".join(copy["path"] for copy in known)
        raise UserError(f"These images have been charged to {paths}. Choose one with --ledger. {_AFRESH}")
    if not known:
        if declared is None:
            raise UserError(_NOT_A_FILE)
        _require_never_used(declared)
        return declared
    (copy,) = known
    if _is_in_place(copy):
        logger.info("These images or their persons already have a ledger, and this is charged to it: %s", copy["path"])
        return Ledger(copy["path"])
    if declared is None:
        raise UserError(f"The ledger {copy['path']} is missing. Give a place for its copy with --ledger.")
    logger.info("These images had the ledger %s, which is gone. It goes on in %s.", copy["path"], declared.path)
    declared.restores = copy["id"]
    return declared


def _account(ledger: Ledger, declared: Ledger | None, shards: ShardSet, write: bool) -> str | None:
    """A name that stands for the ledger that would have been made in the declared place, had no picture been known.

    It is kept in that place, so it is copied, moved and deleted just as that ledger would be.
    """
    if declared is not None:
        file = _account_file(declared)
        with suppress(OSError):
            if write and not file.exists() and (ledger is not declared or ledger.restores):
                write_bytes(file, secrets.token_bytes(16))
        if file.exists():
            return file.read_bytes().hex()
    return None if ledger is declared and not ledger.restores else digest(shards.location)


def _account_file(declared: Ledger) -> Path:
    return Path(f"{declared.path}.account")


def _is_in_place(copy: Json) -> bool:
    return Ledger(copy["path"]).id == copy["id"]


def _other_ledger(path: str | Path) -> UserError:
    return UserError(f"These images are charged to {path}. Leave --ledger out, or name that one. {_AFRESH}")


def _require_never_used(ledger: Ledger) -> None:
    if Path(f"{ledger.path}.lock").exists():
        raise UserError(f"The ledger {ledger.path} was in use, and is missing. Put it back. {_AFRESH}")


def _require_writable(ledger: Ledger) -> None:
    try:
        ledger.path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=ledger.path.parent).close()
    except OSError as error:
        moved = (
            f"Copy {ledger.path} to a writable place, and name the copy"
            if ledger.path.exists()
            else "Name a writable place"
        )
        raise UserError(
            f"The ledger cannot be written in {ledger.path.parent} ({error.strerror}). {moved} with --ledger."
        ) from None
