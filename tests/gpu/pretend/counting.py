"""What the host does in one of the classifier's rounds, for few rows and for many. No kernel's values are computed."""

from unittest import mock

from gpu.pretend import device, driver
from support import CLASSES, make_shards
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing.keeper import Keeper
from vpntk_dist.engine.releasing.presets import make_recipe
from vpntk_dist.engine.releasing.private_pass import sum_round
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.engine.releasing.rounds import rehearse
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_shards import open_shards

ROUND = 10


def classifier_round(folder, card, counts=(200, 1000)):
    recipe, _ = make_recipe("images", 8, "none", 0, classes=len(CLASSES))
    on_cpu = FeatureMap(recipe, len(CLASSES), Compute(Ranks.alone().device))
    release = rehearse(on_cpu, Guarantee(1), CLASSES)
    ranks = Ranks(0, 1, card)
    found = []
    with mock.patch.object(driver, "interpret", lambda *_, **__: None):
        feature_map = FeatureMap(recipe, len(CLASSES), Compute(card, "triton"))
        feature_map.adapt_all(release)
        for count in counts:
            shards = open_shards(make_shards(folder / f"shards-{count}", count, shard_size=256))
            reader = Reader(shards, feature_map, workers=0)
            Keeper(reader, ranks, folder / f"job-{count}").prepare(ROUND)
            sum_round(reader, ROUND - 1, "image", ranks)
            operations, launches = device.counts.copy(), driver.launches.total()
            sum_round(reader, ROUND, "image", ranks)
            found.append({"launches": driver.launches.total() - launches, "operations": device.counts - operations})
    return {"rounds": found}
