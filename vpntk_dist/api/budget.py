from pathlib import Path

from vpntk_dist.api import Command, Result
from vpntk_dist.common.options import option


class BudgetSettings(Command):
    """Raise a ledger's budget, on the record."""

    function = "vpntk_dist.workflows.inspection:budget"
    ledger: str | Path = option("LEDGER", "the ledger's file", kw_only=False, form="argument")
    raise_to: float = option("EPSILON", "the new budget")
    reason: str = option("TEXT", "kept in the ledger")


class BudgetResult(Result):
    budget: float
    epsilon_spent: float
    epsilon_left: float


PLUGIN = BudgetSettings
