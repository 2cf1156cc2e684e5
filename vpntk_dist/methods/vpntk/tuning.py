"""Every constant of the `vpntk` preset that was chosen by experiment.

A release stores what it takes from the first part, and a model stores its `Tuning`. So a change here alters no file
that exists.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

from vpntk_dist.common.storage import Json
from vpntk_dist.methods.images.steered import Steering

# What is released.

#: Parts of what the class sizes leave of the budget. Each is split evenly among its views.
SHARES = {
    "classifier": 0.3,
    "appearance": 0.1,
    "bands": 0.01,
    "outline": 0.03,
    "centres": 0.08,
    "means": 0.36,
    "positions": 0.12,
}
#: The rounds that find the centre of each row of statistics.
CENTRINGS = 4


@dataclass(frozen=True)
class Layers:
    """Which of an extractor's layers are read, as parts of its depth."""

    statistics: tuple[float, ...]
    #: One for each of its least sides. A finer map has too many places for their means to stand above the noise.
    positions: tuple[float, ...]


CONVOLUTIONAL = Layers(statistics=(1 / 4, 1 / 2, 3 / 4, 1), positions=(3 / 4, 1 / 2))
TRANSFORMER = Layers(statistics=(4 / 12, 7 / 12, 10 / 12), positions=(7 / 12,))
#: A convolutional network reads from this part of its trained side, in octaves up to the images' side.
COARSEST_READING = 1 / 4
#: It reads small images enlarged about this many times, or to its trained side if that is less.
MOST_ENLARGED = 3.5
#: Keeps the deviation of a constant channel differentiable.
LEAST_VARIANCE = 1e-6
#: The options of `Bands`. The floor is about the variance of rounding to 8 bits.
BAND_EDGES = {"first": 2, "floor": 2e-6}
#: The options of `BandShape`.
PHOTOGRAPH = {"slope": -0.5, "axes": [0.0, -1.3, -1.9], "limit": 2.5, "usual": 1.4}
#: The outline is taken at this side or less, from this band on: 11 half-cycles an image. Tiny images have none.
OUTLINE_SIDE = 64
FIRST_FINE_BAND = 5

# Where an image starts.

#: Noise widens the released spread of colours and contrasts, so the starts are calmer than it says.
STARTS = Steering(reach=0, temperature=0.7, rest=0.6)
#: A mean is blurred by small shifts, so the outline is made this much stronger.
OUTLINE_GAIN = 1.5
#: How many starts of each class are averaged to see how the classes differ.
CLASS_STARTS = 32
#: How many starting images are looked at to read the release.
EXAMPLES = 320
#: How far an image's bands may exceed a real one's, as a logarithm.
TOLERANCE = 0.15


# How it descends.


@dataclass(frozen=True)
class Tuning:
    #: Of each octave, at `--effort 1`.
    steps: int = 22
    #: The part of its ceiling that a band moves in a step. It falls to zero over an octave's second half.
    rate: float = 0.3
    #: Each new octave multiplies the rate of the bands that were there before by this.
    settling: float = 0.6
    momentum: float = 0.6
    #: The part of a prompt that a step takes back, over the rate. What the extractors do not keep asking for fades.
    decay: float = 0.4
    #: The decay of the colour axes' fine bands. A photograph's colours are smooth, and a network hardly minds.
    colour_decay: float = 3.0
    #: The total variation acts on so many of a canvas's finest bands, where grain lies. Lower down it costs contrast.
    grain_bands: int = 4
    #: Of the total variation's gradient, beside that of one pass.
    smoothness: float = 0.2
    #: The slope, in the range of brightness over the side, below which the total variation counts as a square.
    flat_slope: float = 1.3
    #: A transformer's pass is taken at one step in so many.
    period: int = 2
    #: Multiplies how each class differs from all. Another network sees only part of what the descent puts in.
    guidance: float = 1.2
    #: What a direction counts for when noise hides all that the classes differ by there. Without noise it is 1.
    least_trust: float = 0.2
    #: How far images vary where the classes differ, as a part of how far the classes do.
    leaning: float = 0.6
    #: How strongly each image is drawn to its class's mean statistics. Without it, freaks cancel in the mean.
    closeness: float = 0.15
    #: Multiplies the mean positions, which draws each image's parts to their places.
    pull: float = 2.0
    #: The largest zoom and shift of what an extractor is shown, as parts of the side.
    jitter: float = 0.04


# Aligned images, such as cropped faces, show every misplaced part. They are given less freedom.

#: The energy of the mean outline from which images count as wholly aligned. Faces have 0.04, and brain scans 0.004.
ALIGNED = 0.025
ALIGNED_STARTS = {"rest": 0.25}
ALIGNED_TUNING = {"decay": 0.9, "closeness": 0.3, "pull": 8.0, "smoothness": 0.4}

Values = TypeVar("Values", Steering, Tuning)


def towards(usual: Values, aligned: dict[str, float], alignment: float) -> Values:
    moved: Json = {name: (1 - alignment) * getattr(usual, name) + alignment * end for name, end in aligned.items()}
    return replace(usual, **moved)
