import numpy as np
import pytest
import torch
from PIL import Image

from support import make_shards, pictures
from vpntk_dist import UserError, embed, fit, sample
from vpntk_dist.common import seeds
from vpntk_dist.evaluation.image_sets import pixel_rows
from vpntk_dist.methods.images import blending
from vpntk_dist.methods.images.blend import select
from vpntk_dist.privacy.register import public_data
from vpntk_shards import open_shards

SIZE = 15


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A release, a flat folder of darker public pictures, and a model of both."""
    folder = tmp_path_factory.mktemp("blend")
    (folder / "public").mkdir()
    for number, (image, _) in enumerate(pictures(30, seed=5)):
        Image.fromarray((image * 0.8).astype(np.uint8)).save(folder / "public" / f"{number}.png")
    with public_data():
        embed(make_shards(folder / "shards", 90), folder / "release", epsilon=1000, preset="images", size=SIZE)
    public = {"generator": f"folder:{folder / 'public'}", "generator_is_public": True}
    fit(folder / "release", folder / "model", prompt="blend", steps=25, batch_size=12, lr=0.05, **public)
    return folder


def sampled(fitted, out, **options):
    sample(fitted / "model", out, count=12, **options)
    return pixel_rows(open_shards(out), SIZE)[:2]


def test_the_release_labels_and_tones_an_unlabelled_folder(fitted, tmp_path):
    images, labels = sampled(fitted, tmp_path / "synthetic")
    assert torch.equal(images.float().mean((1, 2)).argmax(1), labels)
    # A class's own channel stands out by 120 in the private pictures, and by 96 in the public ones.
    colours = images.float().mean((1, 2)).sort(1).values
    assert 105 < (colours[:, 2] - colours[:, :2].mean(1)).mean() < 150
    assert str(fitted) not in (fitted / "model" / "model.json").read_text()


def test_samples_differ_and_repeat(fitted, tmp_path):
    first, second = (sampled(fitted, tmp_path / name)[0] for name in "ab")
    assert torch.equal(first, second) and len(first.unique(dim=0)) == 12


def test_it_needs_public_images(fitted, tmp_path):
    with pytest.raises(UserError, match="--generator"):
        fit(fitted / "release", tmp_path / "model", prompt="blend")


def test_pictures_are_averaged_only_where_they_agree():
    shape, other = (blending.blur(seeds.normal((3, 64, 64), name), 1 / 64) for name in "ab")
    companion = torch.cat([2 * shape[..., :32], other[..., 32:]], 2)
    groups = 0.5 + torch.stack([shape, companion])[None] / 4
    weights = blending.agreement(groups, torch.ones(1, 2))
    assert weights[0, 1, 0, :, :20].mean() == pytest.approx(0.5, abs=0.02)
    assert weights[0, 1, 0, :, 44:].mean() < 0.05
    assert torch.allclose(blending.mix(groups[:, [0, 0]], weights), groups[:, 0], atol=1e-5)


def test_selection_prefers_what_is_like_the_private_images_and_names_a_missing_class(caplog):
    chances = torch.stack([torch.linspace(1, 2, 8), torch.zeros(8)], 1).log_softmax(1)
    common, missing = select(chances, torch.arange(8.0), 5, ["common", "missing"])
    assert common.tolist() == [7, 6, 5, 4, 3] and sorted(missing.tolist()) == [0, 1, 2, 3]
    assert "'missing'" in caplog.text
