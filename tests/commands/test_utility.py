from pathlib import Path

import numpy as np

from support import pictures


def test_parts_add_up_to_one_table_and_nothing_is_made_twice(vpntk, tmp_path, monkeypatch):
    images, labels = map(np.array, zip(*pictures(90, classes=2, size=8), strict=True))
    images = (images[..., 0] // 4 + 200 * labels[:, None, None]).astype(np.uint8)  # This set is packed as grey.
    arrays = {"train_images": images[:60], "train_labels": labels[:60]}
    np.savez(tmp_path / "pneumoniamnist.npz", **arrays, test_images=images[60:], test_labels=labels[60:])
    words = ["bench", "utility", "--data", tmp_path, "--out", tmp_path / "out", "--sets", "hair,pneumonia"]
    words += ["--preset", "images", "--size", 8, "--count", 60, "--epsilon", 1000, "--repeats", 1]

    vpntk(*words, "--measures", "predict", "--adjacency", "add-remove")
    found = vpntk(*words, "--measures", "predict,cnn,real", "--adjacency", "replace")["utility"]
    absent, replace, add_remove, real = found["rows"]
    assert absent == {"set": "hair", "absent": True} and "absent" in Path(found["table"]).read_text()
    assert (replace["adjacency"], add_remove["adjacency"], real["epsilon"]) == ("replace", "add-remove", None)
    assert min(replace["predict"] + replace["cnn"] + add_remove["predict"] + real["cnn"]) > 0.9
    assert "cnn" not in add_remove and replace["seconds"][0] > 0

    for step in ("bench.utility.pack", "bench.utility.evaluate", "grids.cell.predict", "run.chain.Chain.step"):
        monkeypatch.setattr(f"vpntk_dist.commands.{step}", None)
    assert vpntk(*words, "--measures", "predict,cnn,real", "--adjacency", "replace")["utility"] == found


def test_mistakes_are_named(vpntk, tmp_path):
    assert "--data" in vpntk("bench", "utility", status=2)
    words = ("bench", "utility", "--data", tmp_path, "--measures", "cnn", "--out", tmp_path / "out")
    assert "fashion.npz" in vpntk(*words, status=2)
    assert "makes none" in vpntk(*words, "--preset", "paper", status=2)
    assert not (tmp_path / "out").exists()
