"""The weights of a recipe that come from the custodian's own files, and so need a declaration."""

from vpntk_dist.common import local_names
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.weights import LOCAL
from vpntk_dist.privacy.public_weights import require_public_weights
from vpntk_dist.privacy.statement import has_declared_weights
from vpntk_dist.release.recipe import Recipe

_OWN_NETWORK = "module-ntk"


def own_weights(recipe: Recipe) -> list[str]:
    """Each as its folder, or else as what names it."""
    local = (spec for spec in recipe.extractors if spec.name == LOCAL)
    folders = [local_names.recall(spec.sha256) or "the release's own extractor" for spec in local]
    return folders + ["--ntk-network"] * any(view.kind == _OWN_NETWORK for view in recipe.views)


def require_declared(recipe: Recipe, confirmed: bool, record: Json | None = None) -> None:
    """`confirmed` is `--weights-are-public`. A finished release's `record` may show that `embed` was given it."""
    for source in own_weights(recipe):
        require_public_weights(source, confirmed or has_declared_weights(record or {}))
