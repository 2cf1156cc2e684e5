"""What each part of the default prompt is worth, on a validation split. It spends privacy: use public data only.

python experiments/ablation.py SOURCE --task hair
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import vpntk_dist as vpntk
from vpntk_dist.privacy.register import public_data
from vpntk_dist.synthesis.prompts import steered

#: Changes to the prompt's design.
VARIANTS: dict[str, dict[str, float]] = {
    "defaults": {},
    "no teacher": {"reach": 0},
    "no leaves": {"grain": 30},
    "no warp": {"warp": 0},
    "leading directions only": {"rest": 0},
}


def accuracy(folder: Path, variant: str, count: int) -> float:
    model, synthetic = folder / variant / "model", folder / variant / "synthetic"
    with patch.object(steered, "DESIGN", replace(steered.DESIGN, **VARIANTS[variant])):
        vpntk.fit(folder / "release", model)
    vpntk.sample(model, synthetic, count=count)
    return float(vpntk.evaluate(synthetic, test=folder / "validation", fidelity=0)["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a CelebA root, or training images in class folders")
    parser.add_argument("--task", help="for CelebA")
    parser.add_argument("--count", type=int, default=20_000, help="synthetic images for each variant")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, public_data():
        folder = Path(scratch)
        vpntk.pack(
            options.source, folder / "shards", task=options.task, test_fraction=0.2, test_out=folder / "validation"
        )
        vpntk.embed(folder / "shards", folder / "release", epsilon=1, size=32, unit="image", classes_are_public=True)
        for variant in VARIANTS:
            print(json.dumps({variant: accuracy(folder, variant, options.count)}, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
