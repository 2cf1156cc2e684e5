"""`plan`, and the check that a site's release will follow a plan."""

from dataclasses import asdict
from pathlib import Path

from vpntk_dist.commands import command
from vpntk_dist.commands.embed_settings import ReleaseOptions
from vpntk_dist.commands.sites.settings import PlanResult, PlanSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.engine.ntk import with_network
from vpntk_dist.engine.presets import NO_EXTRACTOR, make_recipe
from vpntk_dist.release.plan import Plan
from vpntk_dist.release.release import describe_recipe


@command(PlanSettings)
def plan(settings: PlanSettings) -> PlanResult:
    """Write the public settings that several sites share. It reads no image, and spends nothing."""
    out, guarantee = Path(settings.out), settings.guarantee()
    if out.exists():
        raise UserError(f"{out} already exists, and nothing is ever overwritten. Choose another --out.")
    facts = {"classes": len(settings.classes), "guarantee": guarantee, "channels": 1 if settings.grey else 3}
    recipe, _ = make_recipe(settings.preset, settings.size, settings.extractor, settings.seed, **facts)
    if settings.ntk_network:
        recipe = with_network(recipe, settings.ntk_network)
    # The extractor's public name, since a folder's path is this machine's own.
    resolved = {"size": recipe.size, "extractor": recipe.extractor.name if recipe.extractor else NO_EXTRACTOR}
    options = ReleaseOptions.among(settings.keywords() | resolved).keywords()
    out.parent.mkdir(parents=True, exist_ok=True)
    Plan(options, tuple(settings.classes), describe_recipe(recipe)).save(out)
    return PlanResult(plan=str(out), preset=recipe.preset, **asdict(guarantee), classes=list(settings.classes))
