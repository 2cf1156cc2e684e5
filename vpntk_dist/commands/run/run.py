"""`run`: pack, embed, fit, sample and evaluate, into one folder with a private and a public side."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands import command, run_folder
from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.evaluate import check_judge
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, EvaluateOptions
from vpntk_dist.commands.export import export
from vpntk_dist.commands.inspection import inspect
from vpntk_dist.commands.run.chain import CLASSIFIER, COUNTS, MODEL, RELEASE, SHARDS, SYNTHETIC, TEST, Chain
from vpntk_dist.commands.run.estimate import estimate, in_words, say_time_left
from vpntk_dist.commands.run.handover import write_run_readme
from vpntk_dist.commands.run.inputs import Inputs, is_packed
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.run.publishing import check_publishing
from vpntk_dist.commands.run.rehearsal import prompt_of
from vpntk_dist.commands.run.scoring import Scoring
from vpntk_dist.commands.run.settings import RunResult, RunSettings
from vpntk_dist.common import seeds
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.drawing.card import Custodian, write_card
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.evaluation.overlap import apart
from vpntk_dist.evaluation.report import read_test_counts, write_report
from vpntk_dist.evaluation.verdicts import verdict_on
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.privacy.options import Budgeted
from vpntk_dist.privacy.unfinished import paid_jobs
from vpntk_dist.release.recipe import NO_EXTRACTOR
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards

logger = logging.getLogger("vpntk")
REPORT = "report.html"
CARD = "card.json"
ESTIMATE = "estimate.json"


@command(RunSettings)
def run(settings: RunSettings) -> RunResult:
    """Go from labelled images to a synthetic set and a report. The same call goes on where it stopped.

    `out/public` is safe to hand over as it is. `out/private` holds the shards, the ledger and the scores.
    """
    ranks = Ranks.join()
    out = Path(settings.out)
    with claimed(out, Path(run_folder.RECORD).name, run_folder.KIND, run_folder.EMPTY, ranks):
        inputs = Inputs(settings.source, settings.test, settings.test_labels, out)
        folder = run_folder.RunFolder(out, paid=ranks.main(lambda: _paid(inputs, settings)))
        # A release that was paid for keeps its preset, and a set its count, whatever the defaults are now.
        earlier = ranks.main(lambda: folder.made_with(RELEASE))
        settings = replace(settings, preset=settings.preset or earlier.get("preset", settings.preset))
        chain = Chain(inputs, settings.of_steps(), folder, ranks)
        ranks.main(chain.check)
        ranks.main(lambda: _check_further_judges(chain, settings))
        if not settings.names_a_count:
            count = ranks.main(lambda: folder.made_with(SYNTHETIC).get("count") or _usual_count(chain))
            chain = replace(chain, steps=replace(settings, count=count).of_steps())
        shards, test = chain.pack(apart=settings.publish_scores is not None)
        costs = _prepare(chain, settings, shards, test)
        if settings.dry_run:
            return _forecast(chain, shards, test, costs)
        return _run(chain, settings, shards, test, costs)


def _paid(inputs: Inputs, settings: RunSettings) -> tuple[str, ...]:
    """The outputs that this folder began, and for which a job has paid."""
    folder = run_folder.RunFolder(inputs.out)
    paid = []
    for made, given, side in ((RELEASE, inputs.source, SHARDS), (COUNTS, inputs.test, TEST)):
        shards = given if given and is_packed(given) else folder.place(side)
        if folder.tried_with(made) and is_packed(shards) and paid_jobs(open_shards(shards), settings.ledger):
            paid.append(made)
    return tuple(paid)


def _prepare(chain: Chain, settings: RunSettings, shards: str | Path, test: str | Path | None) -> Json | None:
    """Refuse all that can be known before the charge, and estimate the run. A rerun keeps the first estimate."""
    ranks = chain.ranks
    file = chain.folder.private / ESTIMATE
    if publishing := settings.guarantee_of_scores():
        ranks.main(lambda: check_publishing(chain, shards, test, publishing))
    with chain.rehearsed(shards, test) as made_up:
        if made_up and chain.steps.embed.extractor not in (None, NO_EXTRACTOR):  # The presets' own can be exported.
            ranks.main(lambda: _export(chain, made_up))
        if made_up:
            ranks.main(lambda: write_json(file, "estimate", estimate(chain, settings, shards, test, made_up)))
    costs = ranks.main(lambda: read_json(file, "estimate") if file.exists() else None)
    if costs and made_up and not settings.dry_run:
        logger.info("%s", in_words(costs))
    return costs


def _forecast(chain: Chain, shards: str | Path, test: str | Path | None, costs: Json | None) -> RunResult:
    if chain.ranks.main(lambda: chain.is_paid(shards)):
        return RunResult(summary=[f"The release is paid for. Without --dry-run, {chain.inputs.out} goes on with it."])
    assert costs is not None
    found = embed(shards, dry_run=True, **chain.steps.embed.keywords())
    *lines, _ = found["summary"]  # Its last line has the time of `embed` alone.
    tested = chain.ranks.main(lambda: open_shards(test).manifest.count if test else 0)
    lines.append(f"It draws {chain.steps.sample.count:,} samples, and tests them on {tested:,} real images.")
    whole = {"estimated_seconds": sum(costs["seconds"].values()), "estimated_bytes": costs["bytes"]}
    return RunResult(found, **whole, seconds=costs["seconds"], summary=[*lines, in_words(costs)])


def _run(
    chain: Chain, settings: RunSettings, shards: str | Path, test: str | Path | None, costs: Json | None
) -> RunResult:
    ranks = chain.ranks
    public = chain.inputs.out / "public"
    chain.release(shards)
    say_time_left(costs, "fit")
    chain.fit()
    say_time_left(costs, "sample")
    # So that a recipient who draws more, with whichever seed, gets new images.
    chain.sample(seed=seeds.derive("hand-over", chain.steps.sample.seed))
    ranks.main(lambda: _hand_over_classifier(chain))
    ranks.main(lambda: _write_pages(chain))
    with ExitStack() as stack:
        scoring = Scoring(chain, settings, shards, test, stack)
        if publishing := settings.guarantee_of_scores():
            scoring.publish(publishing)
            ranks.main(lambda: _write_pages(chain))
        logger.info("%s is complete. What follows is for the private report, and changes nothing in it.", public)
        if test:
            say_time_left(costs, "judges")
            scoring.judge()
        say_time_left(costs, "attacks")
        scoring.attack()
    return RunResult(ranks.main(lambda: _report(chain, shards, scoring.release.guarantee, scoring.scores)))


def _report(chain: Chain, shards: str | Path, guarantee: Guarantee, scores: Json) -> Json:
    """Write the private report, and return the run's result."""
    train = open_shards(shards)
    totals = find_ledger(train, Budgeted(ledger=chain.steps.embed.ledger), guarantee, write=False).totals()
    verdict = verdict_on(guarantee, train, totals, scores, chain.steps.sample.balanced)
    public = chain.inputs.out / "public"
    report = chain.folder.private / REPORT
    write_report(report, chain.place(MODEL), chain.place(SYNTHETIC), _counts(chain), scores, verdict)
    return apart(scores.get("synthetic", {})) | {
        **{f"{name}_accuracy": apart(scores.get(name, {})).get("accuracy") for name in ("real", "classifier")},
        "verdict": verdict.overall,
        "verdicts": {topic: line._asdict() for topic, line in verdict.lines.items()},
        "summary": [*verdict.summary(), f"The private report: {report}", f"The folder for the recipient: {public}"],
        "public": str(public),
        "report": str(report),
    }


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


def _hand_over_classifier(chain: Chain) -> None:
    """Only a release whose export was never rehearsed can fail here, and the rest of its hand-over stays whole."""
    if chain.folder.is_due(CLASSIFIER, {"balanced": chain.steps.sample.balanced}):
        try:
            _export(chain, chain.inputs.out / "public")
        except UserError as error:
            logger.warning("The classifier is not handed over. %s", error)


def _export(chain: Chain, folder: Path) -> None:
    release = Release.load(folder / RELEASE)
    steps = chain.steps
    if has_classifier(release.recipe) and len(release.classes) > 1:
        export(folder / RELEASE, folder / CLASSIFIER, extractor=steps.fit.extractor, balanced=steps.sample.balanced)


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
    write_report(public / REPORT, chain.place(MODEL), synthetic, _counts(chain))
    write_run_readme(public, custodian, chain.steps.evaluate)


def _counts(chain: Chain) -> Json | None:
    return read_test_counts(chain.place(COUNTS)) if chain.place(COUNTS).exists() else None
