"""The one-page privacy statement that goes with a release, and with everything that is made from it."""

import json
import math
from pathlib import Path
from statistics import NormalDist

import msgspec

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, write_bytes
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee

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
**The model holds images, or features of images, from a folder that its maker declared public, and samples may show
them.** Those images have no protection. If any of them was private, this statement does not cover it.
"""
_ONE = {"image": "any one image, with its label", "person": "all the images of any one person, with their labels"}
_CHANGE = {"replace": "had been replaced by something else", "add-remove": "had been left out, or added"}
_LIMIT = {
    "image": "A person with several images is protected less: k images are covered at about k times ε, and a larger δ."
    "\n  The same goes for k copies of one image.",
    "person": "A person whom the data names in two ways counts as two people.",
}
_UNKNOWN = "not recorded"


def stated_guarantee(release: Json, where: Path) -> Guarantee:
    """The terms in a release's description. They must be those that its noise was calibrated for."""
    try:
        guarantee, noise_std = msgspec.convert(release, Guarantee), msgspec.convert(release.get("noise_std"), float)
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
    record, norm = (
        release.get("record", {}),
        math.hypot(*(v.get("gain", 1) * v["share"] ** 0.5 for v in release["views"])),
    )
    return f"""# Privacy statement

{_FOLDER[holds]}
{_BORROWED if borrowed else "None of the custodian's images or file names is in it." + chr(10)}
| | |
|---|---|
| release, as the custodian's ledger names it | {record.get("id", _UNKNOWN)} |
| date of the release | {record.get("date", _UNKNOWN)} |
| made with vpntk version | {record.get("version", _UNKNOWN)} |
| this release | ε = {guarantee.epsilon:g} at δ = {guarantee.delta:g} |
| the ledger's total at that date | {_total(record.get("ledger"))} |
{"".join(f"{chr(10)}{note}{chr(10)}" for note in record.get("notes", ()))}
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
- {_LIMIT[guarantee.unit]}
{size}- Other releases from the same people. Their costs add up, and a ledger knows only what was charged to it.
- The shards, the logs, and any score measured on real images. None of those is in this folder.
- Images that the public feature extractor, if there is one, was itself trained on.

## Parameters

| | |
|---|---|
| ε | {guarantee.epsilon:g} |
| δ | {guarantee.delta:g} |
| unit | {guarantee.unit} |
| adjacency | {guarantee.adjacency} |
| mechanism | Gaussian, calibrated analytically, under a secret key that was never stored |
| noise on each number | standard deviation {release["noise_std"]:.6g} |
| what one {guarantee.unit} adds | a vector of length at most {norm:.3g} |

Classes:

    {json.dumps(release["classes"], ensure_ascii=False)}

## Signature

| for the custodian | date | signature |
|---|---|---|
| | | |
"""


def _total(ledger: Json | None) -> str:
    if not ledger:
        return _UNKNOWN
    releases = "this release alone" if ledger["releases"] == 1 else f"{ledger['releases']} releases"
    return f"ε = {ledger['epsilon']:.4g} at δ = {ledger['delta']:g}, for {releases}"


def _in_numbers(guarantee: Guarantee) -> str:
    """The best attack on Gaussian noise tells N(0, σ²) from N(1, σ²). The figures are rounded in its favour."""
    normal, gap = NormalDist(), 1 / guarantee.sigma
    guess, found = (math.ceil(1000 * normal.cdf(z)) / 10 for z in (gap / 2, gap + normal.inv_cdf(0.01)))
    return (
        f"In plain numbers: take someone who knows all the other data, and must guess at even odds whether one given\n"
        f"{guarantee.unit} was used. From this release they guess right at most {guess:g}% of the time, where a coin "
        f"gets 50%.\n"
        f"A test that wrongly accuses 1% of outsiders finds at most {found:g}% of those who were in the data."
    )
