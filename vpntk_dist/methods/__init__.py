"""Each method in one folder, and the registry: every name that a flag or a stored file may give.

Nothing is imported until its name is used. A new part of a method is one line here.
"""

from vpntk_dist.common.registry import PRESETS, PROMPTS, RIVALS, SIGNALS, SUMMARIES, VIEWS


def _in(module: str, names: dict[str, str]) -> dict[str, str]:
    return {name: f"vpntk_dist.{module}:{attribute}" for name, attribute in names.items()}


# The engine's own views, which any method may use.
VIEWS.add(_in("engine.views", {"count": "Count", "mean": "Mean", "outer": "Outer", "moments": "Moments"}))
VIEWS.add(_in("engine.ntk", {"ntk": "Ntk", "module-ntk": "ModuleNtk"}))

# vpntk
PRESETS.add(_in("methods.vpntk.rounds", {"vpntk": "VPNTK"}))
SIGNALS.add(_in("methods.vpntk.signals", {"statistics": "Statistics", "positions": "Positions", "bands": "BandShape"}))
SIGNALS.add(_in("methods.vpntk.signals", {"recentred": "Recentred"}))
SIGNALS.add(_in("methods.vpntk.outline", {"outline": "Outline"}))
PROMPTS.add(_in("methods.vpntk.pixels", {"pixels": "Pixels"}))
PRESETS.add(_in("methods.vpntk.paper", {"paper": "PAPER"}))
PROMPTS.add(_in("methods.vpntk.paper", {"shift": "Shift"}))

# classifier. Stored files call it the teacher.
SIGNALS.add(_in("classifier.views", {"wavelets": "Wavelets", "centred": "Centred"}))
SIGNALS.add(_in("classifier.views", {"teacher-rows": "ClassifierRows"}))
VIEWS.add(_in("classifier.views", {"residual": "Residual", "confusion": "Confusion"}))
SUMMARIES.add(_in("classifier.recall", {"teacher_recall": "class_recall"}))

# images
PRESETS.add(_in("methods.images.rounds", {"images": "IMAGES"}))
SIGNALS.add(_in("methods.images.views", {"layout": "Layout", "traits": "Traits", "appearance": "Appearance"}))
VIEWS.add(_in("methods.images.views", {"layout-offset": "LayoutOffset", "layout-amplitudes": "LayoutAmplitudes"}))
VIEWS.add(_in("methods.images.views", {"layout-outer": "LayoutOuter", "layout-mean": "LayoutMean"}))
VIEWS.add(_in("methods.images.views", {"class-mean": "ClassMean", "class-outer": "ClassOuter", "spread": "Spread"}))
PROMPTS.add(_in("methods.images.steered", {"steered": "Steered"}))
PROMPTS.add(_in("methods.images.blend", {"blend": "Blend"}))

# features
PRESETS.add(_in("methods.features.rounds", {"features": "FEATURES"}))
PROMPTS.add(_in("methods.features.prompt", {"gaussian": "Gaussian"}))

# rivals
PRESETS.add(_in("methods.rivals.embeddings", {"dp-ntk": "DP_NTK", "dp-merf": "DP_MERF"}))
PRESETS.add(_in("methods.rivals.embeddings", {"dp-hp": "DP_HP", "pearl": "PEARL"}))
VIEWS.add(_in("methods.rivals.embeddings", {"fourier": "Fourier", "hermite": "Hermite"}))
PROMPTS.add(_in("methods.rivals.prompts", {"convnet": "Convnet", "critic": "Critic"}))
RIVALS.add(_in("methods.rivals.datalens", {"datalens": "RIVAL"}))
RIVALS.add(_in("methods.rivals.dp_sgd", {"dp-sgd": "RIVAL"}))
RIVALS.add(_in("methods.rivals.dp_sinkhorn", {"dp-sinkhorn": "RIVAL"}))
RIVALS.add(_in("methods.rivals.g_pate", {"g-pate": "RIVAL"}))
RIVALS.add(_in("methods.rivals.ndpdc", {"ndpdc": "RIVAL"}))

# Withdrawn: only stored releases, unfinished jobs and models name these.
PRESETS.withdrawn |= _in("methods.painter.rounds", {"painter": "PAINTER"})
SIGNALS.withdrawn |= _in("methods.painter.rounds", {"cosines": "Cosines", "spectrum": "Fine", "tints": "Tints"})
SIGNALS.withdrawn |= _in("methods.painter.rounds", {"coarse": "Coarse", "style": "StyleSignal"})
PROMPTS.withdrawn |= _in("methods.painter.prompt", {"painter": "Painter"})
PROMPTS.withdrawn |= _in("methods.vpntk.latent", {"latent": "Latent"})
SIGNALS.withdrawn |= _in("methods.vpntk.older", {"textures": "Textures", "responses": "Responses"})
