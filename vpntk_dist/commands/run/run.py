"""`run`: pack, embed, fit, sample and evaluate, into one folder with a private and a public side."""

import logging
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.evaluate import evaluate_real
from vpntk_dist.commands.run import run_folder
from vpntk_dist.commands.run.chain import MODEL, SCORES, STATE, SYNTHETIC, Chain
from vpntk_dist.commands.run.handover import write_run_readme
from vpntk_dist.commands.run.inputs import Inputs, absolute
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.run.settings import RunResult, RunSettings
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import read_json, write_json
from vpntk_dist.evaluation.report import write_report
from vpntk_shards import source_state

logger = logging.getLogger("vpntk")


@command(RunSettings)
def run(settings: RunSettings) -> RunResult:
    """Go from labelled images to a synthetic set and a report. The same call goes on where it stopped.

    `out/public` is safe to hand over as it is. `out/private` holds the shards, the ledger and the scores.
    """
    ranks, out = Ranks.join(), Path(settings.out)
    inputs = Inputs(settings.source, settings.test, settings.test_labels, out)
    chain = Chain(inputs, settings.of_steps(), run_folder.RunFolder(out), ranks)
    ranks.main(chain.check)
    with claimed(out, Path(run_folder.RECORD).name, run_folder.KIND, run_folder.EMPTY, ranks):
        return _run(chain, out)


def _run(chain: Chain, out: Path) -> RunResult:
    ranks, model, synthetic = chain.ranks, chain.place(MODEL), chain.place(SYNTHETIC)
    shards, real = chain.pack()
    chain.rehearse(shards, real)
    chain.synthesise(shards)
    public, report = out / "public", out / "public" / "report.html"
    ranks.main(lambda: write_report(report, model, synthetic))
    ranks.main(lambda: write_run_readme(public))
    if real is None:
        if ranks.is_main:
            logger.warning("There are no test images, so nothing is scored. Run again with --test.")
        return RunResult(public=str(public), report=str(report))

    def score() -> None:
        scores = {"synthetic": chain.score(shards, real)}
        scores["real"] = evaluate_real(shards, synthetic, test=real, **chain.steps.evaluate.keywords())
        write_json(chain.place(SCORES), "score file", scores)

    named = {"test": chain.inputs.test and absolute(chain.inputs.test), STATE: ranks.main(lambda: source_state(real))}
    chain.step(SCORES, named | chain.steps.evaluate.decisive(), lambda: ranks.main(score))
    scores = ranks.main(lambda: read_json(chain.place(SCORES), "score file", ["synthetic", "real"]))
    report = out / "private" / "report.html"
    ranks.main(lambda: write_report(report, model, synthetic, scores))
    return RunResult(
        scores["synthetic"], real_accuracy=scores["real"]["accuracy"], public=str(public), report=str(report)
    )
