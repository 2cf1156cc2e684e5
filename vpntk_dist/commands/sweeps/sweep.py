"""`sweep`: a grid of runs, which share every release that they can."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.run.chain import MODEL, RELEASE, SCORES, SYNTHETIC, Chain
from vpntk_dist.commands.run.handover import total_of, write_sweep_readme
from vpntk_dist.commands.run.inputs import Inputs
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.steps import Steps, beside
from vpntk_dist.commands.sweeps.grid import Cell, Grid, read_grid
from vpntk_dist.commands.sweeps.settings import SweepResult, SweepSettings
from vpntk_dist.commands.sweeps.sweep_folder import KIND, RECORD, SweepFolder
from vpntk_dist.commands.sweeps.tables import summarise, write_tables
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json, write_json

logger = logging.getLogger("vpntk")


@command(SweepSettings)
def sweep(settings: SweepSettings) -> SweepResult:
    """Run every cell of a grid, and write its table into `out/private`. The same call goes on where it stopped.

    Releases that earlier sweeps left in `out` are used again. New images get the ledger `out/private/ledger.json`.
    """
    ranks = Ranks.join()
    file = Path(settings.file)
    out = Path(settings.out)
    grid, cells = ranks.each(lambda: read_grid(file))
    chains = ranks.each(lambda: _chains(settings, grid, cells, ranks))
    # By repeat first, so that an interrupted sweep has a figure in as many cells as it can.
    wanted = [own for cell, own in zip(cells, chains, strict=True) if cell.matches(settings.only)]
    chosen = [own[repeat] for repeat in range(grid.repeats) for own in wanted]
    for own in wanted:
        ranks.main(own[0].check)
    cost = ranks.main(lambda: _cost(chosen))
    if settings.dry_run:
        return SweepResult(cells=len(cells), runs=len(chosen), **cost)
    names = list(dict.fromkeys(name for cell in cells for name in cell.axes))
    stem = out / "private" / file.stem

    def report(plot: bool) -> list[Json]:
        files = [[chain.place(SCORES) for chain in own] for own in chains]
        scores = [[read_json(file, "score file") for file in own if file.exists()] for own in files]
        rows = [summarise(cell, own, names) for cell, own in zip(cells, scores, strict=True)]
        write_tables(stem, grid.title or file.stem, names, rows, plot)
        return rows

    with claimed(out, RECORD, KIND, {}, ranks):
        _prepare(chosen)
        logger.info("%d new releases will cost ε = %.4g together, at δ = %g.", *cost.values())
        for number, chain in enumerate(chosen, 1):
            if not ranks.main(chain.place(SCORES).exists):
                logger.info("Run %d of %d", number, len(chosen))
                _make(chain)
                ranks.main(lambda: report(plot=False))
        total = ranks.main(lambda: write_sweep_readme(out / "public"))
        rows = ranks.main(lambda: report(plot=True))
    files = {"markdown": f"{stem}.md", "csv": f"{stem}.csv", "plot": f"{stem}.png"}
    return SweepResult(
        private="PRIVATE: these scores were measured on real data.", rows=rows, **cost, total=total, **files
    )


def _chains(settings: SweepSettings, grid: Grid, cells: Sequence[Cell], ranks: Ranks) -> list[list[Chain]]:
    """For each cell, a chain for each repeat."""
    file = Path(settings.file)
    out = Path(settings.out)
    source = settings.source or (grid.source and beside(file, grid.source))
    if not source:
        raise UserError(f"{file} names no images. Give them with --source.")
    if not any(cell.matches(settings.only) for cell in cells):
        raise UserError(f"No cell of {file} matches --only {','.join(settings.only)}. Write it as OPTION=VALUE.")
    inputs = Inputs(source, settings.test or (grid.test and beside(file, grid.test)), None, out)
    given = {name: getattr(settings, name) for name in ("ledger", "budget", "fresh_ledger", "cache")}
    flags = {name: value for name, value in given.items() if value is not None}
    steps = [Steps.of({"cache": out / "private" / "cache", **cell.by_step(), **flags}) for cell in cells]
    return [[Chain(inputs, own, SweepFolder(inputs, own, n), ranks) for n in range(grid.repeats)] for own in steps]


def _prepare(chains: Sequence[Chain]) -> None:
    """Pack and rehearse for every cell, before the first of them spends anything."""
    terms = {(c.steps.embed.ledger, c.steps.embed.unit or "image", c.steps.embed.adjacency) for c in chains}
    if len(terms) > len({ledger for ledger, _, _ in terms}):
        raise UserError(
            "A ledger counts with one unit and one adjacency, and these cells have several. Sweep them apart."
        )
    packed = {}
    rehearsed = set()
    for chain in chains:
        steps = chain.steps
        if steps.pack not in packed:
            packed[steps.pack] = chain.pack()
        shards, real = packed[steps.pack]
        if real is None:
            raise UserError("A sweep scores every run, and there are no test images. Give --test, or test_fraction.")
        # Other values of these numbers have passed their checks, and run the same code.
        fit = replace(steps.fit, steps=None, lr=None, kappa=None, alpha=None, seed=0)
        kind = (
            steps.pack,
            replace(steps.embed, epsilon=1, seed=0),
            fit,
            replace(steps.sample, seed=0),
            replace(steps.evaluate, seed=0),
        )
        if kind not in rehearsed and not chain.ranks.main(chain.place(SCORES).exists):
            rehearsed.add(kind)
            chain.rehearse(shards, real)


def _make(chain: Chain) -> None:
    shards, real = chain.pack()
    assert real is not None
    try:
        chain.synthesise(shards)
    finally:
        if chain.ranks.is_main and (public := chain.inputs.out / "public").exists():
            write_sweep_readme(public)

    def score() -> None:
        made_from = {"release": chain.place(RELEASE).name, "model": chain.place(MODEL).name}
        write_json(chain.place(SCORES), "score file", chain.score(shards, real) | made_from)
        shutil.rmtree(chain.place(SYNTHETIC))  # It is large, and `sample` makes it again from the model.

    chain.ranks.main(score)


def _cost(chains: Sequence[Chain]) -> Json:
    """What the releases that do not exist yet add up to."""
    due = {
        chain.folder.keys[RELEASE]: chain.steps.embed.guarantee()
        for chain in chains
        if isinstance(chain.folder, SweepFolder) and not (chain.place(RELEASE).exists() or chain.place(SCORES).exists())
    }
    total = total_of(list(due.values()))
    return {"new_releases": len(due), "their_total_epsilon": total["epsilon"], "at_delta": total["delta"]}
