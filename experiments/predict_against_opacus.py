"""`predict` against DP-SGD through Opacus, on the same features and terms. For public data only: no ledger is kept.

    python experiments/predict_against_opacus.py TRAIN_SHARDS TEST_SHARDS SIZE EPSILON

Each is timed from the shards to the test labels.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import opacus  # noqa: F401  Its import is not timed.
import torch

from vpntk_dist import embed, predict
from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.commands.grids.rival_rows import read_features
from vpntk_dist.common.registry import RIVALS
from vpntk_dist.methods.rivals.mechanism import Mechanism, PrivateRows, calibrate_spends
from vpntk_dist.privacy.register import public_data
from vpntk_shards import open_shards


def timed(work: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments, **keywords), time.process_time() - start


def main(train: str, test: str, size: int, epsilon: float) -> None:
    options = EmbedOptions(epsilon=epsilon, size=size)
    cpu = torch.device("cpu")
    rival = RIVALS.load("dp-sgd")
    with tempfile.TemporaryDirectory() as scratch, public_data():
        folder = Path(scratch)
        terms = {"epsilon": epsilon, "size": size, "unit": "image", "classes_are_public": True, "workers": 0}
        terms |= {"cache": folder / "cache", "ledger": folder / "ledger.json"}
        _, whole = timed(embed, train, folder / "release", **terms)
        result, scoring = timed(predict, folder / "release", test, folder / "labels.csv")
    print(f"predict: {100 * result.accuracy:.1f}%, {whole + scoring:.1f} CPU s", flush=True)

    shards = open_shards(train)
    grey = shards.manifest.grey
    classes = len(shards.manifest.classes)
    (seen, unseen), reading = timed(lambda: [read_features(s, options, grey, cpu) for s in (shards, open_shards(test))])
    rows = PrivateRows(seen.values, seen.labels, seen.places.numpy(), classes)
    spends = calibrate_spends(options.guarantee(), rival.rate, rival.steps, mean=True)
    head, training = timed(lambda: rival.train(Mechanism(rows, spends, options.adjacency, cpu)))
    accuracy = (head(unseen.values).argmax(1) == unseen.labels).float().mean()
    print(f"Opacus: {100 * accuracy:.1f}%, {reading + training:.1f} CPU s, of which {reading:.1f} for the features")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
