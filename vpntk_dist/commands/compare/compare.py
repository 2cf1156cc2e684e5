"""`compare`: several methods on one set of images, with one ledger and one judge."""

import importlib.util
import logging
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.compare.entrants import Entrant, RivalEntrant
from vpntk_dist.commands.compare.folder import COST, EMPTY, KIND, RECORD, SCORES, MethodFolder, measured, read_cost
from vpntk_dist.commands.compare.pages import write_private_pages, write_public_pages
from vpntk_dist.commands.compare.settings import CompareResult, CompareSettings
from vpntk_dist.commands.run.chain import Chain
from vpntk_dist.commands.run.inputs import Inputs
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.common.errors import UserError, require_choice
from vpntk_dist.common.ranks import Ranks, apart
from vpntk_dist.common.registry import PRESETS, RIVALS
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing import presets
from vpntk_dist.evaluation.image_sets import pixel_batches
from vpntk_dist.privacy.accountant import total_epsilon
from vpntk_dist.privacy.custody import checked_guarantee, warn_custodian
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_shards import ShardSet, open_shards, source_state

logger = logging.getLogger("vpntk")
#: What all methods in one folder have in common.
_TERMS = ("epsilon", "delta", "unit", "adjacency", "size", "extractor", "steps", "count", "classifier", "seed")
#: The test images are read once at this small side, only to find damage.
_CHECKED_SIDE = 8
_SHOWN = ("accuracy", "balanced_accuracy", "classifier", "trained", "size", "predict_accuracy")


@command(CompareSettings)
def compare(settings: CompareSettings) -> CompareResult:
    """Run each method at the same ε, δ, unit and adjacency, and score it on the same test images.

    Each method is a release of its own, and the total is stated before the first. The same call goes on where it
    stopped, and one with more methods adds them. `out/public` is safe to hand over, and `out/private` has the scores.
    """
    out = Path(settings.out)
    for name in settings.methods:
        _require_method(name)
    chains = [_chain(settings, name) for name in settings.methods]
    for chain in chains:
        chain.check()
    # Under torchrun only rank 0 is here, so the steps must not wait for the others.
    with apart(), claimed(out, RECORD, KIND, EMPTY, chains[0].ranks):
        return _compare(settings, chains[0])


def _compare(settings: CompareSettings, packing: Chain) -> CompareResult:
    folder = MethodFolder(Path(settings.out))
    options = packing.steps.embed
    train, real = packing.pack()
    if real is None:
        raise UserError("A comparison needs test images. Give --test, or split some off with --test-fraction.")
    shards = open_shards(train)
    test = open_shards(real)
    guarantee = checked_guarantee(shards, options)
    terms = {name: getattr(settings, name) for name in _TERMS} | {"unit": guarantee.unit}
    folder.require_terms(terms | {"state": source_state(train), "test": source_state(real)})
    ledger = find_ledger(shards, options, guarantee, write=not settings.dry_run)
    names = dict.fromkeys([*folder.methods(), *settings.methods])
    entrants = [_entrant(settings, name, shards, test, ledger) for name in names]
    asked = [entrant for entrant in entrants if entrant.name in settings.methods]
    totals = _state_total(settings, entrants, [entrant for entrant in asked if not entrant.is_paid()], ledger)
    if unmade := [entrant for entrant in asked if not entrant.is_made()]:
        warn_custodian(shards, guarantee)
        for _ in pixel_batches(test, _CHECKED_SIDE):  # A damaged test set must not be found after the charge.
            pass
        for entrant in unmade:
            entrant.rehearse()
    if settings.dry_run:
        return CompareResult(methods={entrant.name: {"paid": entrant.is_paid()} for entrant in asked}, **totals)
    ledger.create(guarantee)
    if settings.budget is not None:
        ledger.limit(guarantee, settings.budget)
    for entrant in asked:
        _run(entrant, entrants, settings)
    _publish(settings, entrants)
    rows = {entrant.name: _row(entrant) for entrant in entrants if entrant.chain.place(SCORES).exists()}
    totals |= {"epsilon_spent": ledger.totals()["epsilon_spent"]}
    report = write_private_pages(folder.out, rows, guarantee, totals["epsilon_total"], shards.manifest.classes)
    return CompareResult(methods=rows, **totals, public=str(folder.out / "public"), report=str(report))


def _require_method(name: str) -> None:
    require_choice("--methods", name, [*PRESETS.names(), *RIVALS.names()])
    if name in RIVALS.names() and (extra := RIVALS.load(name).extra) and importlib.util.find_spec(extra) is None:
        raise UserError(f"{name} needs {extra}. Install vpntk[{extra}], or leave it out of --methods.")


def _chain(settings: CompareSettings, name: str) -> Chain:
    more: Json = {}
    if name not in RIVALS.names():
        more["preset"] = name
        if load_prompt(presets.load_preset(name).prompt).output == "features":
            more["classifier"] = "linear"
    out = Path(settings.out)
    inputs = Inputs(settings.source, settings.test, settings.test_labels, out)
    return Chain(inputs, settings.of_steps(**more), MethodFolder(out, name), Ranks.alone())


def _entrant(settings: CompareSettings, name: str, shards: ShardSet, test: ShardSet, ledger: Ledger) -> Entrant:
    kind = RivalEntrant if name in RIVALS.names() else Entrant
    return kind(name, _chain(settings, name), shards, test, ledger)


def _together(settings: CompareSettings, entrants: list[Entrant]) -> float:
    spends = [spend for entrant in entrants for spend in entrant.spends]
    return total_epsilon(spends, settings.delta, settings.adjacency)


def _state_total(settings: CompareSettings, entrants: list[Entrant], unpaid: list[Entrant], ledger: Ledger) -> Json:
    """Say what the comparison costs, and refuse all of it if the budget would refuse its last method."""
    spends = [spend for entrant in unpaid for spend in entrant.spends]
    preview = ledger.preview(entrants[0].chain.steps.embed.guarantee(), settings.budget, spends)
    before = preview["epsilon_spent"]
    total = _together(settings, entrants)
    after = preview["epsilon_after"] if unpaid else before
    logger.warning(
        f"This comparison spends ε = {total:.4g} in total at δ = {settings.delta:g}: ε = {settings.epsilon:g} for each "
        f"method, with {len(unpaid)} of {len(entrants)} still to pay. "
        f"The ledger goes from ε = {before:.4g} to {after:.4g}."
    )
    if unpaid and not preview["within_budget"]:
        raise UserError(
            f"This comparison would bring the total in {ledger.path} from ε = {before:.4g} to {after:.4g}, past its "
            f"budget of {preview['budget']:g}. Choose fewer --methods, or a smaller --epsilon."
        )
    spent = {"epsilon_spent": before, "epsilon_after": after, "ledger_delta": preview["ledger_delta"]}
    return {"epsilon_total": total, "delta": settings.delta, "ledger": str(ledger.path), **spent}


def _run(entrant: Entrant, entrants: list[Entrant], settings: CompareSettings) -> None:
    place = entrant.chain.place
    if not entrant.is_made():
        logger.info("Running %s.", entrant.name)
        MethodFolder(Path(settings.out), entrant.name).begin()
        place(SCORES).unlink(missing_ok=True)
        try:
            with measured(place(COST), entrant.chain.ranks.device):
                entrant.make()
        finally:
            _publish(settings, entrants)
    if not place(SCORES).exists():
        write_json(place(SCORES), "score file", entrant.score())


def _publish(settings: CompareSettings, entrants: list[Entrant]) -> None:
    """The public side states its total at every moment at which it could be handed over."""
    public = Path(settings.out) / "public"
    if shown := [entrant for entrant in entrants if any((public / entrant.name).glob("[!.]*"))]:
        guarantee = shown[0].chain.steps.embed.guarantee()
        classes = shown[0].shards.manifest.classes
        write_public_pages(public, [entrant.name for entrant in shown], guarantee, _together(settings, shown), classes)


def _row(entrant: Entrant) -> Json:
    scores = read_json(entrant.chain.place(SCORES), "score file", ["accuracy"])
    row = {name: scores[name] for name in _SHOWN if name in scores}
    return row | {"interval": scores["intervals"]["accuracy"]} | read_cost(entrant.chain.place(COST))
