"""Three sites with a third of a set each: their own releases against the merged one. For public data only.

python experiments/three_sites.py fashion.npz
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import vpntk_dist as vpntk
from vpntk_dist.privacy.register import public_data

SITES = ("north", "south", "east")


def main(source: str) -> None:
    with tempfile.TemporaryDirectory() as scratch, public_data(), np.load(source) as arrays:
        folder = Path(scratch)
        images = arrays["train_images"]
        labels = arrays["train_labels"]
        classes = [str(label) for label in np.unique(labels)]
        vpntk.pack(source, folder / "test", split="test", classes=classes, grey=True)
        vpntk.plan(out=folder / "plan.json", classes=classes, epsilon=1, size=32, grey=True)
        for number, site in enumerate(SITES):
            third = slice(number, None, len(SITES))
            shards = folder / f"{site}-shards"
            np.savez(folder / f"{site}.npz", train_images=images[third], train_labels=labels[third])
            vpntk.pack(folder / f"{site}.npz", shards, classes=classes, grey=True)
            vpntk.embed(shards, folder / site, plan=folder / "plan.json")
        vpntk.merge([folder / site for site in SITES], out=folder / "merged")
        for name in (*SITES, "merged"):
            release, model, synthetic = (folder / f"{name}{part}" for part in ("", "-model", "-synthetic"))
            predicted = vpntk.predict(release, folder / "test", folder / f"{name}.csv")
            vpntk.fit(release, model)
            vpntk.sample(model, synthetic, count=10_000)
            judged = vpntk.evaluate(synthetic, test=folder / "test", fidelity=0)
            print(json.dumps({"release": name, "predict": predicted.accuracy, "cnn": judged.accuracy}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
