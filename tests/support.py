"""Made-up data, and ways to look inside the private pass, for the tests of `vpntk_dist`."""

import json
import os
import runpy
from pathlib import Path

import numpy as np
import torch

from vpntk_dist.common import registry
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.feature_map import Compute, FeatureMap
from vpntk_dist.engine.releasing.presets import make_recipe
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.rounds import exact_rounds, rehearse
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_shards import open_shards, write_shards

CLASSES = ("red", "green", "blue")
PRESETS = ("vpntk", "paper", "features", "images", "dp-ntk", "dp-merf", "dp-hp", "pearl")
#: A preset that only the tests have. The variable brings it to the processes that they start, too.
TWO_ROUNDS = "two-rounds"
os.environ[registry.OUTSIDE] = str(Path(__file__).with_name("two_rounds.py"))
#: Options for a release that takes a moment.
SMALL = {"preset": TWO_ROUNDS, "size": 8, "extractor": "none"}
#: Tests compare sums with a unit and without it. Under `replace`, views that never point apart have a gain.
ONE_UNIT = Guarantee(1, adjacency="add-remove")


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


def make_reader(shards, preset=TWO_ROUNDS, extractor="none", size=8, batch_size=16, workers=0, release=None, **compute):
    """Later rounds follow `release`, or else a made-up one that is always the same."""
    shards = open_shards(shards)
    classes = shards.manifest.classes
    recipe, weights = (
        (release.recipe, None)
        if release
        else make_recipe(preset, size, extractor, 0, classes=len(classes), guarantee=ONE_UNIT)
    )
    feature_map = FeatureMap(recipe, len(classes), Compute(Ranks.alone().device, **compute), weights)
    feature_map.adapt_all(release or rehearse(feature_map, Guarantee(1e4), classes))
    return Reader(shards, feature_map, batch_size, workers)


def exact_sums(shards, *arguments, unit="image", **options):
    return sum_all_rounds(make_reader(shards, *arguments, **options), unit)


def sum_all_rounds(reader, unit="image"):
    """The un-noised sums, by view."""
    return exact_rounds(reader, unit, Ranks.join())


def with_presets(folder, work, *arguments, **options):
    """Run `work` with the preset of `three_rounds.py` in `folder`."""
    registry.PRESETS.add({"three-rounds": runpy.run_path(folder / "three_rounds.py")["PLUGIN"]})
    work(*arguments, **options)


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def weights_of(model):
    return flat(read_tensors(model / "model.safetensors"))


def charges(shards):
    ledger = shards / "ledger.json"
    return json.loads(ledger.read_text())["charges"] if ledger.exists() else []
