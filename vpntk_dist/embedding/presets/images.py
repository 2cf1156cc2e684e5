"""The default."""

from vpntk_dist.embedding.presets import painter

PLUGIN = painter.PLUGIN
