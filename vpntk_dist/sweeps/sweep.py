"""`sweep`: a grid of runs. Each output is named by what decides it, so cells, reruns and other files share it."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vpntk_dist.api._steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, digest, read_json, require_new, write_json
from vpntk_dist.embedding.embed import embed
from vpntk_dist.embedding.presets import load_preset
from vpntk_dist.evaluation.evaluate import evaluate
from vpntk_dist.privacy.calibration import Guarantee, epsilon_for
from vpntk_dist.sweeps.grid import read_grid
from vpntk_dist.sweeps.tables import summarise, write_tables
from vpntk_dist.synthesis.fit import fit
from vpntk_dist.synthesis.prompts import load_prompt
from vpntk_dist.synthesis.sample import sample
from vpntk_dist.workflows.chain import absolute, by_stage, check_options, check_sources, decisive, find_test, is_packed
from vpntk_dist.workflows.packing import pack

logger = logging.getLogger("vpntk")
_RECORD = "private/sweep.json"


def sweep(
    file: str | Path,
    out: str | Path | None = None,
    *,
    source: str | Path | None = None,
    test: str | Path | None = None,
    only: Sequence[str] = (),
    ledger: str | Path | None = None,
    budget: float | None = None,
    cache: str | Path | None = None,
    dry_run: bool = False,
) -> Json:
    """Run every cell of a grid, and write its table into `out/private`. The same call goes on where it stopped.

    Args:
        file: The grid, as TOML.
        out: A new folder, or that of earlier sweeps, whose releases are then reused. The default is `sweep`.
        source, test: As for `run`, in place of those that the file names.
        only: Conditions such as `size=64`. Other cells are left for later.
        ledger: What every release is charged to. The default is that of packed shards, or `out/private/ledger.json`.
        budget, cache: As for `embed`.
        dry_run: Count the releases that are still to be made and their total cost, and do nothing.
    """
    ranks, file, out = Ranks.join(), Path(file), Path(out or "sweep")
    grid, cells = ranks.each(lambda: read_grid(file, (pack, embed, fit, sample, evaluate)))
    source, test = source or _beside(file, grid.source), test or _beside(file, grid.test)
    overrides = {"ledger": ledger, "budget": budget, "cache": cache}

    def plan() -> list[list[_Run]]:
        if source is None:
            raise UserError(f"{file} names no images. Give them with --source.")
        if not any(cell.matches(only) for cell in cells):
            raise UserError(f"No cell of {file} matches --only {','.join(only)}. Write it as OPTION=VALUE.")
        runs = []
        for cell in cells:
            options = {"count": 20_000, **cell.options, **{k: v for k, v in overrides.items() if v is not None}}
            stages = by_stage(Steps.of({"cache": out / "private" / "cache"} | options))
            if not is_packed(source):
                stages["embed"]["ledger"] = stages["embed"]["ledger"] or out / "private" / "ledger.json"
            check_sources(source, test, None, stages)
            if cell.matches(only):
                check_options(stages)
            runs.append([_Run(out, source, test, stages, repeat) for repeat in range(grid.repeats)])
        return runs

    runs = ranks.main(plan)
    # By repeat first, so that an interrupted sweep has a figure in as many cells as it can.
    chosen = [own[n] for n in range(grid.repeats) for cell, own in zip(cells, runs, strict=True) if cell.matches(only)]
    cost = ranks.main(lambda: _cost(chosen))
    if dry_run:
        return {"cells": len(cells), "runs": len(chosen), **cost}
    names, stem = list(dict.fromkeys(name for cell in cells for name in cell.axes)), out / "private" / file.stem

    def report(plot: bool) -> list[Json]:
        scores = [[read_json(run.scores, "score file") for run in own if run.scores.exists()] for own in runs]
        rows = [summarise(cell, own, names) for cell, own in zip(cells, scores, strict=True)]
        write_tables(stem, grid.title or file.stem, names, rows, plot)
        return rows

    ranks.main(lambda: _prepare(out))
    for number, run in enumerate(chosen, 1):
        if not ranks.main(run.scores.exists):
            logger.info("Run %d of %d", number, len(chosen))
            run.make(ranks)
            ranks.main(lambda: report(plot=False))
    files = {"markdown": f"{stem}.md", "csv": f"{stem}.csv", "plot": f"{stem}.png"}
    label = "PRIVATE: these scores were measured on real data."
    return {"private": label, "rows": ranks.main(lambda: report(plot=True)), **cost, **files}


@dataclass(frozen=True)
class _Run:
    out: Path
    source: str | Path
    test: str | Path | None
    stages: dict[str, Json]
    repeat: int

    @cached_property
    def _keys(self) -> dict[str, str]:
        """Each stage's name covers those before it. A default and the same value spelt out give one name."""
        stages, keys, key = self.stages, {}, absolute(self.source)
        preset = load_preset(stages["embed"]["preset"])
        defaults = {"size": preset.size, **vars(load_prompt(stages["fit"]["prompt"] or preset.prompt).defaults)}
        more = {"embed": self.repeat, "evaluate": self.test and absolute(self.test)}
        for stage, options in stages.items():
            given = {k: defaults.get(k) if v is None else v for k, v in decisive(options).items() if k != "ledger"}
            key = keys[stage] = digest([key, {k: str(v) for k, v in given.items()}, more.get(stage)])[:16]
        return keys

    @property
    def release(self) -> Path:
        return self.out / "public" / f"release-{self._keys['embed']}"

    @property
    def scores(self) -> Path:
        return self.out / "private" / "scores" / f"{self._keys['evaluate']}.json"

    def make(self, ranks: Ranks) -> None:
        shards, real = ranks.main(self._packed)
        model = self.out / "public" / f"model-{self._keys['fit']}"
        synthetic = self.out / "public" / f"synthetic-{self._keys['sample']}"
        if not ranks.main(self.release.exists):
            embed(shards, self.release, **self.stages["embed"])
        if not ranks.main(model.exists):
            fit(self.release, model, **self.stages["fit"])
        if not ranks.main(synthetic.exists):
            sample(model, synthetic, **self.stages["sample"])

        def score() -> None:
            scores = evaluate(synthetic, test=real, **self.stages["evaluate"])
            write_json(self.scores, "score file", {**scores, "release": self.release.name, "model": model.name})
            shutil.rmtree(synthetic)  # It is large, and `sample` makes it again from the model.

        ranks.main(score)

    def _packed(self) -> tuple[str | Path, str | Path]:
        def packed(images: str | Path, name: str, options: Json) -> str | Path:
            if is_packed(images):
                return images
            if not (folder := self.out / "private" / name).exists():
                pack(images, folder, **options)
            return folder

        key, packing = self._keys["pack"], self.stages["pack"] | {"ledger": self.stages["embed"]["ledger"]}
        split = None if packing["test_fraction"] is None else self.out / "private" / f"test-{key}"
        shards = packed(self.source, f"shards-{key}", packing | {"test_out": split})
        if split is not None:
            return shards, split
        if (found := find_test(self.source, self.test, None, shards, packing)) is None:
            raise UserError("A sweep scores every run, and there are no test images. Give --test, or test_fraction.")
        return shards, packed(found[0], f"test-{digest([key, absolute(found[0])])[:16]}", found[1])


def _cost(runs: Sequence[_Run]) -> Json:
    """What the releases that do not exist yet add up to, at the first one's δ."""
    due = {run.release: run.stages["embed"] for run in runs if not (run.release.exists() or run.scores.exists())}
    guarantees = [Guarantee(options["epsilon"], options["delta"]) for options in due.values()]
    precision = sum(guarantee.sigma**-2 for guarantee in guarantees)
    total = epsilon_for(precision**-0.5, guarantees[0].delta) if due else 0.0
    return {"new_releases": len(due), "their_total_epsilon": total}


def _prepare(out: Path) -> None:
    if not (out / _RECORD).exists():
        require_new(out)
        out.mkdir(parents=True, exist_ok=True)
        (out / "private").mkdir(0o700)
        write_json(out / _RECORD, "sweep record", {})
    read_json(out / _RECORD, "sweep record")
    (out / "private" / "scores").mkdir(exist_ok=True)


def _beside(file: Path, name: str | None) -> str | Path | None:
    return name if name is None or "://" in name else file.parent / Path(name).expanduser()
