"""What the files of earlier versions meant. Every rule that exists only for them is here.

The values below are history: a change to one misreads files whose budget is spent.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from vpntk_dist.common.storage import Json, digest
from vpntk_dist.common.tensors import Tensors
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import SignalSpec, ViewSpec

#: By a view's kind, the options that releases had before they stored them.
_IMPLIED_OPTIONS: dict[str, Json] = {
    "layout-offset": {
        "least_square_radius": 0.04,
        "coefficients": 8.0,
        "least_coefficients": 16,
        "directions": 2.2,
        "least_directions": 4,
        "least_amplitude": 0.01,
        "faint_energy": 0.02,
        "asymmetry_power": 0.4,
        "least_asymmetry": 0.25,
        "detail_falloff": 1.5,
        "axis_weights": [1.0, 0.6, 0.4],
        "trait_variance": 0.7,
        "least_distance": 0.01,
        "noise_floor": 0.1,
        "highest_floor": 0.5,
        "least_spread": 0.1,
    },
}

#: What a command that named no preset meant.
DEFAULT_PRESET = "images"
#: By preset, the default `--size` and the least side of the extractors, where they were not today's size and 32.
DEFAULT_SIZES = {"vpntk": 64, "features": 112}
_LEAST_SIDES = {"vpntk": 84, "features": 112}
_LEAST_SIDE = 32
#: The `vpntk` preset read and drew at no larger side.
MOST_SIDE = 112

#: The presets of format 1, each with the name that it has now.
FORMAT_1_PRESETS = {name: name for name in ("features", "paper", "dp-ntk", "dp-merf", "dp-hp", "pearl")}
FORMAT_1_PRESETS["images"] = "painter"
FORMAT_1_COUNT_SHARE = 0.01
#: The views, in their order, of the two presets whose names now mean something else.
FORMAT_1_VIEWS = {
    "features": [
        ViewSpec("centre", "mean", 0.03, "pooled", by_class=False),
        ViewSpec("mean", "mean", 0.4, "pooled", centre="centre"),
        ViewSpec("outer", "outer", 0.55, "pooled", centre="centre", by_class=False),
        ViewSpec("ntk", "ntk", 0.01, "pooled", centre="centre", options={"widths": [64]}),
    ],
    "images": [
        ViewSpec("style_centre", "mean", 0.04, "style", radius=10),
        ViewSpec("style_mean", "mean", 0.06, "style", radius=4, centre="style_centre"),
        ViewSpec("style_outer", "outer", 0.2, "style", radius=4, centre="style_centre"),
        ViewSpec("spectrum", "mean", 0.22, "spectrum"),
        ViewSpec("coarse_centre", "mean", 0.01, "coarse", radius=10, by_class=False),
        ViewSpec("coarse_mean", "mean", 0.14, "coarse", radius=5, centre="coarse_centre"),
        ViewSpec("coarse_outer", "outer", 0.13, "coarse", radius=5, centre="coarse_centre", by_class=False),
        ViewSpec("tints", "moments", 0.07, "tints", options={"grid": 8}),
        ViewSpec("stage0", "moments", 0.03, "stage0", options={"grid": 16}),
        ViewSpec("stage1", "moments", 0.03, "stage1", options={"grid": 8}),
        ViewSpec("stage2", "moments", 0.04, "stage2", by_class=False, options={"grid": 8}),
        ViewSpec("stage3", "moments", 0.03, "stage3", by_class=False, options={"grid": 4}),
    ],
}
_FORMAT_1_VIEW_KEYS = ("name", "kind", "share", "source", "radius", "centre", "by_class", "options")
_FORMAT_1_DTYPES = ("torch.float32", "torch.float16", "torch.bfloat16")


def upgraded_recipe(description: Json) -> Json:
    """A recipe's description of any version, as this one would write it."""
    views = msgspec.convert(description.get("views"), list[Json])
    preset = description.get("preset")
    if isinstance(preset, str) and not any("round" in view for view in views):
        preset = FORMAT_1_PRESETS.get(preset, preset)
    upgraded = []
    for view in views:
        options = _implied(view) | msgspec.convert(view.get("options", {}), Json)
        upgraded.append({"round": format_1_round(view.get("centre")), **view, "options": options})
    return description | {"preset": preset, "views": upgraded}


def without_implied_options(view: Json) -> Json:
    """A view's description less the options that have the values which earlier versions left unsaid."""
    implied = _implied(view)
    own = {name: value for name, value in view["options"].items() if name not in implied or implied[name] != value}
    return view | {"options": own}


def _implied(view: Json) -> Json:
    return _IMPLIED_OPTIONS.get(str(view.get("kind")), {})


def sides(preset: str, given: int | None, default: int) -> tuple[int, int]:
    """The side of the images and that of the extractors, from `--size` and the preset's default of today."""
    size = given or DEFAULT_SIZES.get(preset, default)
    side = max(size, _LEAST_SIDES.get(preset, _LEAST_SIDE))
    return size, min(side, MOST_SIDE) if preset == "vpntk" else side


def without_linear_form(signal: SignalSpec) -> SignalSpec:
    """A classifier's rows had no such option."""
    return replace(signal, options={name: value for name, value in signal.options.items() if name != "linear"})


def format_1_round(centre: str | None) -> int:
    """There were two rounds, and a view with a centre was in the second."""
    return int(centre is not None)


def format_1_job_names(
    fingerprint: str, preset: str, recipe: Json, guarantee: Guarantee, out: Path, ledger: Path
) -> Iterator[str]:
    """Each name that the folder of an unfinished release may have. `recipe` is as this version describes it."""
    described = {key: recipe[key] for key in ("size", "seed", "extractor")} | {"preset": preset}
    described["views"] = [{key: view[key] for key in _FORMAT_1_VIEW_KEYS} for view in recipe["views"]]
    epsilons = [guarantee.epsilon]
    if guarantee.epsilon == int(guarantee.epsilon):  # Python callers could give an integer, which had another name.
        epsilons.append(int(guarantee.epsilon))
    for epsilon in epsilons:
        for dtype in _FORMAT_1_DTYPES:
            configuration = [fingerprint, described, asdict(guarantee) | {"epsilon": epsilon}, dtype]
            yield f".partial-{digest([configuration, str(out.resolve()), str(ledger)])}"


def upgraded_model(description: Json) -> Json:
    """A model of format 1 does not say where its bank came from, so any painter with one may hold a folder's images.

    A model of the pixel prompt that has an `aim` keeps its starting images, and reads the rest from its release again.
    """
    config = description["config"]
    has_bank = description["prompt"] == "painter" and bool(config.get("bank"))
    if description["prompt"] == "pixels" and "aim" in config:
        starts = {"sampler": config["sampler"], "bank": config["bank"], "bank_side": max(config["bands"]["side"], 8)}
        config = {key: config[key] for key in ("classes", "size", "sites", "bands")}
        config |= {"starts": starts, "tuning": {}, "shapes": {}}
    return {"holds_public_images": has_bank} | description | {"config": config}


def model_tensors(description: Json, tensors: Tensors, blank: Tensors) -> Tensors:
    """Those that the prompt of an upgraded description has. It has the `blank` ones before it is loaded."""
    if description["prompt"] != "pixels" or description["config"]["shapes"]:
        return tensors
    starts = {f"starts.{name}": own for name, own in tensors.items() if name == "bank" or name.startswith("sampler.")}
    return starts | {name: own for name, own in blank.items() if name.startswith("guide.")}
