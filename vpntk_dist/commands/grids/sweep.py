"""`sweep`: a grid of runs from a TOML file, which share every release that they can."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from vpntk_dist.commands import command
from vpntk_dist.commands.grids import sweep_folder, tables
from vpntk_dist.commands.grids.cell import SCORE_FILE, Cell, packed, with_usual_count
from vpntk_dist.commands.grids.pages import published, together
from vpntk_dist.commands.grids.runner import admit, run_cells
from vpntk_dist.commands.grids.sweep_file import Grid, Point, read_grid
from vpntk_dist.commands.grids.sweep_folder import SweepFolder
from vpntk_dist.commands.grids.sweep_settings import SweepResult, SweepSettings
from vpntk_dist.commands.run.chain import MODEL, RELEASE, SCORES, Chain
from vpntk_dist.commands.run.inputs import Inputs
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.steps import Steps, beside
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json
from vpntk_dist.privacy.accountant import Spend
from vpntk_dist.privacy.options import Budgeted

_NOT_RUN = "not run"
_NOTE = "Private: measured on real test images, and outside the guarantee. Accuracy in percent, mean ± deviation."


class SweepCell(Cell):
    def scores(self) -> Json:
        return super().scores() | {made: self.chain.place(made).name for made in (RELEASE, MODEL)}

    def finish(self) -> None:
        super().finish()
        shutil.rmtree(self.output)  # It is large, and `sample` makes it again from the model.


@command(SweepSettings)
def sweep(settings: SweepSettings) -> SweepResult:
    """Run every cell of a grid, and write its table into `out/private`. The same call goes on where it stopped.

    Releases that earlier sweeps left in `out` are used again. New images get the ledger `out/private/ledger.json`.
    """
    ranks = Ranks.join()
    file = Path(settings.file)
    out = Path(settings.out)
    grid, points = ranks.each(lambda: read_grid(file))
    chains = ranks.each(lambda: [_chains(settings, grid, point, ranks) for point in points])
    wanted = [own for point, own in zip(points, chains, strict=True) if point.matches(settings.only)]
    if not wanted:
        raise UserError(f"No cell of {file} matches --only {','.join(settings.only)}. Write it as OPTION=VALUE.")
    for own in wanted:
        ranks.main(own[0].check)
    # By repeat first, so that an interrupted sweep has a figure in as many rows as it can.
    chosen = [own[repeat] for repeat in range(grid.repeats) for own in wanted]
    cost = ranks.main(lambda: _cost(chosen))
    if settings.dry_run:
        return SweepResult(cells=len(points), runs=len(chosen), **cost)
    title = grid.title or file.stem
    axes = list(dict.fromkeys(name for point in points for name in point.axes))
    stem = out / "private" / file.stem
    files = {"markdown": f"{stem}.md", "csv": f"{stem}.csv", "plot": f"{stem}.png"}

    def report() -> list[Json]:
        rows, lines = zip(*(_row(point, own, axes) for point, own in zip(points, chains, strict=True)), strict=True)
        tables.write_table(Path(files["markdown"]), title, _NOTE, lines)
        tables.write_csv(Path(files["csv"]), rows)
        return list(rows)

    with claimed(out, sweep_folder.RECORD, sweep_folder.KIND, sweep_folder.EMPTY, ranks):
        packings = {chain.steps.pack: chain for chain in chosen}
        images = {options: packed(chain) for options, chain in packings.items()}
        cells = [SweepCell(_release_key(chain), chain, *images[chain.steps.pack]) for chain in chosen]
        admit(cells)
        run_cells(cells, report)
        rows = ranks.main(report)
        ranks.main(lambda: tables.write_plot(Path(files["plot"]), title, axes, rows))
        total = ranks.main(lambda: together(published(out / "public").values()))
    private = "PRIVATE: these scores were measured on real data."
    return SweepResult(private=private, rows=rows, **cost, total=total, **files)


def _chains(settings: SweepSettings, grid: Grid, point: Point, ranks: Ranks) -> list[Chain]:
    """One for each repeat."""
    file = Path(settings.file)
    out = Path(settings.out)
    source = settings.source or (grid.source and beside(file, grid.source))
    if not source:
        raise UserError(f"{file} names no images. Give them with --source.")
    inputs = Inputs(source, settings.test or (grid.test and beside(file, grid.test)), None, out)
    flags = {name: value for name in (*Budgeted.settings(), "cache") if (value := getattr(settings, name))}
    options = {"cache": out / "private" / "cache", **point.by_step(), **flags}
    if sweep_folder.is_older(out):
        steps = sweep_folder.with_older_defaults(options)
    elif options.keys() & {"count", "sample.count"}:
        steps = Steps.of(options)
    else:
        steps = with_usual_count(Steps.of(options), ranks.device)
    return [Chain(inputs, steps, SweepFolder(inputs, steps, repeat), ranks) for repeat in range(grid.repeats)]


def _release_key(chain: Chain) -> str:
    assert isinstance(chain.folder, SweepFolder)
    return chain.folder.keys[RELEASE]


def _cost(chains: Sequence[Chain]) -> Json:
    """What the releases that do not exist yet add up to. It reads no image."""
    due = [chain for chain in chains if not (chain.place(RELEASE).exists() or chain.place(SCORES).exists())]
    guarantees = {_release_key(chain): chain.steps.embed.guarantee() for chain in due}
    total = together([(guarantee, [Spend(guarantee.sigma)]) for guarantee in guarantees.values()])
    return {"new_releases": len(guarantees), "their_total_epsilon": total["epsilon"], "at_delta": total["delta"]}


def _row(point: Point, chains: Sequence[Chain], axes: Sequence[str]) -> tuple[Json, Json]:
    """A point's figures over the repeats that have run: as numbers, and as a line of the table."""
    scores = [read_json(chain.place(SCORES), SCORE_FILE) for chain in chains if chain.place(SCORES).exists()]
    accuracies = [score["accuracy"] for score in scores]
    shared = {name: point.options.get(name) for name in axes}
    shared |= {"trained": tables.judge_of(scores[0]) if scores else _NOT_RUN, "runs": len(scores)}
    numbers = {
        "accuracy": fmean(accuracies) if scores else None,
        "deviation": stdev(accuracies) if len(scores) > 1 else None,
        "published": None if point.published is None else point.published / tables.PERCENT,
    }
    beside_ours = {} if point.published is None else {"published": point.published}
    return shared | numbers, shared | {"accuracy": tables.spread(accuracies)} | beside_ours
