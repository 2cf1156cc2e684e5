"""What `--preset vpntk` releases: the appearance of the starting images, views of an extractor, and a classifier."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from vpntk_dist.classifier.rounds import WAVELETS, Part, Rounds, head_rounds
from vpntk_dist.common.errors import UserError
from vpntk_dist.engine.extractors import LAYER, POOLED, SECOND, load_extractor
from vpntk_dist.engine.views import one_sided
from vpntk_dist.engine.weights import SECOND_FLAG, find_weights
from vpntk_dist.methods.images.rounds import appearance_rounds
from vpntk_dist.privacy.calibration import SENSITIVITY
from vpntk_dist.release.recipe import Preset, Round, Setup, SignalSpec, ViewSpec

#: The views that the prompts read. `TEXTURES`, `POSITIONS` and `BANDS` also name their signals.
FEATURES = "features"
COVARIANCE = "covariance"
NTK = "ntk"
TEXTURES = "textures"
POSITIONS = "positions"
BANDS = "bands"

SHARES = {FEATURES: 0.1, COVARIANCE: 0.1, NTK: 0.02, TEXTURES: 0.16, POSITIONS: 0.08, WAVELETS: 0.03, BANDS: 0.02}
APPEARANCE_SHARE = 0.23
CLASSIFIER_SHARE = 0.2
#: For each of the two centres of the features, the textures and the wavelets.
CENTRE_SHARE = 0.01

#: The extractor is fed at a side between these. Images hold no detail beyond the second.
LEAST_SIDE = 84
MOST_SIDE = 112
#: The side of the square that one position stands for, at the extractor's side.
PATCH = 14
#: Which layers are read, as parts of the extractor's depth.
TEXTURE_DEPTHS = (1 / 6, 1 / 3, 1 / 2)
SECOND_DEPTHS = (1 / 4, 1 / 2, 3 / 4, 1)
POSITION_DEPTHS = (1 / 3, 2 / 3, 1)
TEXTURE_OPTIONS = {"width": 384, "least_variance": 1e-6}
SECOND_OPTIONS = {"least_variance": 1e-6}
NTK_WIDTH = 64
#: The options of `Bands`. The floor is about the variance of rounding to 8 bits.
BAND_EDGES = {"first": 2, "floor": 2e-6}
#: The options of `BandShape`.
PHOTOGRAPH = {"slope": -0.5, "axes": [0.0, -1.3, -1.9], "limit": 2.5, "usual": 1.4}
#: The positions of one class are about 74,000 numbers.
MOST_CLASSES = 250


def _rounds(setup: Setup) -> list[Round]:
    if setup.extractor is None:
        raise UserError("--preset vpntk needs an extractor. Leave --extractor out, or use --preset images.")
    features = _centred_mean(FEATURES, POOLED)
    centred = f"{FEATURES}_centred"
    adjacency = setup.guarantee.adjacency
    gain = SENSITIVITY[adjacency] / one_sided(adjacency)
    covariance = ViewSpec(COVARIANCE, "outer", SHARES[COVARIANCE], centred, centre=FEATURES, by_class=False, gain=gain)
    ntk = ViewSpec(NTK, "ntk", SHARES[NTK], centred, options={"widths": [NTK_WIDTH]})
    classifier = head_rounds(setup, CLASSIFIER_SHARE, [Part(POOLED, _centres(FEATURES), COVARIANCE)])
    strands: tuple[Sequence[Round], ...] = (
        [_first_round(setup.extractor, setup.second_extractor, setup.size)],
        [*features, [covariance, ntk], *classifier],
        _centred_mean(TEXTURES, TEXTURES),
        _centred_mean(WAVELETS, WAVELETS),
        appearance_rounds(setup, APPEARANCE_SHARE),
    )
    return [[part for strand in round for part in strand] for round in zip_longest(*strands, fillvalue=())]


def _first_round(extractor: str, second: str | None, size: int) -> Round:
    """The signals, and the views that need no centre."""
    last = _last_layer(extractor, "--extractor")
    textures = SignalSpec(TEXTURES, TEXTURES, _layers(TEXTURE_DEPTHS, last), TEXTURE_OPTIONS)
    if second:
        layers = _layers(SECOND_DEPTHS, _last_layer(second, SECOND_FLAG))
        textures = SignalSpec(TEXTURES, "responses", tuple(SECOND + layer for layer in layers), SECOND_OPTIONS)
    side = min(size, MOST_SIDE)
    return [
        SignalSpec(WAVELETS, WAVELETS),
        textures,
        SignalSpec(POSITIONS, POSITIONS, _layers(POSITION_DEPTHS, last), {"grid": max(side, LEAST_SIDE) // PATCH}),
        SignalSpec(BANDS, BANDS, options={"bands": {"side": side, **BAND_EDGES}, **PHOTOGRAPH}),
        ViewSpec(POSITIONS, "mean", SHARES[POSITIONS], POSITIONS),
        ViewSpec(BANDS, "mean", SHARES[BANDS], BANDS, radius=1, by_class=False),
    ]


def _centred_mean(view: str, signal: str) -> Rounds:
    """Class means of a signal, after two rounds that find its centre. Rows are brought back to norm 1 after each."""
    first, second = _centres(view)
    shifted = SignalSpec(f"{view}_shifted", "centred", (signal,), {"means": [first], "leading": None})
    centred = SignalSpec(f"{view}_centred", "centred", (signal,), {"means": [first, second], "leading": None})
    return [
        [ViewSpec(first, "mean", CENTRE_SHARE, signal, by_class=False)],
        [shifted, ViewSpec(second, "mean", CENTRE_SHARE, shifted.name, by_class=False)],
        [centred, ViewSpec(view, "mean", SHARES[view], centred.name)],
    ]


def _centres(view: str) -> tuple[str, str]:
    return f"{view}_centre", f"{view}_offset"


def _layers(depths: tuple[float, ...], last: int) -> tuple[str, ...]:
    return tuple(f"{LAYER}{number}" for number in sorted({round(depth * last) for depth in depths}))


def _last_layer(name: str, flag: str) -> int:
    extractor = load_extractor(find_weights(name, flag=flag), LEAST_SIDE, torch.device("cpu"), torch.float32)
    try:
        return extractor.last_layer()
    except (AttributeError, RuntimeError, TypeError) as error:
        raise UserError(
            f"--preset vpntk reads an extractor's layers, and {name} does not give them ({error!r}). "
            f"Choose another {flag}."
        ) from None


VPNTK = Preset(
    _rounds,
    prompt="pixels",
    extractor="facebook/dinov2-small",
    least_side=LEAST_SIDE,
    most_side=MOST_SIDE,
    most_classes=MOST_CLASSES,
    second_extractor="timm/resnet18.a1_in1k",
)
