"""Running a grid's cells. Nothing is charged until all of them fit the budget, and have been tried on made-up data."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from vpntk_dist.commands.grids.cell import Cell
from vpntk_dist.commands.grids.pages import write_public_readme
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.privacy.custody import checked_guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.unfinished import paid_jobs

logger = logging.getLogger("vpntk")
#: A budget that is proposed is rounded up to a multiple of 1 over this.
_PRECISION = 100


def admit(cells: Sequence[Cell]) -> list[Cell]:
    """Refuse now whatever would stop a later cell. Returns one cell for each charge that is still to come."""
    ranks = cells[0].chain.ranks
    due = _due(cells)
    names = ranks.main(lambda: [cell.name for cell in _afforded(due)])
    for cell in {_kind(cell): cell for cell in due}.values():
        cell.rehearse()
    return list({cell.name: cell for cell in due if cell.name in names}.values())


def run_cells(cells: Sequence[Cell], report: Callable[[], object]) -> None:
    """Make and score the cells that are not done. Rank 0 calls `report` after each."""
    due = _due(cells)
    for number, cell in enumerate(due, 1):
        ranks = cell.chain.ranks
        public = cell.chain.inputs.out / "public"
        logger.info("Running %d of %d.", number, len(due))
        try:
            cell.make()
        finally:  # The public side states its total at every moment at which it could be handed over.
            if ranks.is_main and public.exists():
                write_public_readme(public)
        ranks.main(cell.finish)
        ranks.main(report)


def _due(cells: Sequence[Cell]) -> list[Cell]:
    done = cells[0].chain.ranks.main(lambda: [cell.is_done() for cell in cells])
    return [cell for cell, is_done in zip(cells, done, strict=True) if not is_done]


def _kind(cell: Cell) -> object:
    """Other values of the numbers that are left out have passed their checks, and run the same code."""
    steps = cell.chain.steps
    fit = replace(steps.fit, steps=None, lr=None, kappa=None, alpha=None)
    options = (replace(steps.embed, epsilon=1), fit, steps.sample, steps.evaluate)
    return cell.method, steps.pack, *(replace(step, seed=0) for step in options)


def _afforded(due: Sequence[Cell]) -> list[Cell]:
    ledgers: dict[Path, Ledger] = {}
    unpaid: dict[Path, list[Cell]] = {}
    for cell in {cell.name: cell for cell in due if not cell.is_paid()}.values():
        checked_guarantee(cell.shards, cell.chain.steps.embed)
        ledger = cell.ledger()
        ledgers[ledger.path] = ledger
        unpaid.setdefault(ledger.path, []).append(cell)
    for path, cells in unpaid.items():
        if paid_jobs(cells[0].shards, path):  # An interrupted release, which is the first that is still to be made.
            del cells[0]
        for cell in cells:
            PRESETS.require_offered(cell.chain.steps.embed.preset)
        if cells:
            _require_budget(ledgers[path], cells)
    return [cell for cells in unpaid.values() for cell in cells]


def _require_budget(ledger: Ledger, cells: Sequence[Cell]) -> None:
    if len({(cell.chain.steps.embed.unit or "image", cell.chain.steps.embed.adjacency) for cell in cells}) > 1:
        raise UserError("A ledger counts with one unit and one adjacency, and these runs have several. Run them apart.")
    options = cells[0].chain.steps.embed
    spends = [spend for cell in cells for spend in cell.spends]
    preview = ledger.preview(options.guarantee(), options.budget, spends)
    change = f"the total in {ledger.path} from ε = {preview['epsilon_spent']:.4g} to {preview['epsilon_after']:.4g}"
    if len(cells) > 1 and not preview["budget_is_set"] and not preview["epsilon_spent"]:
        enough = math.ceil(preview["epsilon_after"] * _PRECISION) / _PRECISION
        raise UserError(
            f"These {len(cells)} releases come from the same images, so their costs add up: they would bring {change}. "
            f"Allow that with --budget {enough}, or ask for fewer."
        )
    ledger.admit(options.guarantee(), spends, options.budget)
    logger.info("%d new releases will bring %s.", len(cells), change)
