"""The record of every release made from a data set.

A Gaussian release is charged as its `sigma`, and such charges compose exactly: 1/σ² = Σ 1/σᵢ². Any other is charged as
its `spends`, which `accountant` composes with the rest. Version 1 has no `spends`, `events`, `id` or `images`.
"""

import secrets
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

SCOPE = "A ledger knows only what was charged to it. Packings of the same people should share one (--ledger)."
FRESH_START = "fresh start"
LOCK_SECONDS = 60


class Ledger:
    """A JSON file that is locked for every change, and on disk before the change returns.

    Whatever the register's copy has and the file lacks, as after a rollback, counts as part of it.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()  # A link and its target must share one lock and one file.
        #: The id of the register's copy that stands in for a file that is gone.
        self.restores: str | None = None
        #: The ids of other ledgers that have counted some of the images that this one is about to count.
        self.sharing: list[str] = []
        #: The path that the custodian's words lead to. It differs from `path` where the pictures led elsewhere.
        self.declared: Path | None = self.path
        #: What new charges are marked with where the pictures, and not those words, chose this ledger.
        self.account: str | None = None

    @property
    def id(self) -> str | None:
        """None for a file that is missing, or of version 1."""
        return read_json(self.path, "ledger").get("id") if self.path.exists() else self.restores

    def create(self, guarantee: Guarantee, pictures: register.Pictures | None = None) -> None:
        """Write the ledger, and add a set that it is about to count. One that exists keeps all it holds."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            state = self._read_for(guarantee, None)
            if _is_blank(state):
                state["delta"] = guarantee.delta
            if pictures is not None:
                register.keep_pictures(state.setdefault("id", _new_id()), pictures)
                state["images"] = _union(state.get("images", []), [pictures.entry()])
            self._write(state)

    def record(self, event: str, reason: str, replaces: Sequence[str] = ()) -> None:
        """Keep a dated note of an act, such as a fresh start, in a ledger that exists."""
        self.state()
        with self._locked():
            state = self.state()
            state["events"].append({"time": _now(), "event": event, "reason": reason})
            self._write(state | ({"replaces": list(replaces)} if replaces else {}))

    def admit(self, guarantee: Guarantee, spends: Sequence[Spend] = ()) -> None:
        """Refuse a release that this ledger would not take. Changes nothing."""
        self._append(self._read_for(guarantee, None), "", guarantee, spends)

    def preview(self, guarantee: Guarantee, budget: float | None, spends: Sequence[Spend] = ()) -> Json:
        """The totals now, and what a release, or else the given spends, would make of them. Changes nothing."""
        state = self._read_for(guarantee, budget)
        more = spends or [Spend(guarantee.sigma)]
        return _totals(state) | {"epsilon_after": _spent(state, more), "within_budget": not self._refusal(state, more)}

    def limit(self, guarantee: Guarantee, budget: float) -> None:
        """Set the budget, or lower it."""
        with self._locked():
            self._write(self._read_for(guarantee, budget))

    def draw(self, charge: str, round: int, guarantee: Guarantee, spends: Sequence[Spend] = ()) -> None:
        """Permit one draw of noise. Round 0 pays for the whole release, and no round is permitted twice.

        A release that is not one Gaussian mechanism gives its `spends`, which are charged in place of its σ.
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

    def public_record(self, charge: str) -> Json:
        """What a statement needs in order to be signed. None of it depends on the images.

        So its total covers the charges of one account: those made from the same shards, or with the same --ledger.
        The whole total would show that some other set of images overlaps with these.
        """
        state = self.state()
        account = _entry(state, charge).get("account")
        charges = [entry for entry in state["charges"] if entry.get("account") == account]
        delta = charges[0]["delta"]
        epsilon = _spent(state | {"charges": charges, "delta": delta})
        total = {"epsilon": epsilon, "delta": delta, "releases": len(charges)}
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
            if state["budget"] is None or budget <= state["budget"]:
                raise UserError(
                    f"{self.path} has no budget below ε = {budget:g}. Set or lower one with embed --budget."
                )
            _change_budget(state, budget, reason)
            self._write(state)

    def totals(self) -> Json:
        return _totals(self.state())

    def summary(self) -> Json:
        state = self.state()
        return {key: value for key, value in state.items() if key != "images"} | _totals(state)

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
        if refusal := self._refusal(state, spends or [Spend(guarantee.sigma)]):
            raise UserError(refusal)
        entry = {"id": charge, "time": _now(), "epsilon": guarantee.epsilon, "delta": guarantee.delta, "draws": 0}
        cost: Json = {"spends": [asdict(spend) for spend in spends]} if spends else {"sigma": guarantee.sigma}
        state["charges"].append(entry | cost | ({"account": self.account} if self.account else {}))

    def _refusal(self, state: Json, more: Sequence[Spend]) -> str | None:
        """Why a budget forbids these spends. An image that is in several ledgers pays in all, and has each budget."""
        if not _within(state, more):
            return (
                f"This release would bring the total in {self.path} from ε = {_spent(state):.4g} to "
                f"{_spent(state, more):.4g}, past its budget of {state['budget']:g}. Reuse an existing release, or "
                "choose a smaller --epsilon."
            )
        others = [copy for copy in map(register.copy, self.sharing) if copy is not None]
        charges = [entry for ledger in (state, *others) for entry in ledger["charges"]]
        for ledger in (state, *others) if others else ():
            if not _within(ledger | {"charges": charges}, more):
                return (
                    f"Some of these images were also charged to {' and '.join(copy['path'] for copy in others)}. This "
                    f"release would bring them to ε = {_spent(ledger | {'charges': charges}, more):.4g}, past the "
                    f"budget of {ledger['budget']:g}. Pack without them, or choose a smaller --epsilon."
                )
        return None

    def _read_for(self, guarantee: Guarantee, budget: float | None) -> Json:
        terms = {"unit": guarantee.unit, "adjacency": guarantee.adjacency}
        empty: Json = {"budget": None, "budget_changes": [], "events": [], "charges": []}
        state = self.state() if self._exists() else {**terms, "delta": guarantee.delta, **empty}
        if _is_blank(state):
            state |= terms
        for name, value in terms.items():
            if state[name] != value:
                raise UserError(
                    f"{self.path} counts with --{name} {state[name]}, and a release with --{name} {value} cannot be "
                    f"added to that total. Use --{name} {state[name]}."
                )
        if budget is not None and budget != state["budget"]:
            check_epsilon("--budget", budget)
            if state["budget"] is not None and budget > state["budget"]:
                raise UserError(
                    f"--budget can only lower the budget of {self.path}, which is {state['budget']:g}. "
                    "Raising it is a recorded act: vpntk budget LEDGER --raise-to EPSILON --reason TEXT."
                )
            _change_budget(state, budget, "embed --budget")
        return state

    def _write(self, state: Json) -> None:
        # A file takes today's version when it changes, so that an older vpntk refuses what it would miscount.
        state = {key: value for key, value in state.items() if key not in ("format_version", "path")}
        state.setdefault("id", _new_id())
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


def _progress(entry: Json) -> tuple[int, int]:
    return entry["draws"], len(entry.get("rounds", ()))


def _union(first: list[Json], second: list[Json]) -> list[Json]:
    return first + [item for item in second if item not in first]


def _entry(state: Json, charge: str) -> Json:
    """Empty if the ledger has no such charge."""
    return next((entry for entry in state["charges"] if entry["id"] == charge), {})


def _is_blank(state: Json) -> bool:
    """Nothing in it rests on its terms yet."""
    return not state["charges"] and state["budget"] is None


def _within(state: Json, more: Sequence[Spend]) -> bool:
    return state["budget"] is None or _spent(state, more) <= state["budget"] * (1 + 1e-9)


def _spends(state: Json) -> list[Spend]:
    parts = (entry.get("spends") or [{"sigma": entry["sigma"]}] for entry in state["charges"])
    return [Spend(**spend) for part in parts for spend in part]


def _spent(state: Json, more: Sequence[Spend] = ()) -> float:
    return total_epsilon([*_spends(state), *more], state["delta"], state["adjacency"])


def _totals(state: Json) -> Json:
    """The ε spent, and the largest ε that one more Gaussian release may have, both at the ledger's δ."""
    delta = state["delta"]
    budget = state["budget"]
    return {
        "epsilon_spent": _spent(state),
        "ledger_delta": delta,
        "releases": len(state["charges"]),
        "budget": budget,
        "epsilon_left": None if budget is None else epsilon_left(_spends(state), budget, delta, state["adjacency"]),
        "scope": SCOPE,
    }


def _change_budget(state: Json, budget: float, reason: str) -> None:
    state["budget_changes"].append({"time": _now(), "from": state["budget"], "to": budget, "reason": reason})
    state["budget"] = budget


def _new_id() -> str:
    return secrets.token_hex(16)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
