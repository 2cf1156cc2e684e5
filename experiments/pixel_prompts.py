"""What each part of the `vpntk` preset is worth, to a linear probe on a network that the release never saw.

python experiments/pixel_prompts.py RELEASE REAL_SHARDS [--count 80] [--effort 0.5] [--only VARIANT ...]

All variants share one release and one seed. A view that is left out keeps its share of the budget.
"""

import argparse
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import vpntk_dist as vpntk
from vpntk_dist.commands.sample_settings import LEAST_EFFORT
from vpntk_dist.methods.vpntk import pixels

JUDGE = {"classifier": "linear", "extractor": "timm/resnet50.a1_in1k", "fidelity": 0}
#: With a network, half of the time goes into training it. A step on 16 images costs what 16 steps of descent do.
NETWORK_BATCH = 16
NETWORK = "network"
NETWORK_ALONE = "network alone"


def without(view: str) -> dict[str, Any]:
    return {"weights": {name: weight for name, weight in pixels.AIM.weights.items() if name != view}}


#: Changes to the prompt's aim.
VARIANTS: dict[str, dict[str, Any]] = {
    "defaults": {},
    **{f"no {view}": without(view) for view in pixels.AIM.weights},
    "no features": {"target": 0},
    "no covariance": {"spread": 0},
    "no guidance": {"guidance": 1},
    "starts alone": {},
    NETWORK: {},
    NETWORK_ALONE: {},
}


def score(variant: str, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    size = vpntk.inspect(options.release)["size"]
    if size > pixels.PACE.layout:
        raise SystemExit(f"The variants change the constants of sizes up to {pixels.PACE.layout} px, not of {size} px.")
    image_steps = options.count * options.effort * pixels.PACE.steps * size
    trained = {NETWORK: 0.5, NETWORK_ALONE: 1}.get(variant, 0)
    steps = round(trained * image_steps / NETWORK_BATCH)
    pace = replace(pixels.PACE, rate=0) if variant == "starts alone" else pixels.PACE
    effort = max((1 - trained) * options.effort * bool(pace.rate), LEAST_EFFORT)
    start = time.process_time()
    with patch.multiple(pixels, AIM=replace(pixels.AIM, **VARIANTS[variant]), PACE=pace):
        vpntk.fit(options.release, folder / "model", steps=steps, batch_size=NETWORK_BATCH)
    vpntk.sample(folder / "model", folder / "set", count=options.count, effort=effort)
    seconds = time.process_time() - start
    result = vpntk.evaluate(folder / "set", test=options.real, cache=options.cache, **JUDGE)
    return {"accuracy": result.accuracy, "cpu_s": round(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release")
    parser.add_argument("real", help="shards to score on")
    parser.add_argument("--count", type=int, default=80, help="synthetic images for each variant")
    parser.add_argument("--effort", type=float, default=0.5)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="VARIANT")
    parser.add_argument("--cache", help="a folder for the real images' features")
    options = parser.parse_args()
    for variant in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({variant: score(variant, options, Path(scratch))}), flush=True)


if __name__ == "__main__":
    main()
