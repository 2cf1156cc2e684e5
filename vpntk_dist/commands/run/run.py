"""`run`: pack, embed, fit, sample and evaluate, into one folder with a private and a public side."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, EvaluateOptions
from vpntk_dist.commands.run import run_folder
from vpntk_dist.commands.run.chain import MODEL, SYNTHETIC, Chain
from vpntk_dist.commands.run.handover import write_run_readme
from vpntk_dist.commands.run.inputs import Inputs
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.run.rehearsal import check_judge, prompt_of
from vpntk_dist.commands.run.scoring import Scoring
from vpntk_dist.commands.run.settings import RunResult, RunSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.presets import load_preset
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.evaluation.report import write_report

logger = logging.getLogger("vpntk")
REPORT = "report.html"


@command(RunSettings)
def run(settings: RunSettings) -> RunResult:
    """Go from labelled images to a synthetic set and a report. The same call goes on where it stopped.

    `out/public` is safe to hand over as it is. `out/private` holds the shards, the ledger and the scores.
    """
    ranks = Ranks.join()
    out = Path(settings.out)
    inputs = Inputs(settings.source, settings.test, settings.test_labels, out)
    folder = run_folder.RunFolder(out)
    chain = Chain(inputs, settings.of_steps(), folder, ranks)
    ranks.main(chain.check)
    ranks.main(lambda: _check_further_judges(chain, settings))
    with claimed(out, Path(run_folder.RECORD).name, run_folder.KIND, run_folder.EMPTY, ranks):
        if not settings.names_a_count:
            count = ranks.main(lambda: folder.made_with(SYNTHETIC).get("count") or _usual_count(chain))
            chain = replace(chain, steps=replace(settings, count=count).of_steps())
        return _run(chain, settings)


def _run(chain: Chain, settings: RunSettings) -> RunResult:
    ranks = chain.ranks
    public = chain.inputs.out / "public"
    shards, test = chain.pack()
    chain.rehearse(shards, test)
    chain.synthesise(shards)
    ranks.main(lambda: _write_public_pages(chain))
    if test is None:
        logger.warning("There are no test images, so nothing is scored. Run again with --test.")
        return RunResult(public=str(public), report=str(public / REPORT))
    with ExitStack() as stack:
        scores = Scoring(chain, settings, shards, test, stack).private_scores()
    report = chain.folder.private / REPORT
    ranks.main(lambda: write_report(report, chain.place(MODEL), chain.place(SYNTHETIC), scores))
    return RunResult(
        scores["synthetic"],
        real_accuracy=scores["real"]["accuracy"],
        classifier_accuracy=scores.get("classifier", {}).get("accuracy"),
        public=str(public),
        report=str(report),
    )


def _usual_count(chain: Chain) -> int:
    """It depends on the prompt, the size and the kind of device, and never on the private count."""
    device = chain.ranks.device
    size = chain.steps.embed.size or load_preset(chain.steps.embed.preset).size
    count = load_prompt(prompt_of(chain.steps)).usual_count(device, size)
    kind = "GPU" if device.type == "cuda" else "CPU"
    logger.info(
        "This run makes %s samples, which suits a %s at %d px. --count sets another number.", f"{count:,}", kind, size
    )
    return count


def _check_further_judges(chain: Chain, settings: RunSettings) -> None:
    """Those that were asked for, or whose model was named, must not fail after the charge."""
    asked = FROM_PRETRAINED if settings.also_judge is None and settings.judge_extractor else settings.also_judge or ()
    for judge in set(asked) - {"none"}:
        if not chain.makes_images:
            raise UserError("This preset yields feature vectors. Leave --also-judge and --judge-extractor out.")
        check_judge(EvaluateOptions(classifier=judge, extractor=settings.judge_extractor))


def _write_public_pages(chain: Chain) -> None:
    public = chain.inputs.out / "public"
    write_report(public / REPORT, chain.place(MODEL), chain.place(SYNTHETIC))
    write_run_readme(public)
