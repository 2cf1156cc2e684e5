"""The settings and the results of `inspect` and `budget`."""

from pathlib import Path

from vpntk_dist.commands import Command, Result
from vpntk_dist.common.options import option


class InspectSettings(Command):
    """Describe shards, a release, a model, a synthetic set, a run or a ledger."""

    function = "vpntk_dist.commands.inspection:inspect"
    path: str | Path = option("PATH", "a folder, a ledger's file, or the URL of shards", kw_only=False, form="argument")


class Description(Result):
    """The other keys are those of the file that is described."""

    kind: str
    format_version: int


class BudgetSettings(Command):
    """Raise a ledger's budget, on the record."""

    function = "vpntk_dist.commands.inspection:budget"
    ledger: str | Path = option("LEDGER", "the ledger's file", kw_only=False, form="argument")
    raise_to: float = option("EPSILON", "the new budget")
    reason: str = option("TEXT", "kept in the ledger")


class BudgetResult(Result):
    budget: float
    epsilon_spent: float
    epsilon_left: float
