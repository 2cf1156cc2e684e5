"""`run`: pack, embed, fit, sample and evaluate, into one folder with a private and a public side."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands import command, run_folder
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, EvaluateOptions
from vpntk_dist.commands.export import export
from vpntk_dist.commands.inspection import inspect
from vpntk_dist.commands.run.chain import CLASSIFIER, COUNTS, MODEL, RELEASE, SYNTHETIC, Chain
from vpntk_dist.commands.run.handover import write_run_readme
from vpntk_dist.commands.run.inputs import Inputs, is_packed
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.run.rehearsal import check_judge, prompt_of
from vpntk_dist.commands.run.scoring import Scoring, check_publishing
from vpntk_dist.commands.run.settings import RunResult, RunSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.drawing.card import Custodian, write_card
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.evaluation.report import read_test_counts, write_report
from vpntk_dist.release.release import Release

logger = logging.getLogger("vpntk")
REPORT = "report.html"
CARD = "card.json"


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
    publishing = settings.guarantee_of_scores()
    shards, test = chain.pack()
    chain.rehearse(shards, test)
    if publishing:
        ranks.main(lambda: check_publishing(chain, shards, test, publishing))
    chain.synthesise(shards)
    ranks.main(lambda: _export(chain))
    ranks.main(lambda: _write_pages(chain))
    public = chain.inputs.out / "public"
    if test is None:
        logger.warning("There are no test images, so nothing is scored. Run again with --test.")
        return RunResult(public=str(public), report=str(public / REPORT))
    with ExitStack() as stack:
        scoring = Scoring(chain, settings, shards, test, stack)
        scores = scoring.private_scores()
        if publishing:
            scoring.publish(publishing)
            ranks.main(lambda: _write_pages(chain))
    report = chain.folder.private / REPORT
    ranks.main(lambda: write_report(report, chain.place(MODEL), chain.place(SYNTHETIC), scores, _counts(chain)))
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


def _export(chain: Chain) -> None:
    """An extractor that PyTorch cannot export leaves the rest of the hand-over whole."""
    if chain.place(CLASSIFIER).exists():
        return
    release = Release.load(chain.place(RELEASE))
    if has_classifier(release.recipe) and len(release.classes) > 1:
        logger.info("Making %s", chain.place(CLASSIFIER))
        try:
            export(chain.place(RELEASE), chain.place(CLASSIFIER), extractor=chain.steps.fit.extractor)
        except UserError as error:
            logger.warning("The classifier is not handed over. %s", error)


def _write_pages(chain: Chain) -> None:
    """The public README, report and card. The custodian's words are kept until a rerun gives others."""
    public = chain.inputs.out / "public"
    synthetic = chain.place(SYNTHETIC)
    file = chain.folder.private / CARD
    kept = read_json(file, "card", Custodian._fields) if file.exists() else {}
    given = chain.steps.sample.custodian()
    custodian = Custodian(**{name: kept.get(name) if text is None else text for name, text in given.items()})
    write_json(file, "card", custodian._asdict())
    if chain.makes_images:
        found = inspect(synthetic)
        write_card(synthetic, found["release"], found["count"], is_packed(synthetic), custodian)
    write_report(public / REPORT, chain.place(MODEL), synthetic, counts=_counts(chain))
    write_run_readme(public, custodian)


def _counts(chain: Chain) -> Json | None:
    return read_test_counts(chain.place(COUNTS)) if chain.place(COUNTS).exists() else None
