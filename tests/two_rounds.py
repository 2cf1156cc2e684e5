"""A quick preset with two rounds, views of an extractor's layers and a prompt to train: the painter's, renamed."""

from vpntk_dist.common.registry import PRESETS

PRESETS.add({"two-rounds": "vpntk_dist.methods.painter.rounds:PAINTER"})
