"""Made-up data, and ways to look inside the private pass, for the tests of `vpntk_dist`."""

import json

import numpy as np
import torch

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.embedding.feature_map import Compute, FeatureMap
from vpntk_dist.embedding.presets import make_recipe
from vpntk_dist.embedding.private_pass import sum_stage
from vpntk_dist.embedding.reader import Reader
from vpntk_shards import open_shards, write_shards

CLASSES = ("red", "green", "blue")
PRESETS = ("paper", "features", "images", "dp-ntk", "dp-merf", "dp-hp", "pearl")
#: Options for a release that takes a moment and has two stages.
SMALL = {"preset": "images", "size": 8, "extractor": "none"}


def pictures(count, classes=3, size=16, seed=0):
    """(image, label) pairs. Each class is brighter in its own channel, so any classifier tells them apart."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        image = rng.integers(0, 128, (size, size, 3), dtype=np.uint8)
        image[..., number % classes % 3] += 120
        yield image, number % classes


def make_shards(out, count=60, classes=CLASSES, shard_size=25, seed=0):
    out.mkdir(parents=True)
    write_shards(pictures(count, len(classes), seed=seed), out, classes, shard_size=shard_size)
    return out


def make_reader(shards, preset="images", extractor="none", size=8, batch_size=16, workers=0, centre=None, **compute):
    """Second-stage views are centred by `centre`, a release's method, or else on zero."""
    shards = open_shards(shards)
    recipe, weights = make_recipe(preset, size, extractor, 0)
    compute = Compute(Ranks.alone().device, **compute)
    feature_map = FeatureMap(recipe, len(shards.manifest.classes), compute, weights)
    feature_map.set_centres(centre or (lambda name: torch.zeros(1, feature_map.views[name].dim)))
    return Reader(shards, feature_map, batch_size, workers)


def exact_sums(shards, *arguments, unit="image", **options):
    return sum_all_stages(make_reader(shards, *arguments, **options), unit)


def sum_all_stages(reader, unit="image"):
    """The un-noised sums, by view."""
    stages = [sum_stage(reader, stage, unit, Ranks.join()).sums for stage in reader.feature_map.recipe.stages]
    return {name: sums for stage in stages for name, sums in stage.items()}


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def weights_of(model):
    return flat(read_tensors(model / "model.safetensors"))


def charges(shards):
    ledger = shards / "ledger.json"
    return json.loads(ledger.read_text())["charges"] if ledger.exists() else []
