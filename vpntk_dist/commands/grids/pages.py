"""What the public side of a grid says about its privacy."""

import json
from collections.abc import Collection
from pathlib import Path

import msgspec

from vpntk_dist.commands.grids.tables import markdown
from vpntk_dist.commands.run.chain import CLASSIFIER, MODEL, RELEASE, SYNTHETIC
from vpntk_dist.commands.run.handover import LIMITS
from vpntk_dist.common.storage import Json, read_json, write_bytes
from vpntk_dist.privacy.accountant import Spend, total_epsilon
from vpntk_dist.privacy.calibration import WEAK_EPSILON, Guarantee
from vpntk_dist.privacy.statement import STATEMENT, fresh_starts, stated_ceiling, stated_total
from vpntk_dist.release.release import DESCRIPTION
from vpntk_shards import open_shards

RIVAL_CLASSIFIER = "rival classifier"
#: A release's guarantee, and the mechanisms that it composes.
Charge = tuple[Guarantee, list[Spend]]


def published(public: Path) -> dict[str, Charge]:
    """The charge behind each folder that holds a release or a rival's output."""
    charges = {}
    for folder in sorted(public.glob("[!.]*")):
        if description := _description(folder):
            guarantee = msgspec.convert(description, Guarantee)
            spends = [Spend(**spend) for spend in description.get("spends", ())]
            charges[folder.name] = (guarantee, spends or [Spend(guarantee.sigma)])
    return charges


def together(charges: Collection[Charge]) -> Json:
    """Their total ε, at the least δ among them."""
    least = min((guarantee for guarantee, _ in charges), key=lambda guarantee: guarantee.delta, default=Guarantee(1))
    spends = [spend for _, own in charges for spend in own]
    return {"epsilon": total_epsilon(spends, least.delta, least.adjacency), "delta": least.delta}


def write_public_readme(public: Path) -> None:
    charges = published(public)
    total = together(charges.values())
    rows = [
        {"folder": name, "ε": terms.epsilon, "δ": terms.delta, "unit": terms.unit, "adjacency": terms.adjacency}
        for name, (terms, _) in charges.items()
    ]
    text = f"""# Differentially private releases from a grid of experiments

These releases may all come from the same private images, so their costs add up.
**Together, the {len(charges)} here amount to ε = {total["epsilon"]:.4g} at δ = {total["delta"]:g}.**
Each one's `{STATEMENT}` states its own part.

{markdown(rows)}
Models and synthetic sets were made from these, and cost nothing more.
`vpntk sample MODEL --out DIR --count N` draws from a model.

{LIMITS}"""
    write_bytes(public / "README.md", text.encode())


def write_rival_statement(folder: Path, description: Json) -> None:
    record = description["record"]
    notes = "".join(f"\n{note}\n" for note in fresh_starts(record))
    parts = "".join(f"| {s['steps']:,} | {s['rate']:g} | {s['sigma']:.6g} |\n" for s in description["spends"])
    is_weak = description["epsilon"] > WEAK_EPSILON
    weak = f"\n**At ε above {WEAK_EPSILON}, this promise protects little.**\n" if is_weak else ""
    text = f"""# Privacy statement

This folder was made by {description["method"]}, as part of a comparison.
It holds none of the custodian's images or file names.

| | |
|---|---|
| release, as the custodian's ledger names it | {record["id"]} |
| date of the release | {record["date"]} |
| made with vpntk version | {record["version"]} |
| this release | ε = {description["epsilon"]:g} at δ = {description["delta"]:g} |
| unit and adjacency | {description["unit"]}, {description["adjacency"]} |
| the ledger's total at that date | {stated_total(record)} |
| the ceiling on all releases | {stated_ceiling(record)} |
{notes}
Had the data differed in any one {description["unit"]}, the chance of any outcome would have changed by at most a
factor e^ε, plus δ. This does not cover facts about a whole class, the class names, or other releases from the same
people. With the unit `image`, a person with several images is protected less, and ε can grow faster than their number.
With the adjacency `replace`, the number of units is no secret.
{weak}
The bound is independent of the data. It composes these Gaussian steps, whose samples and noise came from a secret key
that was never stored. Steps that read every unit may have been fewer, with the same sum of 1/σ².

| steps | the chance that a step reads a unit | σ, as noise over sensitivity |
|---|---|---|
{parts}
Classes:

    {json.dumps(description["classes"], ensure_ascii=False)}
"""
    write_bytes(folder / STATEMENT, text.encode())


def _description(folder: Path) -> Json | None:
    if folder.name.startswith(f"{MODEL}-"):  # A sweep's model may hold a copy of its release.
        return None
    for release in (folder / DESCRIPTION, folder / RELEASE / DESCRIPTION):
        if release.exists():
            return read_json(release, "release")
    if (folder / CLASSIFIER).exists():
        return read_json(folder / CLASSIFIER / "classifier.json", RIVAL_CLASSIFIER)
    if (folder / SYNTHETIC).exists():
        extra = open_shards(folder / SYNTHETIC).manifest.extra
        return extra.get("rival") or extra["release"]
    return None
