"""Every constant of the `vpntk` preset that was chosen by experiment.

A release stores what it takes from the first part, and a model stores its `Tuning`. So a change here alters no file
that exists.
"""

from dataclasses import dataclass

from vpntk_dist.methods.images.steered import Steering

# What is released.

#: Parts of what the class sizes leave of the budget. Each is split evenly among its views.
SHARES = {"classifier": 0.35, "appearance": 0.18, "bands": 0.01, "centres": 0.06, "means": 0.3, "positions": 0.1}


@dataclass(frozen=True)
class Layers:
    """Which of an extractor's layers are read, as parts of its depth."""

    statistics: tuple[float, ...]
    positions: tuple[float, ...]
    pooled: bool


CONVOLUTIONAL = Layers(statistics=(1 / 4, 1 / 2, 3 / 4, 1), positions=(3 / 4,), pooled=False)
TRANSFORMER = Layers(statistics=(4 / 12, 7 / 12, 10 / 12), positions=(7 / 12,), pooled=True)
#: A convolutional network reads from this part of its trained side, in octaves up to the images' side.
COARSEST_READING = 1 / 4
NTK_WIDTH = 8
#: Keeps the deviation of a constant channel differentiable.
LEAST_VARIANCE = 1e-6
#: The options of `Bands`. The floor is about the variance of rounding to 8 bits.
BAND_EDGES = {"first": 2, "floor": 2e-6}
#: The options of `BandShape`.
PHOTOGRAPH = {"slope": -0.5, "axes": [0.0, -1.3, -1.9], "limit": 2.5, "usual": 1.4}

# Where an image starts.

#: The norm of the mean layout from which images count as wholly aligned, as faces and scans are.
ALIGNED = 0.5
STARTS = Steering(reach=0)
#: As far as images are aligned, their starts are calmer: the descent sharpens a face more easily than it finds one.
ALIGNED_STARTS = {"temperature": 0.75, "rest": 0.5}
#: How many starting images are looked at to read the release.
EXAMPLES = 320
#: How far an image's bands may exceed a real one's, as a logarithm.
TOLERANCE = 0.15


# How it descends.


@dataclass(frozen=True)
class Tuning:
    #: Of each octave at `--effort 1`. The last number holds for any further octave.
    steps: tuple[int, ...] = (40, 32, 24)
    #: The part of its ceiling that a band moves in a step. It falls to zero over an octave's second half.
    rate: float = 0.2
    #: Each new octave multiplies the rate of the bands that were there before by this.
    settling: float = 0.6
    momentum: float = 0.7
    #: A costly pass is taken at one step in so many.
    period: int = 2
    #: Multiplies how each class differs from all. Another network sees only part of what the descent puts in.
    guidance: float = 1.3
    #: Multiplies the mean positions, which draws each image's parts to their places. Unaligned images have none.
    pull: float = 2.0
    #: Of the total variation's gradient, beside that of the extractors.
    smoothness: float = 0.0
    #: The largest zoom and shift of what an extractor is shown, as parts of the side.
    jitter: float = 0.04
