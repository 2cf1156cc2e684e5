import argparse
from itertools import pairwise

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from vpntk_dist.common.errors import UserError
from vpntk_dist.generators import DifferentiableGenerator

CLASSES, CLASS_DIM, FEATURE_DIM, INSTANCE_DIM, CHUNK = 5, 6, 12, 4, 3


def made_up(widths=(16, 16, 8), attention=0, condition=CLASS_DIM + INSTANCE_DIM):
    """A tiny random checkpoint with IC-GAN's keys."""
    torch.manual_seed(0)
    state = {"shared.weight": torch.randn(CLASSES, CLASS_DIM)}

    def layer(name, *shape, bias=True):
        state.update({f"{name}.weight": torch.randn(shape), f"{name}.u0": torch.randn(1, shape[0])})
        state[f"{name}.sv0"] = torch.ones(1)
        if bias:
            state[f"{name}.bias"] = 0.1 * torch.randn(shape[0])

    def statistics(name, width):
        state.update({f"{name}.stored_mean": 0.3 * torch.randn(width), f"{name}.stored_var": 0.5 + torch.rand(width)})

    layer("shared_feat", INSTANCE_DIM, FEATURE_DIM)
    layer("linear", 16 * widths[0], CHUNK)
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        for step, width in ((1, inputs), (2, outputs)):
            statistics(f"blocks.{index}.0.bn{step}", width)
            layer(f"blocks.{index}.0.bn{step}.gain", width, condition + CHUNK, bias=False)
            layer(f"blocks.{index}.0.bn{step}.bias", width, condition + CHUNK, bias=False)
            layer(f"blocks.{index}.0.conv{step}", outputs, width, 3, 3)
        layer(f"blocks.{index}.0.conv_sc", outputs, inputs, 1, 1)
        if index == attention:
            for name, part in (("theta", 8), ("phi", 8), ("g", 2)):
                layer(f"blocks.{index}.1.{name}", outputs // part, outputs, 1, 1, bias=False)
            layer(f"blocks.{index}.1.o", outputs, outputs // 2, 1, 1, bias=False)
            state[f"blocks.{index}.1.gamma"] = torch.tensor(0.7)
    statistics("output_layer.0", widths[-1])
    state.update({"output_layer.0.gain": 0.2 + torch.rand(widths[-1]), "output_layer.0.bias": torch.rand(widths[-1])})
    layer("output_layer.2", 3, widths[-1], 3, 3)
    return state


def reference(state, latent, labels, features):
    """BigGAN's equations, straight from the unfolded checkpoint."""

    def apply(name, x):
        weight, bias = state[f"{name}.weight"], state.get(f"{name}.bias")
        v = functional.normalize(state[f"{name}.u0"] @ weight.flatten(1))
        u = functional.normalize(v @ weight.flatten(1).T)
        weight = weight / (u @ weight.flatten(1) @ v.T).squeeze()
        return functional.conv2d(x, weight, bias, padding="same") if x.ndim == 4 else functional.linear(x, weight, bias)

    def norm(name, x, *affine):
        return functional.batch_norm(x, state[f"{name}.stored_mean"], state[f"{name}.stored_var"], *affine)

    def steer(name, x, y):
        gain, bias = (apply(f"{name}.{part}", y)[:, :, None, None] for part in ("gain", "bias"))
        return (norm(name, x) * (1 + gain) + bias).relu()

    def double(x):
        return x.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)

    x = apply("linear", latent[:, :CHUNK]).reshape(len(latent), -1, 4, 4)
    for index, chunk in enumerate(latent[:, CHUNK:].split(CHUNK, dim=1)):
        y = torch.cat([state["shared.weight"][labels], apply("shared_feat", features), chunk], dim=1)
        block, attention = f"blocks.{index}.0", f"blocks.{index}.1"
        inner = apply(f"{block}.conv1", double(steer(f"{block}.bn1", x, y)))
        x = apply(f"{block}.conv2", steer(f"{block}.bn2", inner, y)) + apply(f"{block}.conv_sc", double(x))
        if f"{attention}.gamma" in state:
            key, value = (functional.max_pool2d(apply(f"{attention}.{name}", x), 2).flatten(2) for name in ("phi", "g"))
            scores = torch.einsum("nchw,nck->nhwk", apply(f"{attention}.theta", x), key).softmax(dim=3)
            x = x + state[f"{attention}.gamma"] * apply(f"{attention}.o", torch.einsum("nhwk,nck->nchw", scores, value))
    x = norm("output_layer.0", x, state["output_layer.0.gain"], state["output_layer.0.bias"])
    return apply("output_layer.2", x.relu()).tanh() / 2 + 0.5


@pytest.fixture
def save(tmp_path):
    def saved(state, name="G_ema_best0.pth", **instances):
        torch.save(state, tmp_path / name)
        if not instances:
            return f"icgan:{tmp_path / name}"
        save_file(instances, tmp_path / "instances.safetensors")
        return f"icgan:{tmp_path / name}?instances={tmp_path}/instances.safetensors"

    return saved


@pytest.mark.parametrize(
    ("widths", "attention", "side"),
    [((16, 16, 8), None, 16), ((32, 32, 16, 16, 4), 2, 64), ((16, 16, 8, 8, 8, 4), 1, 128), ((8,) * 7, 0, 256)],
)
def test_forward_pass_matches_the_equations(save, load, widths, attention, side):
    state, features, labels = made_up(widths, attention), torch.rand(CLASSES, FEATURE_DIM), torch.tensor([4, 1])
    generator = load(save(state, features=features))
    assert (generator.classes, generator.latent_dim) == (CLASSES, CHUNK * len(widths))
    latent = torch.randn(2, generator.latent_dim)
    images = generator.render(latent, generator.embed(labels))
    assert images.shape == (2, 3, side, side) and images.std() > 0.05
    expected = reference(state, latent, labels, functional.normalize(features)[labels])
    torch.testing.assert_close(images, expected, atol=1e-4, rtol=0)


def test_gradients_reach_each_image_s_own_inputs_and_no_weight(save, load):
    generator = load(save(made_up()))
    assert isinstance(generator, DifferentiableGenerator)
    latent, embedding = torch.randn(2, generator.latent_dim), generator.embed(torch.tensor([0, 1]))
    assert embedding.shape == (2, generator.embedding_dim)
    assert not generator.render(latent, embedding).requires_grad
    generator.render(latent.requires_grad_(), embedding.requires_grad_())[0].sum().backward()
    for gradient in (latent.grad, embedding.grad):
        assert gradient[0].all() and not gradient[1].any()


@pytest.mark.parametrize("count", [0, 19])
def test_generate_renders_the_rng_s_latents(save, load, draw, count):
    generator = load(save(made_up()))
    latent = torch.randn(count, generator.latent_dim, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % CLASSES
    torch.testing.assert_close(draw(generator, labels.tolist()), generator.render(latent, generator.embed(labels)))


def test_labelled_instances_choose_the_classes(save, load, draw):
    state, features, labels = made_up(), functional.normalize(torch.randn(3, FEATURE_DIM)), torch.tensor([4, 1, 4])
    generator = load(save(state, features=features, labels=labels))
    assert generator.classes == 2
    latent = torch.randn(20, generator.latent_dim, generator=torch.Generator().manual_seed(0))
    candidates = torch.stack([reference(state, latent, labels[[row] * 20], features[[row] * 20]) for row in range(3)])

    def rows_used(images):
        return set(((candidates - images).abs().amax(dim=(2, 3, 4)) < 1e-5).nonzero()[:, 0].tolist())

    assert rows_used(draw(generator, [0] * 20)) == {1}
    assert rows_used(draw(generator, [1] * 20)) == {0, 2}
    assert rows_used(generator.render(latent, generator.embed(torch.tensor([1] * 20)))) == {0}


def test_npy_features_serve_every_class_in_turn(save, load, tmp_path):
    np.save(tmp_path / "plain.npy", np.eye(2, FEATURE_DIM))
    instance = load(f"{save(made_up())}?instances={tmp_path}/plain.npy").embed(torch.arange(CLASSES))[:, CLASS_DIM:]
    assert instance.unique(dim=0, return_inverse=True)[1].diff().abs().tolist() == [1] * (CLASSES - 1)


def test_warnings_name_the_licence_and_the_missing_instances(save, load, caplog):
    load(save(made_up(), features=torch.ones(1, FEATURE_DIM)))
    assert "CC BY-NC" in caplog.text and "?instances=FILE" not in caplog.text
    load(save(made_up()))
    assert "?instances=FILE" in caplog.text and {record.name for record in caplog.records} == {"vpntk"}


def test_folders_and_distributed_checkpoints(save, load, draw, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        load(f"icgan:{tmp_path}/absent")
    with pytest.raises(UserError, match="holds no G_ema"):
        load(f"icgan:{tmp_path}")
    expected = draw(load(save(made_up())), [0])
    assert torch.equal(expected, draw(load(f"icgan:{tmp_path}"), [0]))
    wrapped = save({f"module.{key}": tensor for key, tensor in made_up().items()}, "G_ema_best1.pth")
    assert torch.equal(expected, draw(load(wrapped), [0]))
    with pytest.raises(UserError, match=r"G_ema_best0\.pth and G_ema_best1\.pth"):
        load(f"icgan:{tmp_path}")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: {"fc.weight": torch.ones(2, 2)}, "no tensor 'shared.weight'"),
        (lambda: {"epoch": 3}, "not a dictionary of tensors"),
        (lambda: made_up() | {"config": argparse.Namespace()}, "unsafe to load"),
        (lambda: made_up(condition=INSTANCE_DIM), "without classes"),
        (lambda: made_up(condition=CLASS_DIM), "without instances"),
        (lambda: made_up() | {"shared.weight": torch.ones(3)}, "wrong shape"),
        (lambda: made_up() | {"linear.bias": torch.ones(3)}, "'linear.bias'"),
        (lambda: made_up() | {"blocks.0.0.conv3.weight": torch.ones(3)}, "conv3"),
        (lambda: made_up() | {"blocks.0.1.gamma": torch.tensor(torch.nan)}, "not finite"),
    ],
)
def test_wrong_checkpoints(save, load, build, cause):
    with pytest.raises(UserError, match=f"{cause}.*Name the G_ema"):
        load(save(build()))


@pytest.mark.parametrize(
    ("instances", "message"),
    [
        ({"other": torch.ones(2, FEATURE_DIM)}, "not instance features"),
        ({"features": torch.ones(2, 7)}, "not instance features"),
        ({"features": torch.zeros(2, FEATURE_DIM)}, "zero or not finite"),
        ({"features": torch.ones(2, FEATURE_DIM), "labels": torch.tensor([0])}, "for each row"),
        ({"features": torch.ones(2, FEATURE_DIM), "labels": torch.tensor([0, CLASSES])}, "from 0 to 4"),
    ],
)
def test_wrong_instances(save, load, instances, message):
    with pytest.raises(UserError, match=message):
        load(save(made_up(), **instances))


@pytest.mark.parametrize("name", ["pickled.npy", "absent.npy", "absent.safetensors", "G_ema_best0.pth"])
def test_unreadable_instances(save, load, tmp_path, name):
    np.save(tmp_path / "pickled.npy", {"instance_features": np.ones((2, FEATURE_DIM))})
    with pytest.raises(UserError, match=r"Cannot read instance features.*converts them"):
        load(f"{save(made_up())}?instances={tmp_path / name}")
