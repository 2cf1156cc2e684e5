"""Follow a run's public/README.md as its recipient would: python experiments/recipient.py PUBLIC [REAL]

It runs the README's code in order, with vpntk out of reach. REAL holds a folder of real images for each class, on which
the network that the README trains and the classifier are then scored. It needs torch, pillow and datasets.
"""

import json
import os
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

BATCH = 100


def follow(public: Path) -> dict:
    """The names that the README's code defines."""
    os.chdir(public)
    space: dict = {}
    for code in re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE):
        exec(code, space)
    return space


def trained_labels(space: dict, images: list[Image.Image]) -> list[str]:
    pixels = torch.from_numpy(np.stack([image.convert("RGB").resize((32, 32)) for image in images]))
    return [space["names"][index] for index in space["network"](pixels.permute(0, 3, 1, 2) / 255).argmax(1)]


def main(public: Path, real: Path | None = None) -> dict:
    files = sorted(real.glob("*/*")) if real else []
    torch.manual_seed(0)
    space = follow(public)
    found = {"samples": len(space["samples"]), "rows": len(space["data"]), "columns": space["data"].column_names}
    trained = partial(trained_labels, space) if "network" in space else None
    labellers = {"trained": trained, "classifier": space.get("classify")}
    for name, label in labellers.items():
        if files and label:
            batches = (files[start : start + BATCH] for start in range(0, len(files), BATCH))
            labels = [one for batch in batches for one in label([Image.open(file) for file in batch])]
            found[name] = np.mean([one == file.parent.name for one, file in zip(labels, files, strict=True)])
    return found


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["vpntk_dist", "vpntk_kernels", "vpntk_shards"]))
    print(json.dumps(main(*(Path(word).resolve() for word in sys.argv[1:]))))
