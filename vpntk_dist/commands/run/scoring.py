"""A run's scores on real test images. They are private."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from vpntk_dist.commands.evaluate import Evaluation
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, EvaluateSettings
from vpntk_dist.commands.run.chain import RELEASE, SCORES, STATE, SYNTHETIC, Chain
from vpntk_dist.commands.run.inputs import absolute
from vpntk_dist.commands.run.settings import RunSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.evaluation.judges import PRETRAINED, Predictions, classifier_predictions
from vpntk_dist.methods.classifier.model import Classifier
from vpntk_dist.methods.classifier.rounds import has_classifier
from vpntk_dist.release.release import Release
from vpntk_shards import source_state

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
        for name, measure in parts.items():
            if name not in scores and (found := measure()):
                scores[name] = found
                self._save(scores)
        return scores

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

    def _further_judges(self) -> list[str]:
        """Images that were made through a pretrained network are meant for one, so by default they meet two."""
        asked = self.settings.also_judge
        if asked is None:
            asked = FROM_PRETRAINED if self.release.recipe.extractor and self.chain.makes_images else ()
        return [judge for judge in FROM_PRETRAINED if judge in asked and judge != self.judging.classifier]

    def _further_judge(self, judge: str) -> Json | None:
        extractor = self.settings.judge_extractor or PRETRAINED
        if not self.ranks.main(lambda: _is_available(extractor, judge)):
            return None
        most = self.judging.judge_images or FURTHER_IMAGES
        judging = replace(self.judging, classifier=judge, extractor=extractor, judge_images=most, fidelity=0)
        return Evaluation(judging, self.ranks, self._stack).of_synthetic()


def _is_available(extractor: str, judge: str) -> bool:
    try:
        find_weights(extractor)
    except UserError:
        logger.warning("%s is not available, so the judge %s is skipped. See --judge-extractor.", extractor, judge)
        return False
    return True
