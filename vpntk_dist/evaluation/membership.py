"""Two attacks that try to tell a release's members from other units. All that they find is private.

The attack on the sums is that of someone who knows all the data, but for which of some candidates were used. They take
the known members' part from the release. With one row of Φ for what each candidate would add, that leaves

    t = Φᵀb + noise,

where b is 1 for a member and 0 for another. A candidate's score is the best linear estimate of its b, given only the
share p of members among the candidates:

    (ΦΦᵀ + σ² / (p (1 − p)) I)⁻¹ Φ (t − p Φᵀ1).

The attack on the classifier needs no other data: its score is how far the true class's logit leads.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import beta, rankdata
from torch import Tensor

from vpntk_dist.classifier.model import Classifier, Shape
from vpntk_dist.classifier.views import Residual
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.engine.feature_map import FeatureMap, signal_names
from vpntk_dist.engine.releasing.reader import decode_images, default_batch_size
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.statement import FALSE_POSITIVE_RATE
from vpntk_dist.release.recipe import Recipe
from vpntk_shards import ShardSet, shard_hashes

#: The attack on the sums reads this many of a release's numbers: those that vary most in a pilot.
NUMBERS = 2**15
#: The pilot is so many of the first candidates.
PILOT = 128
#: The most numbers that the candidates of one batch add between them.
BATCH_NUMBERS = 2**23
#: The chance that one end of an interval is wrong.
TAIL = 0.025


@dataclass(frozen=True)
class Candidate:
    """One unit: an image, or all of a person's."""

    images: list[bytes]
    #: Among the release's classes.
    labels: list[int]
    weight: float
    is_member: bool
    #: How its shards make an image square.
    fit: str


def draw_candidates(
    shards: ShardSet, classes: Sequence[str], unit: str, count: int, eligible: np.ndarray, is_member: bool
) -> list[Candidate]:
    """At most `count` random units, all of whose readable images are `eligible`."""
    hashes = shard_hashes(shards)
    owners = np.arange(shards.manifest.count) if unit == "image" else hashes.persons
    if owners is None:
        raise UserError(f"The release protects persons, and {shards.location} records none. Pack it with --persons.")
    units = np.setdiff1d(owners[hashes.readable], owners[hashes.readable & ~eligible])
    chosen = np.isin(owners, np.random.default_rng(0).permutation(units)[:count]) & hashes.readable
    labels = [classes.index(name) for name in shards.manifest.classes]
    fit = shards.manifest.fit
    found: dict[int, Candidate] = {}
    for block, start in enumerate(accumulate((block.count for block in shards.blocks[:-1]), initial=0)):
        rows = np.flatnonzero(chosen[start : start + shards.blocks[block].count])
        samples = shards.read(block) if len(rows) else []
        for row in rows:
            sample = samples[row]
            weight = 1 / sample.person_images if unit == "person" else 1.0
            candidate = found.setdefault(int(owners[start + row]), Candidate([], [], weight, is_member, fit))
            candidate.images.append(sample.data)
            candidate.labels.append(labels[sample.label])
    return list(found.values())


@torch.no_grad()
def score_by_sums(feature_map: FeatureMap, unexplained: Tensors, candidates: Sequence[Candidate]) -> Tensor:
    """`unexplained` is the release less the exact sums of all its members. The candidates come in a random order."""
    left = _flat(unexplained)
    total = torch.zeros(len(left), device=feature_map.compute.device)
    squares = torch.zeros_like(total)
    pilot = candidates[:PILOT]
    for added in contributions(feature_map, pilot):
        total += added.sum(0)
        squares += added.square_().sum(0)
    variance = squares - total.square() / len(pilot)
    read = variance.topk(min(NUMBERS, len(left))).indices.sort().values
    phi = torch.empty(len(candidates), len(read))
    with Ranks.alone().progress("attack", len(candidates), "candidate") as progress:
        done = 0
        for added in contributions(feature_map, candidates):
            phi[done : done + len(added)] = added[:, read]
            done += len(added)
            progress.update(len(added))
    left = left[read.cpu()].float()
    members = torch.tensor([candidate.is_member for candidate in candidates]).float()
    share = members.mean()
    unknown = left + members @ phi  # This is t: the release less the members that are no candidates.
    excess = unknown - share * phi.sum(0)
    phi -= phi.mean(0)  # The number of members is known, and fp32 is spared what all rows have in common.
    ridge = left.square().mean() / (share * (1 - share))
    gram = (phi @ phi.T).double()
    gram.diagonal().add_(ridge + torch.finfo(phi.dtype).eps * gram.trace())
    return torch.linalg.solve(gram, (phi @ excess).double())


@torch.no_grad()
def score_by_classifier(classifier: Classifier, candidates: Sequence[Candidate], batch_size: int) -> Tensor:
    device = classifier.heads.device
    scores = []
    for batch, images, labels in _batches(candidates, classifier.shape, batch_size, device):
        logits = torch.cat([classifier(part) for part in images.split(batch_size)])
        is_true = F.one_hot(labels, logits.shape[1]).bool()
        leads = logits[is_true] - logits.masked_fill(is_true, -math.inf).logsumexp(1)
        scores += [own.mean() for own in leads.split([len(candidate.labels) for candidate in batch])]
    return torch.stack(scores).cpu().double()


def success(scores: Tensor, candidates: Sequence[Candidate], guarantee: Guarantee) -> Json:
    """How many members an attack finds where it accuses 1% of the others, beside the most that the guarantee allows."""
    labels = torch.tensor([candidate.labels[0] for candidate in candidates])
    centred = scores.clone()
    for label in labels.unique():  # Whole classes score high or low, members or not.
        centred[labels == label] -= scores[labels == label].mean()
    is_member = np.array([candidate.is_member for candidate in candidates])
    members = centred.numpy()[is_member]
    others = centred.numpy()[~is_member]
    rate, low, high = true_positive_rate(members, others)
    bound = guarantee.most_found(FALSE_POSITIVE_RATE)
    auc = (rankdata(centred.numpy())[is_member].mean() - (len(members) + 1) / 2) / len(others)
    return {
        "true_positive_rate": rate,
        "interval": [low, high],
        "false_positive_rate": FALSE_POSITIVE_RATE,
        "bound": bound,
        "within_bound": low <= bound,
        "auc": float(auc),
    }


def true_positive_rate(members: np.ndarray, others: np.ndarray) -> tuple[float, float, float]:
    """At `FALSE_POSITIVE_RATE`, with the ends of its interval. They cover the choice of the threshold too.

    A threshold is one of the others' scores. The lower end takes one that is surely strict enough, and the upper end
    one that is surely lax enough. Both are Clopper and Pearson's.
    """
    thresholds = np.sort(others)[::-1]
    above = np.arange(len(others))
    accused = beta(above + 1, len(others) - above)  # The share of all outsiders above each threshold.
    most_accused = accused.isf(TAIL)
    strict = max(0, int((most_accused <= FALSE_POSITIVE_RATE).sum()) - 1)
    lax = min(len(others) - 1, int((accused.ppf(TAIL) < FALSE_POSITIVE_RATE).sum()))
    rate = float((members > thresholds[int(FALSE_POSITIVE_RATE * len(others))]).mean())
    fewest = int((members > thresholds[strict]).sum())
    most = int((members >= thresholds[lax]).sum())
    low = beta.ppf(TAIL, fewest, len(members) - fewest + 1) if fewest else 0.0
    high = beta.isf(TAIL, most + 1, len(members) - most) if most < len(members) else 1.0
    # With few others no threshold is strict enough. The attacker can then drop accusations at random.
    low *= min(1, FALSE_POSITIVE_RATE / most_accused[strict])
    return rate, float(low), float(high)


def contributions(feature_map: FeatureMap, candidates: Sequence[Candidate]) -> Iterator[Tensor]:
    """What the candidates would add to the release, a row for each in the order of `_flat`, a batch at a time."""
    recipe = feature_map.recipe
    device = feature_map.compute.device
    numbers = sum(feature_map.groups(view.spec) * view.dim for view in feature_map.views.values())
    batch_size = max(1, min(default_batch_size(feature_map), BATCH_NUMBERS // numbers))
    for batch, images, labels in _batches(candidates, recipe, batch_size, device):
        parts = [feature_map.signals(part, signal_names(recipe.views)) for part in images.split(batch_size)]
        signals = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        owners = torch.tensor([number for number, one in enumerate(batch) for _ in one.labels], device=device)
        weights = torch.tensor([one.weight for one in batch], device=device)[owners]
        added = {}
        for spec in recipe.views:
            view = feature_map.views[spec.name]
            if isinstance(view, Residual):  # Its kernel gives one sum over all rows.
                rows = view.by_row(signals[spec.signal], labels) * weights[:, None]
                sums = rows.new_zeros(len(batch), rows.shape[1]).index_add_(0, owners, rows)
            else:
                sums = feature_map.sums([spec], signals, labels, weights, parts=(owners, len(batch)))[spec.name]
            added[spec.name] = sums.reshape(len(batch), -1) * spec.scale
        yield torch.cat([added[name] for name in sorted(added)], 1)


def _batches(
    candidates: Sequence[Candidate], reader: Recipe | Shape, batch_size: int, device: torch.device
) -> Iterator[tuple[Sequence[Candidate], Tensor, Tensor]]:
    """Whole candidates, with about `batch_size` images between them, and those images' pixels and labels."""
    fit = max(candidates, key=lambda candidate: candidate.is_member).fit  # The others are read as the members were.
    step = max(1, batch_size * len(candidates) // sum(len(candidate.images) for candidate in candidates))
    for start in range(0, len(candidates), step):
        batch = candidates[start : start + step]
        stored = [image for candidate in batch for image in candidate.images]
        images, _ = decode_images(stored, reader.size, device, fit, reader.enlarging)
        yield batch, images, torch.tensor([label for candidate in batch for label in candidate.labels], device=device)


def _flat(sums: Tensors) -> Tensor:
    return torch.cat([sums[name].flatten() for name in sorted(sums)])
