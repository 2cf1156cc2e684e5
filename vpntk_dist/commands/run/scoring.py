"""A run's scores on real images: the exact ones, which are private, and noisy counts, which may be published."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from vpntk_dist.classifier.linear import open_classifier
from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands.evaluate import Evaluation, choose_judge
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, EvaluateOptions, EvaluateSettings
from vpntk_dist.commands.run.chain import COUNTS, RELEASE, SCORES, STATE, SYNTHETIC, Chain
from vpntk_dist.commands.run.inputs import absolute
from vpntk_dist.commands.run.publishing import publish_counts
from vpntk_dist.commands.run.settings import RunSettings
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.evaluation.evidence import gather_evidence
from vpntk_dist.evaluation.judges import Predictions, classifier_predictions
from vpntk_dist.evaluation.pretrained import find_judge
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import NO_EXTRACTOR, Recipe
from vpntk_dist.release.release import Release
from vpntk_shards import source_state

_KIND = "score file"


class Scoring:
    """Every rank makes the same calls. Each part is saved once it is measured, and a rerun adds the missing ones."""

    def __init__(
        self, chain: Chain, settings: RunSettings, shards: str | Path, test: str | Path | None, stack: ExitStack
    ) -> None:
        self.chain = chain
        self.ranks = chain.ranks
        self.settings = settings
        self.shards = shards
        self.test = test
        self.release = self.ranks.each(lambda: Release.load(chain.place(RELEASE)))
        self.scores: Json = {}
        self._stack = stack

    def judge(self) -> None:
        self.chain.step(SCORES, self._made_with(), self._main_scores)
        self.scores = self.ranks.main(lambda: read_json(self.chain.place(SCORES), _KIND, ["synthetic", "real"]))
        if len(self.release.classes) == 1:
            return
        if has_classifier(self.release.recipe):
            self._add("classifier", lambda: self._evaluation.measures(self._classified))
        further = self.ranks.main(lambda: further_judges(self.chain, self.settings, self.release.recipe))
        for name, options in further.items():
            self._add(name, partial(self._further_scores, options))

    def attack(self) -> None:
        self._add("evidence", lambda: self.ranks.main(self._evidence))

    def publish(self, guarantee: Guarantee) -> None:
        """Charge the test images' ledger for noisy confusion counts, unless they were published before."""
        options = self._made_with() | {"publish_scores": guarantee.epsilon}
        self.chain.step(COUNTS, options, lambda: self._count(guarantee))

    def _count(self, guarantee: Guarantee) -> None:
        evaluation = self._evaluation
        judged = {"synthetic": evaluation.predictions}
        if has_classifier(self.release.recipe):
            judged["classifier"] = self._classified
        self.ranks.main(lambda: publish_counts(self.chain, evaluation.test, judged, evaluation.about_judge, guarantee))

    def _made_with(self) -> Json:
        """The judge's model counts only where it was named. Earlier versions recorded the release's in its place."""
        given = self.chain.inputs.test
        state = self.ranks.main(lambda: source_state(str(self.test)))
        options = self.chain.steps.evaluate.decisive()
        if options["extractor"] in (None, NO_EXTRACTOR):
            del options["extractor"]
        return {"test": given and absolute(given), STATE: state} | options

    def _add(self, name: str, measure: Callable[[], Json]) -> None:
        if name not in self.scores:
            self.scores[name] = measure()
            self._save()

    def _save(self) -> None:
        if self.test:
            self.ranks.main(lambda: write_json(self.chain.place(SCORES), _KIND, self.scores))

    def _main_scores(self) -> None:
        synthetic = self._evaluation.of_synthetic()
        self.scores = {"synthetic": synthetic, "real": synthetic.get("as_many_real") or self._evaluation.of_real()}
        self._save()

    def _further_scores(self, options: EvaluateOptions) -> Json:
        return self._evaluated(options).of_synthetic()

    def _evaluated(self, options: EvaluateOptions) -> Evaluation:
        sets: Json = {"test": str(self.test), "train": self.shards}
        judging = EvaluateSettings(self.chain.place(SYNTHETIC), **sets, **options.keywords())
        return Evaluation(judging, self.ranks, self._stack)

    @cached_property
    def _evaluation(self) -> Evaluation:
        """With one class there is nothing to learn, and the quickest judge will do beside the fidelity measures."""
        options = self.chain.steps.evaluate
        is_idle = len(self.release.classes) == 1 and self.chain.makes_images
        return self._evaluated(replace(options, classifier="linear", extractor=NO_EXTRACTOR) if is_idle else options)

    @cached_property
    def _classified(self) -> Predictions:
        steps = self.chain.steps
        classifier = open_classifier(self.release, steps.fit.extractor, steps.sample.balanced)
        return classifier_predictions(classifier, self.release.classes, self._evaluation.test, self.ranks)

    def _evidence(self) -> Json:
        """Test images stand for outsiders only if chance alone kept them out of the release."""
        steps = self.chain.steps
        return gather_evidence(
            self.chain.place(RELEASE),
            self.shards,
            None if steps.pack.test_fraction is None else self.test,
            self.chain.place(SYNTHETIC),
            extractor=steps.fit.extractor,
            cache=steps.embed.cache,
            compute=Compute(self.ranks.device, steps.embed.backend, steps.embed.precision),
            brief=True,
        )


def further_judges(chain: Chain, settings: RunSettings, recipe: Recipe) -> dict[str, EvaluateOptions]:
    """Images that were made through a pretrained network are meant for one, so by default they meet both kinds."""
    if not chain.makes_images:
        return {}
    main = chain.steps.evaluate
    first, _ = choose_judge(main, recipe.extractors)
    asked = settings.also_judge
    if asked is None:
        asked = FROM_PRETRAINED if recipe.extractors and find_judge(settings.judge_extractor, recipe.extractors) else ()
    further = replace(main, extractor=settings.judge_extractor, fidelity=0)
    return {name: replace(further, classifier=name) for name in FROM_PRETRAINED if name in asked and name != first}
