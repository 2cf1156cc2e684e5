"""`run`: pack, embed, fit, sample and evaluate, into one folder with a private and a public side."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vpntk_dist.api import command
from vpntk_dist.api.run import RunResult, RunSettings
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.embedding.embed import embed
from vpntk_dist.evaluation.evaluate import class_indices, evaluate, evaluate_real
from vpntk_dist.evaluation.report import write_report
from vpntk_dist.synthesis.fit import fit
from vpntk_dist.synthesis.sample import sample
from vpntk_dist.workflows import run_folder
from vpntk_dist.workflows.chain import absolute, by_stage, check_options, check_sources, decisive, find_test, is_packed
from vpntk_dist.workflows.packing import pack
from vpntk_dist.workflows.run_folder import MODEL, RELEASE, SCORES, SHARDS, SYNTHETIC, TEST
from vpntk_shards import open_shards

logger = logging.getLogger("vpntk")


@command(RunSettings)
def run(settings: RunSettings) -> RunResult:
    """Go from labelled images to a synthetic set and a report. The same call goes on where it stopped."""
    ranks, out, given = Ranks.join(), Path(settings.out), by_stage(settings.of_steps())
    source, test, test_labels = settings.source, settings.test, settings.test_labels
    ranks.main(lambda: check_sources(source, test, test_labels, given))
    ranks.main(lambda: check_options(given))
    ranks.main(lambda: run_folder.prepare(out))

    def stage(made: str, options: Json, work: Callable[[], object]) -> None:
        if ranks.main(lambda: run_folder.is_due(out, made, decisive(options))):
            if ranks.is_main:
                logger.info("Making %s", out / made)
            work()

    def packed(images: str | Path, made: str, options: Json, **more: Any) -> str | Path:
        if is_packed(images):
            return images
        named = {"source": absolute(images), **options}
        stage(made, named, lambda: ranks.main(lambda: _pack(images, out / made, **options, **more)))
        return out / made

    real: str | Path | None = None if given["pack"]["test_fraction"] is None else out / TEST
    shards = packed(source, SHARDS, given["pack"], test_out=real)
    if real is None and (found := ranks.main(lambda: find_test(source, test, test_labels, shards, given["pack"]))):
        real = packed(found[0], TEST, found[1])
    if real is not None:
        ranks.main(lambda: class_indices(open_shards(shards).manifest.classes, open_shards(real)))

    stage(
        RELEASE, {"source": absolute(source), **given["embed"]}, lambda: embed(shards, out / RELEASE, **given["embed"])
    )
    stage(MODEL, given["fit"], lambda: fit(out / RELEASE, out / MODEL, **given["fit"]))
    stage(SYNTHETIC, given["sample"], lambda: sample(out / MODEL, out / SYNTHETIC, **given["sample"]))
    report = out / "public" / "report.html"
    ranks.main(lambda: write_report(report, out / MODEL, out / SYNTHETIC))
    if real is None:
        if ranks.is_main:
            logger.warning("There are no test images, so nothing is scored. Run again with --test.")
        return RunResult(public=str(out / "public"), report=str(report))

    named = {"test": test and absolute(test), **given["evaluate"]}
    stage(SCORES, named, lambda: ranks.main(lambda: _score(out, shards, real, given["evaluate"])))
    scores = ranks.main(lambda: read_json(out / SCORES, "score file", ["synthetic", "real"]))
    report = out / "private" / "report.html"
    ranks.main(lambda: write_report(report, out / MODEL, out / SYNTHETIC, scores))
    places = {"public": str(out / "public"), "report": str(report)}
    return RunResult(scores["synthetic"], real_accuracy=scores["real"]["accuracy"], **places)


def _pack(source: str | Path, out: Path, **options: Any) -> None:
    report = pack(source, out, **options)
    write_json(Path(f"{out}-report.json"), "pack report", report)
    if findings := [f"{len(report[key])} {key}" for key in ("unreadable", "skipped", "duplicates") if report[key]]:
        logger.warning("Private: %s. See %s-report.json.", ", ".join(findings), out)


def _score(out: Path, shards: str | Path, real: str | Path, options: Json) -> None:
    scores = {
        "synthetic": evaluate(out / SYNTHETIC, test=real, **options),
        "real": evaluate_real(shards, out / SYNTHETIC, test=real, **options),
    }
    write_json(out / SCORES, "score file", scores)
