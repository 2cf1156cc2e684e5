import torch

from vpntk_dist import fit
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.release.release import Release


def test_classes_that_lie_far_apart_keep_their_means(release_of, tmp_path):
    """Otherwise the real features lie where no sample does, and a classifier of the samples guesses there."""
    fit(release_of("features"), tmp_path / "model", steps=0)
    released, _ = Release.load(release_of("features")).mean("mean")
    fitted = Model.load(tmp_path / "model").prompt.mean
    assert torch.cosine_similarity(fitted, released.float()).min() > 0.95
