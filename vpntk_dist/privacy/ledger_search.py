"""Which ledger a set of shards is charged to. No slip may start a count from zero: only `--fresh-ledger` does."""

import logging
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.privacy import register
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.options import Budgeted
from vpntk_shards import ShardSet, sketch

logger = logging.getLogger("vpntk")
_FRESH = "fresh start"
_AFRESH = "To count from zero on purpose, give a new --ledger with --fresh-ledger REASON."


def find_ledger(
    shards: ShardSet, options: Budgeted, guarantee: Guarantee, write: bool = True, default: Path | None = None
) -> Ledger:
    """`default` takes the place of `SHARDS/ledger.json`. Without `write`, nothing is changed."""
    own = shards.manifest.ledger or default or (Path(shards.location) / "ledger.json" if shards.is_local else None)
    named = options.ledger or shards.manifest.ledger
    if "://" in str(named):
        raise UserError("A ledger must be a file that can be locked, not in an object store. Give one with --ledger.")
    images = {"shards": shards.location, "sketch": list(sketch(shards))}
    copies = register.copies()
    known = _known(copies, sketch(shards))
    ledger = Ledger(place, images) if (place := named or own) else None
    if options.fresh_ledger is not None and ledger is not None:
        if write:
            _start_afresh(ledger, options.fresh_ledger, guarantee, known)
    elif ledger is not None and ledger.path.exists():
        _check_existing(ledger, shards, own, known)
    elif named:
        assert ledger is not None
        _check_new(ledger, shards, own, known)
    elif known or ledger is not None:
        ledger = _unnamed(ledger, images, known)
    else:
        raise UserError("A ledger must be a file that can be locked, not in an object store. Give one with --ledger.")
    if options.fresh_ledger is None:
        ledger.copy = next((copy for copy in copies if copy["id"] == ledger.id), ledger.copy)
    if write:
        _require_writable(ledger)
    return ledger


def _known(copies: list[Json], images: Sequence[str]) -> list[Json]:
    """The ledgers that have counted these images, and that no fresh start has replaced."""
    found = [copy for copy in copies if register.shared(copy, images) >= register.SAME]
    if slight := [copy for copy in copies if 0 < register.shared(copy, images) < register.SAME]:
        logger.warning("Private: a few of these images were also charged to %s.", slight[0]["path"])
    replaced = {old for copy in found for old in copy.get("replaces", ())}
    return [copy for copy in found if copy["id"] not in replaced]


def _start_afresh(ledger: Ledger, reason: str, guarantee: Guarantee, known: list[Json]) -> None:
    if not reason.strip():
        raise UserError("Say in --fresh-ledger why the count starts from zero. The ledger keeps it.")
    state = ledger.state() if ledger.path.exists() else {"events": [], "charges": []}
    if any(event["event"] == _FRESH and event["reason"] == reason for event in state["events"]):
        return  # The same command again.
    if state["charges"]:
        raise UserError(f"{ledger.path} has charges, and a ledger is never emptied. {_AFRESH}")
    _require_writable(ledger)
    ledger.create(guarantee)
    ledger.record(_FRESH, reason, replaces=[copy["id"] for copy in known])
    for copy in known:
        if (earlier := Ledger(copy["path"])).id == copy["id"]:
            with suppress(OSError):  # The new ledger has the record in any case.
                earlier.record(f"{_FRESH} in {ledger.path}", reason)


def _check_existing(ledger: Ledger, shards: ShardSet, own: str | Path | None, known: list[Json]) -> None:
    state = ledger.state()
    if register.shared(state, sketch(shards)) >= register.SAME:
        return
    if own is not None and Ledger(own).path != ledger.path and Path(own).exists():
        raise _other_ledger(own)
    if known and "images" in state:
        raise _other_ledger(known[0]["path"])
    for copy in known:  # A ledger of format 1 does not say which images it has counted.
        logger.warning("These images were also charged to %s, whose total is not part of this one.", copy["path"])


def _check_new(ledger: Ledger, shards: ShardSet, own: str | Path | None, known: list[Json]) -> None:
    """The ledger is named, and its file does not exist."""
    for copy in known:
        if copy["path"] == str(ledger.path):
            restore = shlex.join(["cp", str(register.copy_of(copy)), str(ledger.path)])
            raise UserError(f"The ledger {ledger.path} is missing. Put it back, or restore it: {restore}. {_AFRESH}")
    if Path(f"{ledger.path}.lock").exists():
        raise UserError(f"The ledger {ledger.path} was in use, and is missing. Put it back. {_AFRESH}")
    if own is not None and Ledger(own).path != ledger.path and (shards.manifest.ledger or Path(own).exists()):
        raise _other_ledger(own)
    if any(Ledger(copy["path"]).id == copy["id"] for copy in known) or len(known) > 1:
        raise _other_ledger(known[0]["path"])
    if known:
        _restore(ledger, known[0])


def _unnamed(ledger: Ledger | None, images: Json, known: list[Json]) -> Ledger:
    """No ledger is named, and there is none in the usual place."""
    if len(known) > 1:
        paths = " and ".join(copy["path"] for copy in known)
        raise UserError(f"These images have been charged to {paths}. Choose one with --ledger. {_AFRESH}")
    if not known:
        assert ledger is not None
        if Path(f"{ledger.path}.lock").exists():
            raise UserError(f"The ledger {ledger.path} was in use, and is missing. Put it back. {_AFRESH}")
        return ledger
    earlier = Ledger(known[0]["path"], images)
    if earlier.id == known[0]["id"]:
        logger.info("These images already have a ledger, and this is charged to it: %s", earlier.path)
        return earlier
    if ledger is None:
        raise UserError(f"The ledger {earlier.path} is missing. Give a place for its copy with --ledger.")
    _restore(ledger, known[0])
    return ledger


def _restore(ledger: Ledger, copy: Json) -> None:
    logger.warning("These images had the ledger %s, which is gone. Its charges go on in %s.", copy["path"], ledger.path)
    ledger.copy = copy


def _other_ledger(path: str | Path) -> UserError:
    return UserError(f"These images are charged to {path}. Leave --ledger out, or name that one. {_AFRESH}")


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
