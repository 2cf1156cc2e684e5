"""Follow a run's public/README.md as its recipient would: python experiments/recipient.py PUBLIC [REAL]

It runs the README's code in order, with vpntk out of reach. REAL holds a folder of real images for each class, on which
the classifier is then scored. It needs what that README names.
"""

import json
import os
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image

BATCH = 100


def follow(public: Path) -> dict:
    """The names that the README's code defines."""
    os.chdir(public)
    space: dict = {}
    for code in re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE):
        exec(code, space)
    return space


def main(public: Path, real: Path | None = None) -> dict:
    files = sorted(real.glob("*/*")) if real else []
    space = follow(public)
    found = {"samples": len(space["samples"]), "rows": len(space["data"]), "columns": space["data"].column_names}
    if files and "classify" in space:
        batches = (files[start : start + BATCH] for start in range(0, len(files), BATCH))
        labels = [one for batch in batches for one in space["classify"]([Image.open(file) for file in batch])]
        found["classifier"] = np.mean([one == file.parent.name for one, file in zip(labels, files, strict=True)])
    return found


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["vpntk_dist", "vpntk_kernels", "vpntk_shards"]))
    print(json.dumps(main(*(Path(word).resolve() for word in sys.argv[1:]))))
