"""`inspect` and `budget`. They read JSON only, so they answer without loading torch."""

from contextlib import suppress
from pathlib import Path

from vpntk_dist.commands import command, run_folder
from vpntk_dist.commands.inspection_settings import BudgetResult, BudgetSettings, Description, InspectSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import FORMAT_VERSION, Json, read_json
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.ledger_search import known_ledgers
from vpntk_dist.privacy.statement import stated_guarantee
from vpntk_dist.privacy.unfinished import PaidJob, jobs_of, paid_jobs
from vpntk_shards import ShardError, open_shards

_DESCRIPTIONS = {
    "release.json": "release",
    "model.json": "model",
    "features.json": "feature set",
    "folders.json": "synthetic folders",
}


@command(InspectSettings)
def inspect(settings: InspectSettings) -> Description:
    """Describe shards, a release, a model, a synthetic set, a run or a ledger."""
    return Description(_describe(settings.path))


def _describe(path: str | Path) -> Json:
    place = Path(path)
    if place.is_file() and (
        place.name in (*_DESCRIPTIONS, "manifest.json") or place.suffix in (".safetensors", ".tar")
    ):
        return _describe(place.parent)
    if place.is_file():
        with suppress(UserError):
            return read_json(place, "plan")
        return Ledger(place).summary() | _unfinished(jobs_of(Ledger(place)))
    for name, kind in _DESCRIPTIONS.items():
        if (place / name).exists():
            description = read_json(place / name, kind)
            stated_guarantee(description.get("release", description), place)
            if losses := description.pop("losses", None):
                description["loss"] = losses[-1]
            return {key: value for key, value in description.items() if key != "centre"}
    if "://" in str(path) or (place / "manifest.json").exists():
        return _shards(path)
    if (place / run_folder.RECORD).exists():
        return run_folder.RunFolder(place).describe() | _unfinished_in(place)
    for record, kind in (("sweep.json", "sweep"), ("compare.json", "comparison")):
        if (place / "private" / record).exists():
            made = sorted(output.name for output in (place / "public").glob("[!.]*") if output.is_dir())
            return {"kind": kind, "format_version": FORMAT_VERSION, "done": made} | _unfinished_in(place)
    cause = "is nothing that vpntk wrote" if place.exists() else "does not exist"
    raise UserError(f"{path} {cause}. Give shards, a release, a model, a synthetic set, a run or a ledger.")


@command(BudgetSettings)
def budget(settings: BudgetSettings) -> BudgetResult:
    """Raise a ledger's budget. The ledger keeps the old value, the time and the reason."""
    book = Ledger(settings.ledger)
    book.raise_budget(settings.raise_to, settings.reason)
    return BudgetResult(book.summary())


def _shards(path: str | Path) -> Json:
    shards = open_shards(path)
    manifest = shards.manifest
    found = {"format_version": manifest.format_version, "classes": list(manifest.classes), "count": manifest.count}
    if "release" in manifest.extra:
        return {"kind": "synthetic shards", **found, "release": manifest.extra["release"]}
    if "rival" in manifest.extra:
        return {"kind": "synthetic shards", **found, "rival": manifest.extra["rival"]}
    ledger = Path(manifest.ledger or Path(shards.location) / "ledger.json")
    if not ledger.exists():
        ledger = next(filter(Path.exists, known_ledgers(shards)), ledger)
    return {
        "kind": "shards",
        "private": "PRIVATE: exact counts.",
        **found,
        "classes_declared": manifest.classes_declared,
        "persons": manifest.persons,
        "tars": len(manifest.shards),
        "ledger": {"path": str(ledger), **Ledger(ledger).totals()} if ledger.exists() else None,
    } | _unfinished(paid_jobs(shards, ledger))


def _unfinished_in(out: Path) -> Json:
    """For the folder of a run, a sweep or a comparison, which has its shards on the private side."""
    jobs = []
    for manifest in (out / "private").rglob("manifest.json"):
        with suppress(ShardError):
            jobs += paid_jobs(open_shards(manifest.parent))
    return _unfinished(jobs)


def _unfinished(jobs: list[PaidJob]) -> Json:
    return {"unfinished": sorted(set(map(str, jobs)))} if jobs else {}
