"""The one-page privacy statement that goes with a release, and with everything that is made from it."""

import json
import math
from pathlib import Path
from statistics import NormalDist

import msgspec

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, write_bytes
from vpntk_dist.privacy.calibration import SENSITIVITY, WEAK_EPSILON, Guarantee

STATEMENT = "PRIVACY.md"

_FOLDER = {
    "release": "This folder holds a release: sums over labelled images, with random noise added.",
    "model": "This folder holds a model that was trained on a release alone. A release is a set of sums over labelled "
    "images, with random noise added.",
    "images": "The pictures in this folder are synthetic. A model drew them, and it was trained on a release alone: "
    "a set of sums over labelled images, with random noise added.",
    "features": "The feature vectors in this folder are synthetic. A model drew them, and it was trained on a release "
    "alone: a set of sums over labelled images, with random noise added.",
}
_BORROWED = """
**The model holds images, or features of images, from files that its maker declared public, and samples may show
them.** Those images have no protection. If any of them was private, this statement does not cover it.
"""
_OWN_WEIGHTS = "\n  This release read weights from the custodian's own files, which the custodian declared public."
#: In a release's record, where that declaration was made.
DECLARED_WEIGHTS = "weights_declared_public"
_ONE = {"image": "any one image, with its label", "person": "all the images of any one person, with their labels"}
_CHANGE = {"replace": "had been replaced by something else", "add-remove": "had been left out, or added"}
#: The sizes of groups whose ε is stated.
_GROUPS = (2, 10, 20, 50)
#: How often the test that is quoted accuses an outsider.
FALSE_POSITIVE_RATE = 0.01
_UNKNOWN = "not recorded"


def stated_guarantee(release: Json, where: Path) -> Guarantee:
    """The terms in a release's description. They must be those that its noise was calibrated for."""
    try:
        guarantee = msgspec.convert(release, Guarantee)
        noise_std = msgspec.convert(release.get("noise_std"), float)
    except ValueError as error:
        raise UserError(f"The description in {where} is damaged: {error}. Restore it from a copy.") from None
    # A merged release's sums have the noise of every site.
    needed = guarantee.noise_std * math.sqrt(len(release.get("record", {}).get("sites", [0])))
    if not math.isclose(noise_std, needed, rel_tol=1e-6):
        raise UserError(
            f"The description in {where} was edited or damaged: ε = {guarantee.epsilon:g} needs noise of "
            f"{needed:.6g}, and it has {noise_std:.6g}. Restore it from a copy."
        )
    return guarantee


def write_statement(folder: Path, release: Json, holds: str, borrowed: bool = False) -> None:
    """`holds` is `release`, `model`, `images` or `features`. `borrowed` says that a generator's folder went into it."""
    write_bytes(folder / STATEMENT, _statement(stated_guarantee(release, folder), release, holds, borrowed).encode())


def _statement(guarantee: Guarantee, release: Json, holds: str, borrowed: bool) -> str:
    """Markdown, from public values only."""
    weak = f"\n**At ε above {WEAK_EPSILON}, this promise protects little.**\n" * (guarantee.epsilon > WEAK_EPSILON)
    size = "- The number of images or people is not treated as a secret.\n" * (guarantee.adjacency == "replace")
    record = release.get("record", {})
    norm = math.hypot(*(view.get("gain", 1) * view["share"] ** 0.5 for view in release["views"]))
    notes = "".join(f"\n{note}\n" for note in [*record.get("notes", ()), *fresh_starts(record)])
    own_weights = _OWN_WEIGHTS * has_declared_weights(record)
    each_site = f", of which each site added {guarantee.noise_std:.6g}" * ("sites" in record)
    return f"""# Privacy statement

{_FOLDER[holds]}
{_BORROWED if borrowed else "None of the custodian's images or file names is in it." + chr(10)}
| | |
|---|---|
| release, as the custodian's ledger names it | {record.get("id", _UNKNOWN)} |
| date of the release | {record.get("date", _UNKNOWN)} |
| made with vpntk version | {record.get("version", _UNKNOWN)} |
| this release | ε = {guarantee.epsilon:g} at δ = {guarantee.delta:g} |
| the ceiling on all releases of these data, this one included | {stated_ceiling(record)} |
| the ledger's total for these shards at that date | {stated_total(record)} |
{notes}
## What is protected

The release would have been nearly as likely to come out as it did if {_ONE[guarantee.unit]},
{_CHANGE[guarantee.adjacency]}. Precisely: the chance of any outcome would change by at most a factor
e^ε, plus δ. This is differential privacy. It holds whatever else a reader knows, and it carries over to every
model and synthetic image made from the release alone.

{_in_numbers(guarantee)}
{weak}
## What is not protected

- Facts about a whole class, such as what its images tend to look like and roughly how many there are. Sharing
  those is the purpose of the release.
- The class names, which are published below.
- {_groups(guarantee)}
{size}- Other releases from the same people. Their costs add up. The ceiling is the budget of the custodian's ledger,
  which refuses any release past it, unless the custodian raises it on the record. It covers every release that the
  ledger knows of, earlier or later. The total counts only those from the same shards, or under the same named ledger,
  because it is private whether other sets hold the same pictures or persons.
- The shards, the logs, and any score measured on real images. None of those is in this folder.
- Images that a public feature extractor or generator, if there is one, was itself made from.{own_weights}

## Parameters

| | |
|---|---|
| ε | {guarantee.epsilon:g} |
| δ | {guarantee.delta:g} |
| unit | {guarantee.unit} |
| adjacency | {guarantee.adjacency} |
| mechanism | Gaussian, calibrated analytically, under a secret key that was never stored |
| noise on each number | standard deviation {release["noise_std"]:.6g}{each_site} |
| sensitivity | {SENSITIVITY[guarantee.adjacency]:g}: the most that one {guarantee.unit} moves the sums, in L2 |
| what one {guarantee.unit} adds | a vector of length at most {norm:.3g} |

Classes:

    {json.dumps(release["classes"], ensure_ascii=False)}

## Signature

| for the custodian | date | signature |
|---|---|---|
| | | |
"""


def stated_total(record: Json) -> str:
    """A release's `record` of its ledger, in words. A merged release has one for each site."""
    if "sites" in record:
        return "; ".join(f"site {number}: {stated_total(site)}" for number, site in enumerate(record["sites"], 1))
    if not (ledger := record.get("ledger")):
        return _UNKNOWN
    releases = "this release alone" if ledger["releases"] == 1 else f"{ledger['releases']} releases"
    return f"ε = {ledger['epsilon']:.4g} at δ = {ledger['delta']:g}, for {releases}"


def stated_ceiling(record: Json) -> str:
    """The same for the ledger's budget."""
    if "sites" in record:
        return "; ".join(f"site {number}: {stated_ceiling(site)}" for number, site in enumerate(record["sites"], 1))
    ceiling = record.get("ledger", {}).get("ceiling")
    return f"ε = {ceiling['epsilon']:.4g} at δ = {ceiling['delta']:g}" if ceiling else _UNKNOWN


def has_declared_weights(record: Json) -> bool:
    """All sites of a merged release have the same weights."""
    return any(site.get(DECLARED_WEIGHTS) for site in record.get("sites", [record]))


def fresh_starts(record: Json) -> list[str]:
    """A paragraph for each ledger behind a release that was told to count from zero."""
    return [
        f"**The ledger of release {site['id']} was started afresh on {date} (`--fresh-ledger`).** Its total leaves out "
        "any earlier releases from the same images, though their costs still add up."
        for site in record.get("sites", [record])
        if (date := site.get("ledger", {}).get("fresh_start"))
    ]


def _groups(guarantee: Guarantee) -> str:
    sizes = ", ".join(map(str, _GROUPS))
    epsilons = ", ".join(f"{guarantee.epsilon_of_group(size):.3g}" for size in _GROUPS)
    if guarantee.unit == "image":
        who = "A person with several images is protected less, and so is an image that is there several times."
    else:
        who = "Relatives are protected less as a group, and so is a person whom the data names in several ways."
    return f"{who}\n  Groups of {sizes} {guarantee.unit}s have ε = {epsilons} in turn, at δ = {guarantee.delta:g}."


def _in_numbers(guarantee: Guarantee) -> str:
    """The best attack on Gaussian noise tells N(0, σ²) from N(1, σ²). The figures are rounded in its favour."""
    chances = NormalDist().cdf(0.5 / guarantee.sigma), guarantee.most_found(FALSE_POSITIVE_RATE)
    guess, found = (math.ceil(1000 * chance) / 10 for chance in chances)
    return (
        f"In plain numbers: take someone who knows all the other data, and must guess at even odds whether one given\n"
        f"{guarantee.unit} was used. From this release they guess right at most {guess:g}% of the time, where a coin "
        f"gets 50%.\nA test that wrongly accuses {FALSE_POSITIVE_RATE:.0%} of outsiders finds at most {found:g}% of "
        "those who were in the data."
    )
