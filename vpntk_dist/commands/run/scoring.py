"""A run's scores on real test images: the exact ones, which are private, and noisy counts, which may be published."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands.evaluate import Evaluation
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, EvaluateSettings
from vpntk_dist.commands.run.chain import COUNTS, RELEASE, SCORES, STATE, SYNTHETIC, Chain
from vpntk_dist.commands.run.handover import total_of
from vpntk_dist.commands.run.inputs import absolute
from vpntk_dist.commands.run.settings import RunSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.evaluation.evidence import gather_evidence
from vpntk_dist.evaluation.judges import Predictions, classifier_predictions, unseen_model
from vpntk_dist.evaluation.metrics import of_noisy_counts
from vpntk_dist.evaluation.report import TEST_COUNTS_KIND
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.counts import counts_ledger, release_counts
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards, source_state

logger = logging.getLogger("vpntk")
_KIND = "score file"
#: The most images of each set on which the further judges are trained.
FURTHER_IMAGES = 2000


class Scoring:
    """Every rank makes the same calls. Nothing is trained or predicted twice."""

    def __init__(
        self, chain: Chain, settings: RunSettings, shards: str | Path, test: str | Path, stack: ExitStack
    ) -> None:
        self.chain = chain
        self.ranks = chain.ranks
        self.settings = settings
        self.judging = EvaluateSettings(
            chain.place(SYNTHETIC), test=test, train=shards, **chain.steps.evaluate.keywords()
        )
        self.release = self.ranks.each(lambda: Release.load(chain.place(RELEASE)))
        self._stack = stack

    def private_scores(self) -> Json:
        """Each part is saved once it is measured, and a rerun adds those that are missing."""
        file = self.chain.place(SCORES)
        self.chain.step(SCORES, self._made_with(), lambda: self._save(self._main_scores()))
        scores = self.ranks.main(lambda: read_json(file, _KIND, ["synthetic", "real"]))
        parts: dict[str, Callable[[], Json | None]] = {
            judge: partial(self._further_judge, judge) for judge in self._further_judges()
        }
        if has_classifier(self.release.recipe):
            parts["classifier"] = lambda: self._evaluation.measures(self._classified)
        parts["evidence"] = lambda: self.ranks.main(self._evidence)
        for name, measure in parts.items():
            if name not in scores and (found := measure()):
                scores[name] = found
                self._save(scores)
        return scores

    def publish(self, guarantee: Guarantee) -> None:
        """Charge the test images' ledger for noisy confusion counts, unless they were published before."""
        self.chain.step(
            COUNTS, self._made_with() | {"publish_scores": guarantee.epsilon}, lambda: self._count(guarantee)
        )

    def _count(self, guarantee: Guarantee) -> None:
        judged = {"synthetic": self._evaluation.predictions}
        if has_classifier(self.release.recipe):
            judged["classifier"] = self._classified
        self.ranks.main(lambda: self._write_counts(judged, guarantee))

    def _write_counts(self, judged: dict[str, Predictions], guarantee: Guarantee) -> None:
        test = self._evaluation.test
        classes = self.release.classes
        labelled = [_in_stored_order(found, classes, test.manifest.count) for found in judged.values()]
        noisy = release_counts(test, labelled, len(classes), guarantee)
        tables = dict(zip(judged, torch.from_numpy(noisy.tables), strict=True))
        published = {
            **asdict(guarantee),
            "noise_std": noisy.noise_std,
            "classes": list(classes),
            "judge": self._evaluation.about_judge,
            "confusion": {name: table.tolist() for name, table in tables.items()},
            "scores": {name: of_noisy_counts(table, noisy.noise_std, classes) for name, table in tables.items()},
            "record": noisy.record,
        }
        write_json(self.chain.place(COUNTS), TEST_COUNTS_KIND, published)

    def _made_with(self) -> Json:
        given = self.chain.inputs.test
        state = self.ranks.main(lambda: source_state(self.judging.test))
        return {"test": given and absolute(given), STATE: state} | self.chain.steps.evaluate.decisive()

    def _save(self, scores: Json) -> None:
        self.ranks.main(lambda: write_json(self.chain.place(SCORES), _KIND, scores))

    def _main_scores(self) -> Json:
        return {"synthetic": self._evaluation.of_synthetic(), "real": self._evaluation.of_real()}

    @cached_property
    def _evaluation(self) -> Evaluation:
        return Evaluation(self.judging, self.ranks, self._stack)

    @cached_property
    def _classified(self) -> Predictions:
        classifier = Classifier.from_release(self.release, self.chain.steps.fit.extractor)
        return classifier_predictions(classifier, self.release.classes, self._evaluation.test, self.ranks)

    def _evidence(self) -> Json:
        """Test images stand for outsiders only if chance alone kept them out of the release."""
        steps = self.chain.steps
        return gather_evidence(
            self.chain.place(RELEASE),
            str(self.judging.train),
            None if steps.pack.test_fraction is None else self.judging.test,
            self.judging.synthetic,
            extractor=steps.fit.extractor,
            cache=steps.embed.cache,
            compute=Compute(self.ranks.device, steps.embed.backend, steps.embed.precision),
            brief=True,
        )

    def _further_judges(self) -> list[str]:
        """Images that were made through a pretrained network are meant for one, so by default they meet two."""
        asked = self.settings.also_judge
        if asked is None:
            asked = FROM_PRETRAINED if self.release.recipe.extractor and self.chain.makes_images else ()
        return [judge for judge in FROM_PRETRAINED if judge in asked and judge != self.judging.classifier]

    def _further_judge(self, judge: str) -> Json | None:
        seen = [spec.name for spec in self.release.recipe.extractors]
        extractor = self.settings.judge_extractor or unseen_model(seen)
        if not self.ranks.main(lambda: _is_available(extractor, judge)):
            return None
        most = self.judging.judge_images or FURTHER_IMAGES
        judging = replace(self.judging, classifier=judge, extractor=extractor, judge_images=most, fidelity=0)
        return Evaluation(judging, self.ranks, self._stack).of_synthetic()


def check_publishing(chain: Chain, shards: str | Path, test: str | Path | None, guarantee: Guarantee) -> None:
    """Refuse now what the test images' ledger would refuse after the release was paid for."""
    if test is None:
        raise UserError("--publish-scores needs test images. Give --test or --test-fraction.")
    train = open_shards(shards)
    if len(train.manifest.classes) == 1:
        raise UserError("With one class, every label is right. Leave --publish-scores out.")
    if chain.place(COUNTS).exists():
        return
    ledger = counts_ledger(open_shards(test), guarantee, write=False)
    options = chain.steps.embed
    if chain.place(RELEASE).exists() or ledger.path != find_ledger(train, options, options.guarantee(), False).path:
        return
    both = replace(guarantee, epsilon=total_of([guarantee, options.guarantee()])["epsilon"])
    if not ledger.preview(both, options.budget)["within_budget"]:
        raise UserError(
            f"The training and the test images share the ledger {ledger.path}, and the release and the scores together "
            f"(ε = {both.epsilon:.4g}) pass its budget. Lower --epsilon or --publish-scores."
        )


def _in_stored_order(found: Predictions, classes: Sequence[str], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Every test image's class and the label that it got, among `classes`. Both are −1 for an unreadable one."""
    # A judge that learnt from class folders has the classes in the order of their names.
    indices = torch.tensor([classes.index(name) for name in found.classes])
    truths, labels = torch.full((2, count), -1)
    truths[found.places] = indices[found.labels]
    labels[found.places] = indices[found.scores.argmax(1)]
    return truths.numpy(), labels.numpy()


def _is_available(extractor: str, judge: str) -> bool:
    try:
        find_weights(extractor)
    except UserError:
        logger.warning("%s is not available, so the judge %s is skipped. See --judge-extractor.", extractor, judge)
        return False
    return True
