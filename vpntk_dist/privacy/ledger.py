"""The record of every release made from a data set. Gaussian releases compose exactly: 1/σ² = Σ 1/σᵢ²."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.privacy.calibration import Guarantee, check_epsilon, epsilon_for, sigma_for

SCOPE = "A ledger knows only what was charged to it. Packings of the same people should share one (--ledger)."
LOCK_SECONDS = 60


class Ledger:
    """A JSON file that is locked for every change, and on disk before the change returns."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()  # A link and its target must share one lock and one file.

    def admit(self, guarantee: Guarantee) -> None:
        """Refuse a release that this ledger would not take. Changes nothing."""
        self._append(self._read_for(guarantee, None), "", guarantee)

    def preview(self, guarantee: Guarantee, budget: float | None) -> Json:
        """The totals now, and what a release would make of them. Changes nothing."""
        state = self._read_for(guarantee, budget)
        after = _totals(state | {"charges": [*state["charges"], {"sigma": guarantee.sigma}]})["epsilon_spent"]
        return _totals(state) | {"epsilon_after": after, "within_budget": _within(after, state["budget"])}

    def limit(self, guarantee: Guarantee, budget: float) -> None:
        """Set the budget, or lower it."""
        with self._locked():
            self._write(self._read_for(guarantee, budget))

    def draw(self, charge: str, stage: int, guarantee: Guarantee) -> None:
        """Permit one draw of noise. Stage 0 pays for the whole release, and no stage is permitted twice."""
        with self._locked():
            state = self._read_for(guarantee, None)
            if _draws(state, charge) != stage:
                raise UserError(f"{self.path} does not permit this draw of noise. Run the command again.")
            if stage == 0:
                self._append(state, charge, guarantee)
            next(entry for entry in state["charges"] if entry["id"] == charge)["draws"] += 1
            self._write(state)

    def draws(self, charge: str) -> int:
        """How many stages have been permitted under a charge."""
        return _draws(self._read(), charge) if self.path.exists() else 0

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
        return state | _totals(state)

    def _append(self, state: Json, charge: str, guarantee: Guarantee) -> None:
        before = _totals(state)["epsilon_spent"]
        entry = {"epsilon": guarantee.epsilon, "delta": guarantee.delta, "sigma": guarantee.sigma}
        state["charges"].append({"id": charge, "time": _now(), **entry, "draws": 0})
        after = _totals(state)["epsilon_spent"]
        if not _within(after, state["budget"]):
            raise UserError(
                f"This release would bring the total in {self.path} from ε = {before:.4g} to {after:.4g}, past its "
                f"budget of {state['budget']:g}. Reuse an existing release, or choose a smaller --epsilon."
            )

    def _read_for(self, guarantee: Guarantee, budget: float | None) -> Json:
        terms = {"unit": guarantee.unit, "adjacency": guarantee.adjacency}
        fresh: Json = {**terms, "delta": guarantee.delta, "budget": None, "budget_changes": [], "charges": []}
        state = self._read() if self.path.exists() else fresh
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
        return read_json(self.path, "ledger", ("unit", "adjacency", "delta", "budget", "budget_changes", "charges"))

    def _write(self, state: Json) -> None:
        write_json(self.path, "ledger", state)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with FileLock(f"{self.path}.lock", timeout=LOCK_SECONDS):
                yield
        except Timeout:
            raise UserError(f"Another process keeps {self.path} locked. Try again when it has ended.") from None


def _draws(state: Json, charge: str) -> int:
    return sum(entry["draws"] for entry in state["charges"] if entry["id"] == charge)


def _within(epsilon: float, budget: float | None) -> bool:
    return budget is None or epsilon <= budget * (1 + 1e-9)


def _totals(state: Json) -> Json:
    """The ε spent, and the largest ε that one more release may have, both at the ledger's δ."""
    delta, budget = state["delta"], state["budget"]

    def epsilon(precision: float) -> float:
        return epsilon_for(precision**-0.5, delta) if precision > 1e-15 else 0.0

    spent = sum(entry["sigma"] ** -2 for entry in state["charges"])
    left = None if budget is None else epsilon(sigma_for(budget, delta) ** -2 - spent)
    return {"epsilon_spent": epsilon(spent), "budget": budget, "epsilon_left": left, "scope": SCOPE}


def _change_budget(state: Json, budget: float, reason: str) -> None:
    state["budget_changes"].append({"time": _now(), "from": state["budget"], "to": budget, "reason": reason})
    state["budget"] = budget


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
