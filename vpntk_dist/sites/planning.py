"""`plan`, and the check that a site's release will follow a plan."""

from dataclasses import asdict
from pathlib import Path

from vpntk_dist.api import command
from vpntk_dist.api.embed import ReleaseOptions
from vpntk_dist.api.plan import PlanResult, PlanSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.embedding.presets import NO_EXTRACTOR, make_recipe
from vpntk_dist.embedding.recipe import Recipe
from vpntk_dist.embedding.release import describe_recipe
from vpntk_dist.embedding.views.module_ntk import with_network
from vpntk_dist.sites.plan_file import Plan, differences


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


def require_planned(path: str | Path, recipe: Recipe, classes: tuple[str, ...]) -> None:
    """Refuse, before any charge, a release that could not be merged with the other sites'."""
    planned = Plan.load(path)
    if classes != planned.classes:
        raise UserError(
            f"These shards have the classes {list(classes)}, and the plan has {list(planned.classes)}. "
            "Pack them again with the plan's, in that order, as --classes. A class may be empty at a site."
        )
    different = differences(planned.recipe, describe_recipe(recipe))
    if "channels" in different:
        kind, fix = ("grey", "without") if recipe.channels == 1 else ("in colour", "with")
        raise UserError(f"These shards are {kind}, and the plan's are not. Pack them again {fix} --grey.")
    if different:
        raise UserError(
            f"This release would differ from the plan in its {', '.join(different)}. "
            "Use the version of vpntk and the extractor that the plan was made with."
        )
