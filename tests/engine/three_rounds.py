"""A preset of three rounds, in one file. Each round centres on what the one before it released."""

import math

from vpntk_dist.release.recipe import Preset, ViewSpec


def _rounds(setup):
    gain = math.sqrt(2) if setup.guarantee.adjacency == "replace" else 1
    return [
        [ViewSpec("first", "mean", 1, radius=12, by_class=False)],
        [ViewSpec("second", "mean", 1, radius=6, centre="first")],
        [ViewSpec("third", "outer", 1, "pixels", centre="second", gain=gain)],
    ]


PLUGIN = Preset(_rounds, prompt="convnet", size=4)
