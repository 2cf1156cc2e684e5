"""A test of one release on the custodian's own images: the attacks, and each synthetic image's nearest real one.

It is measured on real data, so all of it is private.
"""

import logging
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.drawing import features_file
from vpntk_dist.engine.feature_map import open_feature_map
from vpntk_dist.engine.releasing.private_pass import sum_round
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.rounds import exact_rounds
from vpntk_dist.evaluation import membership
from vpntk_dist.evaluation.image_sets import Rows, opened, pixel_batches
from vpntk_dist.evaluation.metrics import wilson
from vpntk_dist.evaluation.pages import data_url, render
from vpntk_dist.release.release import Release
from vpntk_shards import Reading, ShardSet, open_shards, overlap, shard_hashes

logger = logging.getLogger("vpntk")
LABEL = "PRIVATE: this was measured on real images, and is outside the guarantee."
#: The most synthetic images whose nearest real one is sought.
MOST_COMPARED = 50_000
#: The side at which they are compared.
COMPARED_SIDE = 32
#: In brief: the most candidates on each side, synthetic images, and members.
BRIEF_CANDIDATES = 500
BRIEF_COMPARED = 1_000
BRIEF_MEMBERS = 100_000
#: Pairs on the sheet.
SHOWN = 24
#: If the members leave more than this many times the noise unexplained, they are not exactly the release's.
EXPLAINED = 1.5

_NO_OTHERS = (
    "No attack was run. It needs unused images that were split off at random, as by --test-fraction. A test set that "
    "was gathered apart differs in more than membership, so an attack could tell it from the members without any leak."
)
_TOO_MANY = f"With over {BRIEF_MEMBERS:,} images, the report leaves out this test. Run vpntk audit --release."
_ASSUMED = (
    "vpntk cannot tell how the others were chosen. These figures hold only if they were split off at random from the "
    "same images, as by pack --test-fraction. Otherwise an attack may tell them apart without any leak."
)
_INEXACT = (
    "The members do not add up to the release, so an attack that finds nothing shows nothing. Give exactly the "
    "shards that were embedded, and the same --precision."
)
_SIBLINGS = "The unit is the image, and the others show other persons. An attack gains from a member's other images."
_NO_PICTURES = "The synthetic set holds feature vectors, so there are no pictures to compare."


def gather_evidence(
    release: str | Path,
    members: str | Path,
    others: str | Path | None,
    synthetic: str | Path | None = None,
    *,
    extractor: str | None = None,
    cache: str | Path | None = None,
    compute: Compute | None = None,
    candidates: int = BRIEF_CANDIDATES,
    brief: bool = False,
) -> Json:
    """Attack a release, and compare a synthetic set with the real images. This runs on one rank, and spends nothing.

    Args:
        release: Its folder.
        members: The shards that it was made from. Of a merged release, those of one site.
        others: Images that were not used. Without them, there is no attack.
        synthetic: A set that was made from the release.
        extractor: Where the release's extractor is, if its name is not enough.
        cache: As for `embed`.
        compute: Where and how to compute the members' sums.
        candidates: The most members, and the most others, that are attacked.
        brief: For the report of `run`, which keeps the time short, and gives only others that were split at random.
    """
    released = Release.load(release)
    used = open_shards(members)
    if used.manifest.classes != released.classes:
        raise UserError(f"{members} has other classes than the release. Give the shards that were embedded.")
    found: Json = {"private": LABEL, **asdict(released.guarantee), "attacks": {}, "nearest": None, "notes": []}
    if brief and used.manifest.count > BRIEF_MEMBERS:
        return found | {"passed": None, "notes": [_TOO_MANY]}
    pictures = _pictures(synthetic, found)
    with _opened_if_any(others, used.manifest.reading) as unused, _opened_if_any(pictures) as made:
        fresh = None if unused is None else _never_used(unused, used, released, found)
        if brief and fresh is not None and not fresh.any():
            fresh = None
        if unused is None or fresh is None:
            found["notes"].append(_NO_OTHERS)
        else:
            found["notes"] += [_ASSUMED] * (not brief)
            chosen = _candidates(released, used, unused, fresh, candidates)
            compute = compute or Compute(Ranks.alone().device)
            _attack(released, used, chosen, compute, extractor, cache, found)
        if made is not None:
            most = BRIEF_COMPARED if brief else MOST_COMPARED
            found["nearest"] = _compare(made, used, unused, fresh, released.recipe.size, most)
    passed = all(attack["within_bound"] for attack in found["attacks"].values())
    is_open = passed and (not found["attacks"] or _INEXACT in found["notes"])
    return found | {"passed": None if is_open else passed}


def evidence_html(found: Json, whole_page: bool = False) -> str:
    """A section for a private report, or a page of its own. It shows real images."""
    return render("evidence.html", found=found, whole_page=whole_page)


def _opened_if_any(
    location: str | Path | None, reading: Reading | None = None
) -> AbstractContextManager[ShardSet | None]:
    return nullcontext() if location is None else opened(location, reading=reading)


def _pictures(synthetic: str | Path | None, found: Json) -> str | Path | None:
    if synthetic is not None and (Path(synthetic) / features_file.DESCRIPTION).exists():
        found["notes"].append(_NO_PICTURES)
        return None
    return synthetic


def _never_used(unused: ShardSet, used: ShardSet, release: Release, found: Json) -> np.ndarray:
    """For each of the others, whether it can be read and the members lack its unit."""
    if unknown := sorted(set(unused.manifest.classes) - set(release.classes)):
        raise UserError(f"The others have the class {unknown[0]!r}, which the release lacks. Pack them with its own.")
    shared = overlap(unused, used)
    repeated = shared.either if release.guarantee.unit == "person" else shared.by_content
    if repeated.any():
        found["notes"].append(f"{int(repeated.sum()):,} of the others are also among the members, and are left out.")
    if release.guarantee.unit == "image" and shared.by_person is not None and not shared.by_person.any():
        found["notes"].append(_SIBLINGS)
    return ~repeated & shard_hashes(unused).readable


def _candidates(
    release: Release, used: ShardSet, unused: ShardSet, fresh: np.ndarray, count: int
) -> list[membership.Candidate]:
    unit = release.guarantee.unit
    members = membership.draw_candidates(used, release.classes, unit, count, np.ones(used.manifest.count, bool), True)
    others = membership.draw_candidates(unused, release.classes, unit, count, fresh, False)
    if not members or not others:
        raise UserError("An attack needs readable members, and others that are not among them. Give other --others.")
    return random.Random(0).sample([*members, *others], len(members) + len(others))


def _attack(
    release: Release,
    used: ShardSet,
    candidates: list[membership.Candidate],
    compute: Compute,
    extractor: str | None,
    cache: str | Path | None,
    found: Json,
) -> None:
    guarantee = release.guarantee
    logger.info("Attacking the release. This sums its images again, as embed did, and spends nothing.")
    site = _own_site(release, used, compute, extractor)
    reader = Reader(used, open_feature_map(site, compute, extractor))
    exact = exact_rounds(reader, guarantee.unit, Ranks.alone(), cache)
    unexplained = {name: site.sums[name] - exact[name] for name in exact}
    measured = _deviation(unexplained)
    scores = {"sums": membership.score_by_sums(reader.feature_map, unexplained, candidates)}
    if has_classifier(release.recipe) and len(release.classes) > 1:
        classifier = Classifier.from_release(release, extractor).to(compute.device)
        scores["classifier"] = membership.score_by_classifier(classifier, candidates, reader.batch_size)
    members = sum(candidate.is_member for candidate in candidates)
    found["attacks"] = {name: membership.success(values, candidates, guarantee) for name, values in scores.items()}
    found["candidates"] = {"members": members, "others": len(candidates) - members}
    found |= {"noise_std": guarantee.noise_std, "measured_noise_std": measured}
    found["notes"] += [_INEXACT] * (measured > EXPLAINED * guarantee.noise_std)


def _own_site(release: Release, used: ShardSet, compute: Compute, extractor: str | None) -> Release:
    """Of a merged release's sites, the one whose first round these shards explain best."""
    if not release.sites:
        return release
    reader = Reader(used, open_feature_map(release.sites[0], compute, extractor))
    exact = sum_round(reader, 0, release.guarantee.unit, Ranks.alone()).sums
    return min(release.sites, key=lambda site: _deviation({name: site.sums[name] - exact[name] for name in exact}))


def _deviation(sums: dict[str, Tensor]) -> float:
    return float(torch.cat([values.flatten() for values in sums.values()]).square().mean().sqrt())


class _Nearest(NamedTuple):
    #: For each image that was sought: the root mean square difference of the pixels, from 0 to 1, and the picture.
    distances: Tensor
    pictures: Tensor
    #: That picture's place in its set.
    places: Tensor
    #: How many images were searched.
    among: int


def _compare(
    made: ShardSet, used: ShardSet, unused: ShardSet | None, fresh: np.ndarray | None, size: int, most: int
) -> Json:
    """Unused images show how near a real image lies to the members without being a copy of one."""
    side = min(size, COMPARED_SIDE)
    synthetic = _first(pixel_batches(made, side), most)
    sought = [synthetic]
    if unused is not None and fresh is not None:
        sought.append(_first(_only(pixel_batches(unused, side), fresh), BRIEF_COMPARED))
    nearest = _nearest(torch.cat(sought), pixel_batches(used, side))
    distances = nearest.distances.split([len(images) for images in sought])
    pictures = nearest.pictures.split([len(images) for images in sought])
    found: Json = {"side": side, "members": nearest.among, "synthetic": _summary(synthetic, pictures[0], distances[0])}
    if unused is not None and fresh is not None:
        to_others = _nearest(synthetic, _only(pixel_batches(unused, side), fresh))
        lead = (to_others.distances - distances[0]).sign()
        found["others"] = _summary(sought[1], pictures[1], distances[1])
        found["nearer_to_a_member"] = share = float(lead.mean() + 1) / 2
        owners = _units_at(used, nearest.places[: len(synthetic)]), _units_at(unused, to_others.places)
        found["interval"] = wilson(share, _independent_trials(owners[0][lead >= 0], owners[1][lead < 0]))
        found["by_chance"] = nearest.among / (nearest.among + to_others.among)
    return found


def _units_at(shards: ShardSet, places: Tensor) -> Tensor:
    """What a split keeps together: persons if they are known, and else images."""
    persons = shard_hashes(shards).persons
    return places if persons is None else torch.from_numpy(persons.astype(np.int64))[places]


def _independent_trials(*sides: Tensor) -> float:
    """Synthetic images with the same nearest unit are one toss of the split's coin. This is Kish's effective count."""
    followers = torch.cat([units.unique(return_counts=True)[1] for units in sides])
    return float(followers.sum() ** 2 / followers.square().sum())


def _only(batches: Iterator[Rows], wanted: np.ndarray) -> Iterator[Rows]:
    for rows in batches:
        kept = torch.from_numpy(wanted[rows.places.numpy()])
        yield Rows(*(part[kept] for part in rows))


def _first(batches: Iterator[Rows], most: int) -> Tensor:
    kept: list[Tensor] = []
    for rows in batches:
        kept.append(rows.values)
        if sum(map(len, kept)) >= most:
            break
    return torch.cat(kept)[:most]


def _nearest(sought: Tensor, batches: Iterator[Rows]) -> _Nearest:
    """Images are uint8 [n, side, side, 3]. The real ones pass by in batches, so their number costs no memory."""
    device = Ranks.alone().device
    queries = sought.flatten(1).to(device) / 255 - 0.5
    lengths = queries.square().sum(1)
    least = torch.full((len(sought),), torch.inf)
    pictures = torch.zeros_like(sought)
    places = torch.zeros(len(sought), dtype=torch.long)
    among = 0
    for rows in (rows for rows in batches if len(rows.labels)):
        real = rows.values.flatten(1).to(device) / 255 - 0.5
        squares, which = torch.addmm(real.square().sum(1), queries, real.T, alpha=-2).min(1)
        squares = (squares + lengths).cpu()
        nearer = squares < least
        least[nearer] = squares[nearer]
        pictures[nearer] = rows.values[which.cpu()[nearer]]
        places[nearer] = rows.places[which.cpu()[nearer]]
        among += len(real)
    # Again without the product's rounding, so that a copy lies at exactly 0.
    distances = torch.stack([(ours.float() - theirs).norm() for ours, theirs in zip(sought, pictures, strict=True)])
    return _Nearest(distances / (255 * queries.shape[1] ** 0.5), pictures, places, among)


def _summary(images: Tensor, nearest: Tensor, distances: Tensor) -> Json:
    """With the closest pairs, for the sheet."""
    pairs = [
        {"distance": float(distances[row]), "picture": _side_by_side(images[row], nearest[row])}
        for row in distances.argsort(stable=True)[:SHOWN]
    ]
    figures = {"least": distances.min(), "first_percentile": distances.quantile(0.01), "median": distances.median()}
    return {"images": len(images), **{name: float(value) for name, value in figures.items()}, "closest": pairs}


def _side_by_side(left: Tensor, right: Tensor) -> str:
    return data_url(Image.fromarray(torch.cat([left, right], 1).numpy()).save)
