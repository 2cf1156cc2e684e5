"""What the default's images are worth to two probes, beside as many real ones. It spends privacy: use public data only.

python experiments/worth.py TRAIN TEST OUT --size 256 --count 120 [--whole 16009]

With `--whole`, the shards TRAIN are a part of a set of so many images. Their ε is then raised until each mean has the
noise that the whole set would give it at ε = 1. A rerun goes on where it stopped.
"""

import argparse
import json
import time
from pathlib import Path

import vpntk_dist as vpntk
from vpntk_dist.privacy.calibration import Guarantee, epsilon_for
from vpntk_dist.privacy.register import public_data

PROBES = ("timm/resnet50.a1_in1k", "google/vit-base-patch16-224")


def synthesise(options: argparse.Namespace) -> None:
    release, model, synthetic = (options.out / name for name in ("release", "model", "synthetic"))
    count = vpntk.inspect(options.train)["count"]
    epsilon = epsilon_for(Guarantee(1).sigma * count / (options.whole or count), Guarantee.delta)
    sides = {"size": options.size, "extractor_size": options.extractor_size}
    if not release.exists():
        vpntk.embed(options.train, release, epsilon=epsilon, unit="image", cache=options.cache, **sides)
    if not model.exists():
        vpntk.fit(release, model)
    if not synthetic.exists():
        start = time.process_time()
        vpntk.sample(model, synthetic, count=options.count)
        print(json.dumps({"epsilon": epsilon, "cpu_s_an_image": (time.process_time() - start) / options.count}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "test", "out"):
        parser.add_argument(name, type=Path)
    for name in ("--size", "--count"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--whole", type=int)
    parser.add_argument("--extractor-size", type=int, help="98 saves time, and changes only the classifier")
    parser.add_argument("--cache", help="a folder for the real images' features")
    options = parser.parse_args()
    with public_data():
        synthesise(options)
    judging = {"test": options.test, "train": options.train, "cache": options.cache, "fidelity": 0}
    for probe in PROBES:
        found = vpntk.evaluate(options.out / "synthetic", classifier="linear", extractor=probe, **judging)
        print(json.dumps({"probe": probe, "ours": found.accuracy, "real": found.as_many_real["accuracy"]}), flush=True)


if __name__ == "__main__":
    main()
