"""Which of a bank's images each class gets, and how near samples are to them."""

import pytest
import torch
from PIL import Image

from distributed.workers import on_ranks
from generators.ranks_drawing import draws_its_share
from support import pictures
from vpntk_dist import fit
from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.generators import nearness
from vpntk_dist.release.release import Release


def saved(folder, count, classes=3):
    folder.mkdir()
    for number, (image, _) in enumerate(pictures(count, classes, seed=5)):
        Image.fromarray(image).save(folder / f"{number}.png")
    return f"folder:{folder}"


def noise(count, seed, side=16):
    return torch.randint(256, (count, 3, side, side), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def test_the_default_prompt_selects_through_the_extractor(tmp_path, release_of):
    release = release_of("images")
    fit(release, tmp_path / "model", steps=0, generator=saved(tmp_path / "public", 30), generator_is_public=True)
    state = read_tensors(tmp_path / "model/model.safetensors")
    classifier = Classifier.from_release(Release.load(release), balanced=True)
    assert classifier.shape.extractor is not None
    chances = classifier(state["bank"] / 255).log_softmax(1)
    assert torch.equal(state["favourites"].long(), chances.T.topk(15).indices)


def test_copies_are_found_when_mirrored_dimmed_and_enlarged():
    bank = noise(40, seed=0)
    copies = (bank[:5].flip(3) // 2 + 30).repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert nearness(copies, bank)["median"] > 0.9
    mixed = nearness(torch.cat([bank[:5].flip(3) // 2 + 30, noise(15, seed=1)]), bank)
    assert mixed["near_copies"] == 0.25 and mixed["highest"] > 0.99
    assert mixed["median"] == pytest.approx(mixed["within_bank"], abs=0.05)


def test_flat_images_and_a_bank_of_one_give_finite_figures():
    flat = torch.full((2, 1, 12, 12), 77, dtype=torch.uint8)
    assert nearness(flat, flat[:1, :, :7, :7]) == {
        "images": 2,
        "bank": 1,
        "median": 0,
        "highest": 0,
        "near_copies": 0,
        "within_bank": None,
    }


def test_two_ranks_each_draw_half_of_the_same_bank():
    assert on_ranks(2, draws_its_share) == [0, 0]
