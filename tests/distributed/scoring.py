"""What the ranks of one test do. They import it by name."""

import json
from unittest.mock import patch

import vpntk_dist
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.evaluation import cnn


@patch.object(cnn, "STEPS", 3)
def predict_and_evaluate(sites, extractor, out):
    vpntk_dist.predict(sites / "0", sites / "shards1", out / "labels.csv")
    given = {"test": sites / "shards1", "train": sites / "shards0", "fidelity": 0}
    judges = [{"size": 8}, {"classifier": "linear", "extractor": extractor, "judge_images": 40}]
    scores = [vpntk_dist.evaluate(sites / "shards0", **given, **judge) for judge in judges]
    Ranks.join().main(lambda: (out / "scores.json").write_text(json.dumps(scores)))
