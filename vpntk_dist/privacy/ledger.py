"""The record of every release made from a data set.

A Gaussian release is charged as its `sigma`, and such charges compose exactly: 1/σ² = Σ 1/σᵢ². Any other is charged as
its `spends`, which `accountant` composes with the rest. Version 1 has no `spends`, `events`, `id` or `images`.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.privacy import register
from vpntk_dist.privacy.accountant import Spend, epsilon_left, total_epsilon
from vpntk_dist.privacy.calibration import Guarantee, check_epsilon

SCOPE = "A ledger knows only what was charged to it. Packings of the same people should share one (--ledger)."
LOCK_SECONDS = 60


class Ledger:
    """A JSON file that is locked for every change, and on disk before the change returns."""

    def __init__(self, path: str | Path, images: Json | None = None) -> None:
        """`images` are those that it is about to count: the place of their `shards`, and their `sketch`."""
        self._images = images
        #: The register's copy. What it has and the file lacks, after a deletion or a rollback, is put back.
        self.copy: Json | None = None
        self.path = Path(path).expanduser().resolve()  # A link and its target must share one lock and one file.

    @property
    def id(self) -> str | None:
        """None for a file that is missing, or of version 1."""
        return read_json(self.path, "ledger").get("id") if self.path.exists() else None

    def create(self, guarantee: Guarantee) -> None:
        """Write an empty ledger with the guarantee's unit, adjacency and δ. One that exists keeps all it holds."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self._write(self._read_for(guarantee, None))

    def record(self, event: str, reason: str, replaces: Sequence[str] = ()) -> None:
        """Keep a dated note of an act, such as a fresh start, in a ledger that exists."""
        self._read()
        with self._locked():
            state = self._read()
            state["events"].append({"time": _now(), "event": event, "reason": reason})
            self._write(state | ({"replaces": list(replaces)} if replaces else {}))

    def admit(self, guarantee: Guarantee, spends: Sequence[Spend] = ()) -> None:
        """Refuse a release that this ledger would not take. Changes nothing."""
        self._append(self._read_for(guarantee, None), "", guarantee, spends)

    def preview(self, guarantee: Guarantee, budget: float | None, spends: Sequence[Spend] = ()) -> Json:
        """The totals now, and what a release, or else the given spends, would make of them. Changes nothing."""
        state = self._read_for(guarantee, budget)
        after = _spent(state, spends or [Spend(guarantee.sigma)])
        return _totals(state) | {"epsilon_after": after, "within_budget": _within(after, state["budget"])}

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
            if _draws(state, charge) != round:
                raise UserError(f"{self.path} does not permit this draw of noise. Run the command again.")
            if round == 0:
                self._append(state, charge, guarantee, spends)
            next(entry for entry in state["charges"] if entry["id"] == charge)["draws"] += 1
            self._write(state)

    def draws(self, charge: str) -> int:
        """How many rounds have been permitted under a charge."""
        return _draws(self._read(), charge) if self._exists() else 0

    def raise_budget(self, budget: float, reason: str) -> None:
        check_epsilon("--raise-to", budget)
        if not reason.strip():
            raise UserError("Say in --reason why the budget is raised. The ledger keeps it.")
        self._read()
        with self._locked():
            state = self._read()
            if state["budget"] is None or budget <= state["budget"]:
                raise UserError(
                    f"{self.path} has no budget below ε = {budget:g}. Set or lower one with embed --budget."
                )
            _change_budget(state, budget, reason)
            self._write(state)

    def totals(self) -> Json:
        return _totals(self._read())

    def summary(self) -> Json:
        state = self._read()
        return {key: value for key, value in state.items() if key != "images"} | _totals(state)

    def state(self) -> Json:
        return self._read()

    def _exists(self) -> bool:
        return self.copy is not None or self.path.exists()

    def _append(self, state: Json, charge: str, guarantee: Guarantee, spends: Sequence[Spend]) -> None:
        before = _spent(state)
        cost: Json = {"spends": [asdict(spend) for spend in spends]} if spends else {"sigma": guarantee.sigma}
        entry = {"epsilon": guarantee.epsilon, "delta": guarantee.delta, **cost}
        state["charges"].append({"id": charge, "time": _now(), **entry, "draws": 0})
        after = _spent(state)
        if not _within(after, state["budget"]):
            raise UserError(
                f"This release would bring the total in {self.path} from ε = {before:.4g} to {after:.4g}, past its "
                f"budget of {state['budget']:g}. Reuse an existing release, or choose a smaller --epsilon."
            )

    def _read_for(self, guarantee: Guarantee, budget: float | None) -> Json:
        terms = {"unit": guarantee.unit, "adjacency": guarantee.adjacency}
        empty: Json = {"budget": None, "budget_changes": [], "events": [], "charges": []}
        state = self._read() if self._exists() else {**terms, "delta": guarantee.delta, **empty}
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

    def _read(self) -> Json:
        if self.copy is not None and not self.path.exists():
            return deepcopy(self.copy)
        state = read_json(self.path, "ledger", ("unit", "adjacency", "delta", "budget", "budget_changes", "charges"))
        state.setdefault("events", [])
        return state if self.copy is None else _joined(state, deepcopy(self.copy))

    def _write(self, state: Json) -> None:
        # A file takes today's version when it changes, so that an older vpntk refuses what it would miscount.
        state = {key: value for key, value in state.items() if key not in ("format_version", "path")}
        state.setdefault("id", secrets.token_hex(16))
        if self._images is not None and self._images not in state.setdefault("images", []):
            state["images"].append(self._images)
        write_json(self.path, "ledger", state)
        register.keep(self.path, state)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with FileLock(f"{self.path}.lock", timeout=LOCK_SECONDS):
                yield
        except Timeout:
            raise UserError(f"Another process keeps {self.path} locked. Try again when it has ended.") from None
        finally:
            if not self.path.exists():  # A lock with no ledger beside it is taken to mean that one was deleted.
                Path(f"{self.path}.lock").unlink(missing_ok=True)


def _joined(state: Json, copy: Json) -> Json:
    """Every charge that either has, and the budget that was set last."""
    charges = {entry["id"]: entry for entry in copy["charges"]}
    for entry in state["charges"]:
        charges[entry["id"]] = max(entry, charges.get(entry["id"], entry), key=lambda charge: charge["draws"])
    later = max(state, copy, key=lambda ledger: len(ledger["budget_changes"]))
    lists = {
        key: [*state.get(key, ()), *(x for x in copy.get(key, ()) if x not in state.get(key, ()))]
        for key in ("events", "images")
    }
    budget = {"budget": later["budget"], "budget_changes": later["budget_changes"]}
    return state | lists | budget | {"charges": list(charges.values())}


def _draws(state: Json, charge: str) -> int:
    return sum(entry["draws"] for entry in state["charges"] if entry["id"] == charge)


def _within(epsilon: float, budget: float | None) -> bool:
    return budget is None or epsilon <= budget * (1 + 1e-9)


def _spends(state: Json) -> list[Spend]:
    parts = (entry.get("spends") or [{"sigma": entry["sigma"]}] for entry in state["charges"])
    return [Spend(**spend) for part in parts for spend in part]


def _spent(state: Json, more: Sequence[Spend] = ()) -> float:
    return total_epsilon([*_spends(state), *more], state["delta"], state["adjacency"])


def _totals(state: Json) -> Json:
    """The ε spent, and the largest ε that one more Gaussian release may have, both at the ledger's δ."""
    delta, budget = state["delta"], state["budget"]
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


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
