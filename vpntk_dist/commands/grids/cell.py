"""One run of a grid, from packed images to a file of scores."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands.predict import predict
from vpntk_dist.commands.run.chain import RELEASE, SCORES, SYNTHETIC, Chain
from vpntk_dist.commands.run.rehearsal import prompt_of
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, write_json
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.privacy.accountant import Spend
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.release.recipe import NO_EXTRACTOR
from vpntk_dist.release.release import Release
from vpntk_shards import ShardSet, open_shards

SCORE_FILE = "score file"


@dataclass(frozen=True)
class Cell:
    """Every rank calls `rehearse` and `make`. Rank 0 alone calls the rest."""

    #: Cells of one name share their release, and so its charge.
    name: str
    chain: Chain
    shards: ShardSet
    test: ShardSet

    @property
    def method(self) -> str:
        return self.chain.steps.embed.preset

    @property
    def output(self) -> Path:
        return self.chain.place(SYNTHETIC)

    @property
    def spends(self) -> list[Spend]:
        return [Spend(self.chain.steps.embed.guarantee().sigma)]

    def ledger(self, write: bool = False) -> Ledger:
        options = self.chain.steps.embed
        return find_ledger(self.shards, options, options.guarantee(), write, self.chain.folder.ledger)

    def is_paid(self) -> bool:
        return self.chain.place(RELEASE).exists()

    def is_done(self) -> bool:
        return self.chain.place(SCORES).exists()

    def rehearse(self) -> None:
        self.chain.rehearse(self.shards.location, self.test.location)

    def make(self) -> None:
        self.chain.synthesise(self.shards.location)

    def scores(self) -> Json:
        return self.chain.score(self.shards.location, self.test.location)

    def finish(self) -> None:
        write_json(self.chain.place(SCORES), SCORE_FILE, self.scores())

    def predict_accuracy(self) -> float | None:
        """That of the release's own classifier, if it has one."""
        release = self.chain.place(RELEASE)
        if not has_classifier(Release.load(release).recipe):
            return None
        named = self.chain.steps.fit.extractor
        extractor = None if named == NO_EXTRACTOR else named
        with tempfile.TemporaryDirectory(dir=self.chain.folder.private) as scratch:
            return predict(release, self.test.location, Path(scratch) / "labels.csv", extractor=extractor).accuracy


def packed(chain: Chain) -> tuple[ShardSet, ShardSet]:
    """The training images and the test images."""
    shards, test = chain.pack()
    if test is None:
        raise UserError("Scoring the runs needs test images. Give --test, or split some off with --test-fraction.")
    return open_shards(shards), open_shards(test)


def with_usual_count(steps: Steps, device: torch.device) -> Steps:
    """With as many samples as suit the prompt and the device."""
    size = steps.embed.size or load_preset(steps.embed.preset).size
    count = load_prompt(prompt_of(steps)).usual_count(device, size)
    return replace(steps, sample=replace(steps.sample, count=count))
