"""`--publish-scores`, a small release of its own: how often classifiers give each label to each class."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from vpntk_dist.commands.run.chain import COUNTS, RELEASE, Chain
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.locks import holding
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, digest, write_json
from vpntk_dist.engine.releasing.job import Job
from vpntk_dist.evaluation.judges import Predictions
from vpntk_dist.evaluation.metrics import of_noisy_counts
from vpntk_dist.evaluation.report import TEST_COUNTS_KIND
from vpntk_dist.privacy.accountant import Spend, total_epsilon
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.privacy.options import Budgeted
from vpntk_dist.privacy.public_weights import require_public_weights
from vpntk_dist.privacy.unfinished import paid_jobs
from vpntk_dist.release.release import Release
from vpntk_shards import ShardSet, open_shards, overlap

#: A unit's weights add up to at most 1 and are never negative, so this is how far it moves one table.
_TABLE_SENSITIVITY = {"replace": math.sqrt(2), "add-remove": 1.0}
#: Covers the rounding of a person's weights and of their float64 sum.
_SHRINK = 1 - 1e-9


def check_publishing(chain: Chain, shards: str | Path, real: str | Path | None, guarantee: Guarantee) -> None:
    """Refuse now what would be refused after the release was paid for."""
    if real is None:
        raise UserError("--publish-scores needs test images. Give --test or --test-fraction.")
    train = open_shards(shards)
    test = open_shards(real)
    options = chain.steps.embed
    if chain.place(COUNTS).exists():
        return
    if len(train.manifest.classes) == 1:
        raise UserError("With one class, every label is right. Leave --publish-scores out.")
    if guarantee.unit == "person" and test.manifest.persons is None:
        raise UserError("Scores for each person need to know who is in each test image. Pack them with --persons FILE.")
    if shared := int(overlap(test, train).either.sum()):
        raise UserError(
            f"{shared:,} test images repeat a training image or show one of its persons, who would pay for the scores "
            "too. Split with --test-fraction, which keeps each on one side, or leave --publish-scores out. "
            "For copies alone, give --test what pack --without SHARDS makes."
        )
    if paid_jobs(test):
        return
    if (judge := chain.steps.evaluate.extractor) and Path(judge).is_dir():
        require_public_weights(judge, options.weights_are_public)
    ledger = find_ledger(test, Budgeted(budget=options.budget), guarantee, write=False)
    if not chain.is_paid(shards) and ledger.path == find_ledger(train, options, options.guarantee(), False).path:
        spends = [Spend(options.guarantee().sigma), Spend(guarantee.sigma)]
        both = replace(guarantee, epsilon=total_epsilon(spends, guarantee.delta, guarantee.adjacency))
        budget = ledger.preview(options.guarantee(), options.budget)["budget"]
        if not ledger.preview(both, budget)["within_budget"]:
            raise UserError(
                f"The training and the test images share the ledger {ledger.path}, and the release and the scores "
                f"together (ε = {both.epsilon:.4g}) pass its budget of {budget:g}. Allow more with --budget, or lower "
                "--epsilon or --publish-scores."
            )
    ledger.admit(guarantee, budget=options.budget)


def publish_counts(
    chain: Chain, test: ShardSet, judged: dict[str, Predictions], about_judge: Json, guarantee: Guarantee
) -> None:
    """Charge the test images' ledger once, even if this is killed and called again. It runs on one rank."""
    release = Release.load(chain.place(RELEASE))
    classes = release.classes
    budget = chain.steps.embed.budget
    # Scaled so, the tables together move as far as a release's sums, for which a job's noise is made.
    scale = SENSITIVITY[guarantee.adjacency] / (_TABLE_SENSITIVITY[guarantee.adjacency] * math.sqrt(len(judged)))
    exact = {name: scale * confusion_table(test, found, classes, guarantee.unit) for name, found in judged.items()}
    ledger = find_ledger(test, Budgeted(budget=budget), guarantee)
    with holding(Path(f"{ledger.path}.embed.lock"), Ranks.alone(), f"another command that charges {ledger.path}"):
        job = Job.open(test, digest([COUNTS, release.record.get("id"), asdict(guarantee)]), ledger, guarantee)
        if budget is not None:
            ledger.limit(guarantee, budget)
        if not job.is_saved(0):
            job.release_round(0, exact)
        noisy = job.released(0)
        tables = {name: noisy[name] / scale for name in judged}
        noise_std = guarantee.noise_std / scale
        published = {
            **asdict(guarantee),
            "noise_std": noise_std,
            "classes": list(classes),
            "judge": about_judge,
            "confusion": {name: table.tolist() for name, table in tables.items()},
            "scores": {name: of_noisy_counts(table, noise_std, classes) for name, table in tables.items()},
            "record": ledger.public_record(job.charge),
        }
        write_json(chain.place(COUNTS), TEST_COUNTS_KIND, published)
        job.finish()


def confusion_table(test: ShardSet, found: Predictions, classes: Sequence[str], unit: str) -> Tensor:
    """Units [true class, label given]. An image's label must depend on no other test image."""
    weights = torch.full((test.manifest.count,), _SHRINK, dtype=torch.float64)
    if unit == "person":
        weights /= torch.from_numpy(test.person_images().astype("float64"))
    # A judge that learnt from class folders has the classes in the order of their names.
    indices = torch.tensor([classes.index(name) for name in found.classes])
    cells = indices[found.labels], indices[found.scores.argmax(1)]
    return weights.new_zeros(len(classes), len(classes)).index_put_(cells, weights[found.places], accumulate=True)
