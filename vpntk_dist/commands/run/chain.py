"""The five steps from images to scores. `run` and `sweep` differ only in the folder that they give it."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.evaluate import evaluate
from vpntk_dist.commands.fit import check_generator, fit
from vpntk_dist.commands.pack import pack
from vpntk_dist.commands.pack_settings import PackOptions
from vpntk_dist.commands.run.inputs import Inputs, absolute, is_packed
from vpntk_dist.commands.run.rehearsal import check_steps, makes_images, rehearse_steps
from vpntk_dist.commands.sample import sample
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, write_json
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.evaluation.judges import class_indices
from vpntk_dist.privacy.custody import checked_guarantee
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.privacy.unfinished import paid_jobs
from vpntk_shards import has_readable_image, open_shards, source_state

logger = logging.getLogger("vpntk")
#: What the steps make.
SHARDS = "shards"
TEST = "test"
RELEASE = "release"
MODEL = "model"
SYNTHETIC = "synthetic"
SCORES = "scores"
#: What only `run` makes.
CLASSIFIER = "classifier"
COUNTS = "counts"
#: In a step's recorded options, the digest of the files that it read.
STATE = "state"


class Folder(Protocol):
    """Where the outputs go. Only rank 0 calls it."""

    @property
    def private(self) -> Path: ...

    @property
    def ledger(self) -> Path | None:
        """The ledger of images that have none yet, if it is not to lie beside the shards."""

    def place(self, made: str) -> Path: ...

    def is_due(self, made: str, options: Json) -> bool:
        """Whether an output is still to be made. One that exists must have been made with these options."""


@dataclass(frozen=True)
class Chain:
    inputs: Inputs
    steps: Steps
    folder: Folder
    ranks: Ranks

    @property
    def makes_images(self) -> bool:
        return makes_images(self.steps)

    def check(self) -> None:
        """Find the mistakes that need no shards."""
        self.inputs.check(self.steps)
        check_steps(self.steps)

    def pack(self, apart: bool = False) -> tuple[str | Path, str | Path | None]:
        """The training shards, and any test shards, which lack their pictures if `apart`. This spends nothing."""
        ranks = self.ranks
        inputs = self.inputs
        options = self.steps.pack
        real: str | Path | None = None if options.test_fraction is None else self.place(TEST)
        shards = self._packed(inputs.source, SHARDS, options, test_out=real)
        if real is None and (found := ranks.main(lambda: inputs.find_test(shards, options))):
            real = self._packed(found[0], TEST, found[1], without=shards if apart else None)
        if real is not None:
            ranks.main(lambda: _check_test(shards, real))
        return shards, real

    def is_paid(self, shards: str | Path) -> bool:
        return self.place(RELEASE).exists() or bool(paid_jobs(open_shards(shards), self.steps.embed.ledger))

    def rehearse(self, shards: str | Path, real: str | Path | None) -> None:
        with self.rehearsed(shards, real):
            pass

    @contextmanager
    def rehearsed(self, shards: str | Path, real: str | Path | None) -> Iterator[Path | None]:
        """Find all other mistakes that can be known before the charge, by fitting and sampling a made-up release.

        Yields the folder of that release, its model and its samples. None if the real one is paid for already.
        """
        ranks = self.ranks
        steps = self.steps
        if not ranks.main(self.place(MODEL).exists):
            packings = [{"shards": str(place)} for place in (shards, real) if place is not None]
            ranks.main(lambda: check_generator(steps.fit, packings, [*self.inputs.private(), self.folder.private]))
        if ranks.main(lambda: self.is_paid(shards)):
            yield None
            return
        ranks.main(lambda: checked_guarantee(open_shards(shards), steps.embed))
        with ExitStack() as stack:
            folder = partial(tempfile.TemporaryDirectory, prefix=".rehearsal-", dir=self.folder.private)
            scratch = Path(ranks.main(lambda: stack.enter_context(folder())))
            rehearse_steps(shards, steps, scratch, real is not None, ranks)
            yield scratch

    def release(self, shards: str | Path) -> None:
        made_from = {"source": absolute(self.inputs.source)} if is_packed(self.inputs.source) else {}
        made_from[STATE] = self.ranks.main(lambda: source_state(shards))
        self.step(RELEASE, made_from | self.steps.embed.decisive(), lambda: self._embed(shards, self.place(RELEASE)))

    def fit(self) -> None:
        options = self.steps.fit
        self.step(MODEL, options.decisive(), lambda: fit(self.place(RELEASE), self.place(MODEL), **options.keywords()))

    def sample(self, **changed: Any) -> None:
        """`changed` options follow from the others, and are not recorded."""
        keywords = self.steps.sample.keywords() | changed
        drawing = partial(sample, self.place(MODEL), self.place(SYNTHETIC), **keywords)
        self.step(SYNTHETIC, self.steps.sample.decisive(), drawing)

    def synthesise(self, shards: str | Path) -> None:
        self.release(shards)
        self.fit()
        self.sample()

    def score(self, shards: str | Path, real: str | Path) -> Json:
        return evaluate(self.place(SYNTHETIC), test=real, train=shards, **self.steps.evaluate.keywords())

    def place(self, made: str) -> Path:
        return self.folder.place(made)

    def step(self, made: str, options: Json, work: Callable[[], object]) -> None:
        """Do the work on every rank, unless it was done before."""
        if self.ranks.main(lambda: self.folder.is_due(made, options)):
            logger.info("Making %s", self.place(made))
            work()

    def _embed(self, shards: str | Path, release: Path) -> None:
        options = self.steps.embed
        if self.folder.ledger and not options.ledger:
            found = self.ranks.main(
                lambda: find_ledger(open_shards(shards), options, options.guarantee(), default=self.folder.ledger)
            )
            options = replace(options, ledger=found.declared)
        result = embed(shards, release, **options.keywords())
        logger.info(
            "The total in %s is now ε = %.4g at δ = %g.", result.ledger, result.epsilon_spent, result.ledger_delta
        )

    def _packed(self, images: str | Path, made: str, options: PackOptions, **more: Any) -> str | Path:
        if is_packed(images):
            return images
        place = self.place(made)
        state = self.ranks.main(lambda: self.inputs.state(images, options))
        named = {"source": absolute(images), **options.decisive(), STATE: state}
        size = self.steps.embed.size or load_preset(self.steps.embed.preset).size
        self.step(made, named, lambda: _pack(self.ranks, images, place, **options.keywords(), size=size, **more))
        return place


def _check_test(shards: str | Path, real: str | Path) -> None:
    class_indices(open_shards(shards).manifest.classes, open_shards(real))
    if not has_readable_image(open_shards(real)):
        raise UserError(f"No test image in {real} can be read. Give other ones, or a larger --test-fraction.")


def _pack(ranks: Ranks, source: str | Path, out: Path, **options: Any) -> None:
    report = pack(source, out, **options)
    ranks.main(lambda: write_json(Path(f"{out}-report.json"), "pack report", report))
    if any(report[key] for key in ("unreadable", "skipped", "duplicates")):
        logger.info("Private: %s-report.json names the files.", out)
