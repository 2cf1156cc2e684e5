"""What each part of the prompt of `images` is worth, on a validation split. It spends privacy: use public data only.

python experiments/ablation.py SOURCE --task hair
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import vpntk_dist as vpntk
from vpntk_dist.methods.images import steered
from vpntk_dist.privacy.register import public_data

PUBLIC: dict[str, Any] = {"unit": "image", "classes_are_public": True}
#: Changes to the prompt's steering.
VARIANTS: dict[str, dict[str, float]] = {
    "defaults": {},
    "no classifier": {"reach": 0},
    "no leaves": {"grain": 30},
    "no flattening": {"diffusion": 0},
    "no warp": {"warp": 0},
    "leading directions only": {"rest": 0},
}


def scores(folder: Path, variant: str, count: int, fidelity: int) -> dict[str, object]:
    model = folder / variant / "model"
    synthetic = folder / variant / "synthetic"
    with patch.object(steered, "STEERING", replace(steered.STEERING, **VARIANTS[variant])):
        vpntk.fit(folder / "release", model)
    vpntk.sample(model, synthetic, count=count)
    result = vpntk.evaluate(synthetic, test=folder / "validation", classifier="cnn", fidelity=fidelity)
    return {"accuracy": result.accuracy, "fidelity": result.fidelity}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="anything that pack reads")
    parser.add_argument("--task", help="for CelebA")
    parser.add_argument("--count", type=int, default=20_000, help="synthetic images for each variant")
    parser.add_argument("--fidelity", type=int, default=0, help="images to compare in DINOv2's space")
    parser.add_argument("--grey", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, public_data():
        folder = Path(scratch)
        held_out = {"test_fraction": 0.2, "test_out": folder / "validation"}
        vpntk.pack(options.source, folder / "shards", task=options.task, grey=options.grey, **held_out)
        vpntk.embed(folder / "shards", folder / "release", epsilon=1, preset="images", size=32, **PUBLIC)
        for variant in VARIANTS:
            print(json.dumps({variant: scores(folder, variant, options.count, options.fidelity)}), flush=True)


if __name__ == "__main__":
    main()
