"""The `images` preset and its prompt."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from vpntk_dist import embed, fit
from vpntk_dist.engine.feature_map import Compute, open_feature_map, signal_names
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.methods.images import steered
from vpntk_dist.methods.images.canvas import Canvas
from vpntk_dist.methods.images.estimates import Estimates
from vpntk_dist.methods.images.fields import flattened
from vpntk_dist.privacy.register import public_data
from vpntk_dist.release.release import Release
from vpntk_shards import write_shards

SIDE = 16


def gratings(count):
    """A bright half, left or right at random, under stripes of random phase: flat in one class, upright in the other.

    The classes have one mean, so only second moments and the classifier can tell them apart.
    """
    rng, axis = np.random.default_rng(0), np.arange(SIDE)
    for number in range(count):
        stripes = np.tile(np.sin(rng.uniform(1.5, 2.5) * axis + rng.uniform(0, 7)), (SIDE, 1))
        image = 128 + rng.normal() * 30 * np.sign(axis - 7.5) + 20 * (stripes if number % 2 else stripes.T)
        yield (image + rng.normal(0, 5, image.shape)).clip(0, 255).astype(np.uint8)[..., None], number % 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gratings")
    (folder / "shards").mkdir()
    write_shards(gratings(400), folder / "shards", ("flat", "upright"), grey=True)
    with public_data():
        embed(folder / "shards", folder / "release", epsilon=1000, preset="images", size=SIDE)
    fit(folder / "release", folder / "model", steps=0)
    return folder


@torch.no_grad()
def draw(prompt, count=256):
    labels = torch.arange(count) % 2
    return prompt(labels, torch.randn(count, prompt.noise_dim, generator=torch.Generator().manual_seed(0))), labels


def test_the_classifier_moves_samples_to_their_own_side(folder):
    prompt = Model.load(folder / "model").prompt
    own = prompt.sites[0]  # With one Gaussian for both classes, only the classifier knows them.
    for tensor in (own.means, own.offsets, own.roots, own.spread):
        tensor[1] = tensor[0] = tensor.mean(0)

    def upright_by():
        images, labels = draw(prompt)
        slant = (images.diff(dim=3).square().mean((1, 2, 3)) / images.diff(dim=2).square().mean((1, 2, 3))).log()
        return slant[labels == 1].mean() - slant[labels == 0].mean()

    guided = upright_by()
    prompt.steering = replace(prompt.steering, reach=0)
    assert guided > upright_by() + 0.15


def test_samples_vary_as_the_images_do(folder):
    def sides(images):
        return (images[..., :8].mean((1, 2, 3)) - images[..., 8:].mean((1, 2, 3))).std()

    real = torch.from_numpy(np.stack([image for image, _ in gratings(400)])).permute(0, 3, 1, 2) / 255
    images, _ = draw(Model.load(folder / "model").prompt)
    assert images.shape == (256, 1, SIDE, SIDE)
    assert 0.6 < sides(images) / sides(real) < 1.5


def test_a_row_depends_on_its_own_label_and_noise_alone(folder):
    prompt = Model.load(folder / "model").prompt
    labels, noise = torch.tensor([0, 1, 1, 0]), torch.randn(4, prompt.noise_dim)
    assert torch.allclose(prompt(labels, noise)[1:2], prompt(labels[1:2], noise[1:2]), atol=2e-3)


def test_more_noise_gives_a_smaller_model(folder):
    release = Release.load(folder / "release")
    clear, noisy = Estimates(release), Estimates(replace(release, guarantee=replace(release.guarantee, epsilon=0.5)))
    assert len(noisy.chosen) < len(clear.chosen) / 4 and len(noisy.scales) < len(clear.scales) / 4


def test_each_site_supplies_the_classes_that_it_holds(folder):
    prompt = Model.load(folder / "model").prompt
    both = steered.Steered(prompt.config | {"sites": prompt.config["sites"] * 2}).eval()
    both.load_state_dict(prompt.state_dict() | {"shares": torch.tensor([[1.0, 1], [0, 1]])}, strict=False)
    both.sites[1].load_state_dict(prompt.sites[0].state_dict())
    both.sites[1].offsets[:, 0] += 3  # The second site's images are brighter.
    change = (draw(both, 16)[0] - draw(prompt, 16)[0]).mean((1, 2, 3))
    assert change[::2].abs().max() < 1e-3 and change[1::2].min() > 0.1


@pytest.mark.parametrize("channels", [1, 3])
def test_painted_images_have_the_traits_asked_for(channels):
    canvas, generator = Canvas(64, channels), torch.Generator().manual_seed(0)
    wanted = 0.3 * torch.randn(8, canvas.trait_count, generator=generator)
    wanted[:, 3 if channels == 3 else 1] -= 1  # Low contrast, so that no pixel is clipped.
    small = canvas.paint(canvas.maps(torch.randn(8, canvas.width, generator=generator)), wanted)
    assert torch.allclose(Canvas(32, channels).traits(small)[:, :-1], wanted[:, :-2], atol=0.1)
    grain = torch.randn(8, 64 * 64, generator=generator)
    weak, strong = (canvas.traits(canvas.finish(small, wanted + step, grain))[:, -1] for step in (0, 6))
    assert (strong - weak).min() > 0.5


def test_flattening_removes_ripples_and_keeps_an_edge():
    edge = (torch.arange(SIDE) - 7.5).sign().expand(2, 1, SIDE, SIDE)
    rippled = edge + 0.05 * torch.randn(edge.shape, generator=torch.Generator().manual_seed(0))
    kept, flat = flattened(rippled, torch.tensor([0.0, 1.0]), 0.25, 8)
    assert torch.equal(kept, rippled[0]) and (flat - edge[1]).std() < 0.02


def test_views_with_a_gain_move_no_further_than_a_unit_vector_can(folder):
    release = Release.load(folder / "release")
    feature_map = open_feature_map(release, Compute(torch.device("cpu")))
    specs = [spec for spec in release.recipe.views if spec.gain > 1]
    images = torch.rand(8, 1, SIDE, SIDE, generator=torch.Generator().manual_seed(0)).round()
    signals = feature_map.signals(torch.cat([images, 1 - images]), signal_names(specs))
    alone = (torch.arange(16), 16)
    sums = feature_map.sums(specs, signals, torch.zeros(16, dtype=torch.int64), torch.ones(16), parts=alone)
    assert len(specs) == 4
    for spec in specs:
        assert 0 < spec.gain * torch.pdist(sums[spec.name].view(16, -1).double()).max() <= 2, spec.name
