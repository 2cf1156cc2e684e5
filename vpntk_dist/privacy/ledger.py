"""The record of every release made from a data set.

A Gaussian release is charged as its `sigma`, and such charges compose exactly: 1/σ² = Σ 1/σᵢ². Any other is charged as
its `spends`, which `accountant` composes with the rest. Version 1 has no `spends`, `events`, `id` or `images`.

There is always a budget. Unless one was given, it is the first release's ε. Where an earlier version left a ledger
without one, it is what that ledger has spent.
"""

import math
import secrets
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.privacy import register
from vpntk_dist.privacy.accountant import Spend, epsilon_left, total_epsilon
from vpntk_dist.privacy.calibration import Guarantee, check_epsilon
from vpntk_dist.privacy.sharing import Shared, about_persons, sharing

SCOPE = "A ledger knows only what was charged to it. Packings of the same people should share one (--ledger)."
FRESH_START = "fresh start"
LOCK_SECONDS = 60
#: The allowance for rounding when a total meets a budget exactly.
_ROUNDING = 1e-9
#: What all charges that are added up must have in common.
_TERMS = ("unit", "adjacency")


class Ledger:
    """A JSON file that is locked for every change, and on disk before the change returns.

    Whatever the register's copy has and the file lacks, as after a rollback, counts as part of it.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()  # A link and its target must share one lock and one file.
        #: The id of the register's copy that stands in for a file that is gone.
        self.restores: str | None = None
        #: The set that it is about to count.
        self.pictures: register.Pictures | None = None
        #: Whether that set starts afresh, apart from every other ledger.
        self.is_fresh = False
        #: The path that the custodian's words lead to. It differs from `path` where the pictures led elsewhere.
        self.declared: Path | None = self.path
        #: What new charges are marked with where the pictures, and not those words, chose this ledger.
        self.account: str | None = None

    def __getstate__(self) -> Json:
        """Only rank 0 charges, so the other ranks are not sent the hashes."""
        return vars(self) | {"pictures": None}

    @property
    def id(self) -> str | None:
        """None for a file that is missing, or of version 1."""
        return read_json(self.path, "ledger").get("id") if self.path.exists() else self.restores

    def create(self, guarantee: Guarantee) -> None:
        """Write the ledger, and list the set that it is about to count. One that exists keeps all it holds."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            state = self._read_for(guarantee, None)
            self._list_pictures(state)
            self._write(state)

    def record(self, event: str, reason: str, replaces: Sequence[str] = ()) -> None:
        """Keep a dated note of an act, such as a fresh start, in a ledger that exists."""
        self.state()
        with self._locked():
            state = self.state()
            state["events"].append({"time": _now(), "event": event, "reason": reason})
            self._write(state | ({"replaces": list(replaces)} if replaces else {}))

    def admit(self, guarantee: Guarantee, spends: Sequence[Spend] = (), budget: float | None = None) -> None:
        """Refuse a release, or else the given spends, if this ledger would. Changes nothing."""
        if refusal := self._refusal(self._read_for(guarantee, budget), guarantee, spends):
            raise UserError(refusal)

    def preview(self, guarantee: Guarantee, budget: float | None, spends: Sequence[Spend] = ()) -> Json:
        """The totals now, and what a release, or else the given spends, would make of them. Changes nothing."""
        state = self._read_for(guarantee, budget)
        return self._totals(state | {"budget": _budget(state) or guarantee.epsilon}) | {
            "epsilon_after": _spent(state, spends or [Spend(guarantee.sigma)]),
            "within_budget": not self._refusal(state, guarantee, spends),
            "budget_is_set": state["budget"] is not None,
        }

    def limit(self, guarantee: Guarantee, budget: float) -> None:
        """Set the budget, or lower it."""
        with self._locked():
            self._write(self._read_for(guarantee, budget))

    def draw(self, charge: str, round: int, guarantee: Guarantee, spends: Sequence[Spend] = ()) -> None:
        """Permit one draw of noise. Round 0 pays for the whole release, and no round is permitted twice.

        A release that is not one Gaussian mechanism gives its `spends`, which are charged in place of its σ.
        Every ledger is locked meanwhile, so no other can take a charge for the same units unseen.
        """
        with self._locked():
            state = self._read_for(guarantee, None)
            if _entry(state, charge).get("draws", 0) != round:
                raise UserError(f"{self.path} does not permit this draw of noise. Run the command again.")
            if round == 0:
                self._append(state, charge, guarantee, spends)
            _entry(state, charge)["draws"] += 1
            self._write(state)

    def draws(self, charge: str) -> int:
        """How many rounds have been permitted under a charge."""
        return _entry(self.state(), charge).get("draws", 0) if self._exists() else 0

    def seal(self, charge: str, checksums: Sequence[str]) -> bool:
        """Record the checksums of a charge's noisy rounds, from the first on. Nothing may read a round before that.

        Returns False, and changes nothing, if a round already has another. So a permit gives one result, however
        many copies of a job hold it.
        """
        with self._locked():
            state = self.state()
            sealed = _entry(state, charge).setdefault("rounds", [])
            if any(ours != theirs for ours, theirs in zip(checksums, sealed, strict=False)):
                return False
            if len(checksums) > len(sealed):
                sealed[:] = checksums
                self._write(state)
            return True

    def sealed(self, charge: str) -> list[str]:
        return _entry(self.state(), charge).get("rounds", [])

    def finish(self, charge: str) -> None:
        """Record that a charge's result is written, so that no leftover of its job is taken for an unfinished one."""
        with self._locked():
            state = self.state()
            _entry(state, charge)["done"] = True
            self._write(state)

    def public_record(self, charge: str) -> Json:
        """What a statement needs in order to be signed. None of it depends on the images.

        So its total covers the charges of one account: those made from the same shards, or with the same --ledger.
        The whole total would show that some other set of images overlaps with these. The ceiling covers them all.
        """
        state = self.state()
        account = _entry(state, charge).get("account")
        charges = [entry for entry in state["charges"] if entry.get("account") == account]
        delta = charges[0]["delta"]
        epsilon = _spent(state | {"charges": charges, "delta": delta})
        total = {"epsilon": epsilon, "delta": delta, "releases": len(charges)}
        budget = state["budget"]
        ceiling = budget if budget is not None and _fits(_spent(state), budget) else _spent(state)
        total["ceiling"] = {"epsilon": ceiling, "delta": max(delta, state["delta"])}
        for event in state["events"]:
            if event["event"] == FRESH_START and account is None:
                total["fresh_start"] = event["time"].partition("T")[0]
        today = datetime.now(UTC).date().isoformat()
        return {"id": charge, "date": today, "version": version("vpntk"), "ledger": total}

    def raise_budget(self, budget: float, reason: str) -> None:
        check_epsilon("--raise-to", budget)
        if not reason.strip():
            raise UserError("Say in --reason why the budget is raised. The ledger keeps it.")
        self.state()
        with self._locked():
            state = self.state()
            if budget <= (_budget(state) or 0):
                raise UserError(f"{self.path} has no budget below ε = {budget:g}. Lower one with embed --budget.")
            _change_budget(state, budget, reason)
            self._write(state)

    def totals(self) -> Json:
        return self._totals(self.state())

    def summary(self) -> Json:
        state = self.state()
        return {key: value for key, value in state.items() if key != "images"} | self._totals(state)

    def state(self) -> Json:
        copy = register.copy(self.id)
        if copy is not None and not self.path.exists():
            return copy
        state = read_json(self.path, "ledger", ("unit", "adjacency", "delta", "budget", "budget_changes", "charges"))
        state.setdefault("events", [])
        return state if copy is None else _joined(state, copy)

    def _exists(self) -> bool:
        return self.restores is not None or self.path.exists()

    def _append(self, state: Json, charge: str, guarantee: Guarantee, spends: Sequence[Spend]) -> None:
        if refusal := self._refusal(state, guarantee, spends):
            raise UserError(refusal)
        if state["budget"] is None and register.is_in_use():
            _change_budget(state, _budget(state) or guarantee.epsilon, "the first release")
        entry: Json = {"id": charge, "time": _now(), "epsilon": guarantee.epsilon, "delta": guarantee.delta, "draws": 0}
        entry |= {"spends": [asdict(spend) for spend in spends]} if spends else {"sigma": guarantee.sigma}
        if self.account:
            entry["account"] = self.account
        if self.pictures is not None:
            entry["pictures"] = register.checksum(self.pictures.content)
        self._list_pictures(state)
        state["charges"].append(entry)

    def _list_pictures(self, state: Json) -> None:
        if self.pictures is not None:
            register.keep_pictures(state.setdefault("id", _new_id()), self.pictures)
            state["images"] = _union(state.get("images", []), [self.pictures.entry()])

    def _sharing(self, unit: str) -> list[Shared]:
        """Looked up anew each time, because another command may have begun a ledger for the same units since."""
        return [] if self.pictures is None or self.is_fresh else sharing(self.pictures, unit, self.id)

    def _others(self, shared: list[Shared]) -> list[Json]:
        return [found.ledger for found in shared if found.ledger["id"] != self.id and not _is_blank(found.ledger)]

    def _refusal(self, state: Json, guarantee: Guarantee, spends: Sequence[Spend]) -> str | None:
        """Why a release is forbidden. A unit that is in several ledgers pays in all, and has the budget of each."""
        if state["budget"] is None and not register.is_in_use():
            return None
        shared = self._sharing(state["unit"])
        others = self._others(shared)
        charges = _all_charges([state, *others])
        places = " and ".join(other["path"] for other in others)
        also = f"Some of these images or persons were also charged to {places}. " if others else ""
        if any(other[name] != state[name] for other in others for name in _TERMS):
            return f"{also}Use the same --unit and --adjacency, or pack without them.{about_persons(shared)}"
        if guarantee.delta < state["delta"] and all(entry.get("account") != self.account for entry in state["charges"]):
            return f"The budget of {self.path} holds at δ = {state['delta']:g}. Use --delta {state['delta']:g}."
        for ledger in (*others, state):
            total = _spent(ledger | {"charges": charges}, spends or [Spend(guarantee.sigma)])
            budget = _budget(ledger) or guarantee.epsilon
            if not _fits(total, budget):
                path = Path(ledger["path"]) if ledger is not state else self.path
                return (
                    f"{also}This would bring the total in {path} from ε = {_spent(ledger | {'charges': charges}):.4g} "
                    f"to {total:.4g}, past its budget of {budget:.4g}. "
                    f"{'Pack without them' if others else 'Reuse an existing release'}, or else allow that total: "
                    f"{_allowing(total, ledger, path, ledger is state)}.{about_persons(shared)}"
                )
        return None

    def _totals(self, state: Json) -> Json:
        """All at the ledger's δ. `epsilon_left` is the largest ε that one more Gaussian release may have."""
        delta = state["delta"]
        budget = _budget(state)
        overall = state | {"charges": _all_charges([state, *self._others(self._sharing(state["unit"]))])}
        left = None if budget is None else epsilon_left(_spends(overall), budget, delta, state["adjacency"])
        return {
            "epsilon_spent": _spent(state),
            "epsilon_overall": _spent(overall),
            "ledger_delta": delta,
            "releases": len(state["charges"]),
            "budget": budget,
            "epsilon_left": left,
            "scope": SCOPE,
        }

    def _read_for(self, guarantee: Guarantee, budget: float | None) -> Json:
        empty: Json = {"budget": None, "budget_changes": [], "events": [], "charges": []}
        state = self.state() if self._exists() else empty
        if _is_blank(state):
            state |= {name: getattr(guarantee, name) for name in (*_TERMS, "delta")}
        for name in _TERMS:
            if state[name] != getattr(guarantee, name):
                raise UserError(
                    f"{self.path} counts with --{name} {state[name]}, and a release with another cannot be added to "
                    f"that total. Use --{name} {state[name]}.{about_persons(self._sharing(guarantee.unit))}"
                )
        if budget is not None and budget != state["budget"]:
            check_epsilon("--budget", budget)
            if state["budget"] is not None and budget > state["budget"]:
                raise UserError(
                    f"--budget can only lower the budget of {self.path}, which is {state['budget']:g}. "
                    f"Raising it is a recorded act: {_allowing(budget, state, self.path, True)}."
                    f"{about_persons(self._sharing(guarantee.unit))}"
                )
            _change_budget(state, budget, "embed --budget")
        return state

    def _write(self, state: Json) -> None:
        # A file takes today's version when it changes, so that an older vpntk refuses what it would miscount.
        state = {key: value for key, value in state.items() if key != "format_version"}
        state.setdefault("id", _new_id())
        place = state.pop("path", self.path)
        if self.path == register.file_of(state["id"]).resolve():  # It was named in place of a ledger that is gone.
            register.keep(Path(place), state)
            return
        write_json(self.path, "ledger", state)
        register.keep(self.path, state)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with register.locked(), FileLock(f"{self.path}.lock", timeout=LOCK_SECONDS):
                yield
        except Timeout:
            raise UserError(f"Another process keeps {self.path} locked. Try again when it has ended.") from None
        finally:
            if not self.path.exists():  # A lock with no ledger beside it is taken to mean that one was deleted.
                Path(f"{self.path}.lock").unlink(missing_ok=True)


def _joined(state: Json, copy: Json) -> Json:
    """Every charge that either has, as far on as either has it, and the budget that was set last."""
    charges = {entry["id"]: entry for entry in copy["charges"]}
    for entry in state["charges"]:
        charges[entry["id"]] = max(entry, charges.get(entry["id"], entry), key=_progress)
    later = max(state, copy, key=lambda ledger: len(ledger["budget_changes"]))
    lists = {key: _union(state.get(key, []), copy.get(key, [])) for key in ("events", "images")}
    budget = {"budget": later["budget"], "budget_changes": later["budget_changes"]}
    terms = {key: copy[key] for key in ("unit", "adjacency", "delta")} if _is_blank(state) else {}
    return state | terms | lists | budget | {"charges": list(charges.values())}


def _progress(entry: Json) -> tuple[int, int, bool]:
    return entry["draws"], len(entry.get("rounds", ())), entry.get("done", False)


def _union(first: list[Json], second: list[Json]) -> list[Json]:
    return first + [item for item in second if item not in first]


def _entry(state: Json, charge: str) -> Json:
    """Empty if the ledger has no such charge."""
    return next((entry for entry in state["charges"] if entry["id"] == charge), {})


def _is_blank(state: Json) -> bool:
    """Nothing in it rests on its terms yet."""
    return not state["charges"] and state["budget"] is None


def _budget(state: Json) -> float | None:
    """None before the first release, which sets it."""
    return state["budget"] or (_spent(state) if state["charges"] else None)


def _fits(total: float, budget: float) -> bool:
    return total <= budget * (1 + _ROUNDING)


def _allowing(total: float, ledger: Json, path: Path, is_charged: bool) -> str:
    """What to type so that a ledger allows this total. The register's copy stands in for a file that is gone."""
    needed = f"{math.ceil(round(100 * total, 6)) / 100:.10g}"
    if is_charged and ledger["budget"] is None:
        return f"--budget {needed}"
    if "id" in ledger and Ledger(path).id != ledger["id"]:
        path = register.file_of(ledger["id"])
    return shlex.join(["vpntk", "budget", str(path), "--raise-to", needed, "--reason", "TEXT"])


def _all_charges(ledgers: Sequence[Json]) -> list[Json]:
    return [entry for ledger in ledgers for entry in ledger["charges"]]


def _spends(state: Json) -> list[Spend]:
    parts = (entry.get("spends") or [{"sigma": entry["sigma"]}] for entry in state["charges"])
    return [Spend(**spend) for part in parts for spend in part]


def _spent(state: Json, more: Sequence[Spend] = ()) -> float:
    return total_epsilon([*_spends(state), *more], state["delta"], state["adjacency"])


def _change_budget(state: Json, budget: float, reason: str) -> None:
    state["budget_changes"].append({"time": _now(), "from": state["budget"], "to": budget, "reason": reason})
    state["budget"] = budget


def _new_id() -> str:
    return secrets.token_hex(16)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
