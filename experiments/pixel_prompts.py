"""What each view of the `vpntk` preset is worth, to a probe on a network that the release never saw.

python experiments/pixel_prompts.py MODEL VALIDATION_SHARDS [--count 200] [--effort 0.5] [--size 64]

All variants share one model and one seed. A view that is left out keeps its share of the budget.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import vpntk_dist as vpntk
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.methods.vpntk import goal, loss
from vpntk_dist.release.recipe import ViewSpec

JUDGE = {"classifier": "linear", "extractor": "timm/resnet50.a1_in1k", "fidelity": 0}
#: What the names of the views that are left out hold.
VARIANTS = {"all": "^$", "no positions": "^positions", "no DINOv2": r"\(stage", "no ResNet-18": r"\(second"}


def score(left_out: str, options: argparse.Namespace, out: Path) -> float:
    def matched_views(feature_map: FeatureMap) -> list[ViewSpec]:
        return [view for view in goal.matched_views(feature_map) if not re.search(left_out, view.name)]

    with patch.object(loss, "matched_views", matched_views):
        vpntk.sample(options.model, out, count=options.count, effort=options.effort, size=options.size)
    return vpntk.evaluate(out, test=options.real, cache=options.cache, **JUDGE).accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("real", help="shards to score on")
    parser.add_argument("--count", type=int, default=200, help="synthetic images for each variant")
    parser.add_argument("--effort", type=float, default=0.5)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--cache", help="a folder for the real images' features")
    options = parser.parse_args()
    for variant, left_out in VARIANTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({variant: score(left_out, options, Path(scratch) / "set")}), flush=True)


if __name__ == "__main__":
    main()
