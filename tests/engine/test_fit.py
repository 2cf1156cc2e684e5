import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from support import PRESETS, SMALL, exact_sums, make_shards, weights_of
from vpntk_dist import UserError, embed, evaluate, fit, sample
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.fitting.training import Trainer
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.evaluation.image_sets import pixel_rows
from vpntk_dist.generators import DifferentiableGenerator
from vpntk_dist.methods.vpntk.latent import Latent
from vpntk_dist.release.release import Release
from vpntk_shards import decode_square, open_shards, write_shards

QUICK = {"batch_size": 24, "bank": 8}


def colours_are_right(model, out):
    sample(model, out, count=90)
    images, labels = pixel_rows(open_shards(out), 8)[:2]
    return (images.float().mean((1, 2)).argmax(1) == labels).float().mean()


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_learns_the_classes(preset, release_of, tmp_path):
    result = fit(release_of(preset), tmp_path / "model", steps=50, **QUICK)
    if result["output"] == "images":
        assert colours_are_right(tmp_path / "model", tmp_path / "synthetic") > 0.9
    else:
        sample(tmp_path / "model", tmp_path / "synthetic", count=300)
        assert evaluate(tmp_path / "synthetic", test=make_shards(tmp_path / "test", 30, seed=1))["accuracy"] > 0.9


def test_training_brings_the_painter_closer_to_its_release(tmp_path):
    """Its colours are right from the start. That only the top half varies is something that it has to learn."""
    rng = np.random.default_rng(0)
    images = rng.integers(110, 146, (120, 8, 8, 3)).astype(np.uint8)
    images[:, :4] = rng.integers(0, 256, (120, 1, 1, 1))
    (tmp_path / "shards").mkdir()
    write_shards(zip(images, np.arange(120) % 2, strict=True), tmp_path / "shards", ["a", "b"])
    embed(tmp_path / "shards", tmp_path / "release", epsilon=1e4, **SMALL)
    release, gaps = Release.load(tmp_path / "release"), []
    for steps in (0, 40):
        fit(tmp_path / "release", tmp_path / f"model-{steps}", steps=steps, **QUICK)
        sample(tmp_path / f"model-{steps}", tmp_path / f"set-{steps}", count=120)
        sums = exact_sums(tmp_path / f"set-{steps}", release=release, batch_size=128)
        gaps.append((sums["coarse_outer"] - release.sums["coarse_outer"]).norm())
    assert gaps[1] < 0.85 * gaps[0]
    assert json.loads((tmp_path / "model-40/model.json").read_text())["config"]["design"]["shapes"] == 16


@pytest.mark.parametrize(("preset", "lr"), [("paper", 0.1), ("features", 1), ("two-rounds", 10), ("pearl", 1)])
def test_micro_batches_give_the_whole_batchs_gradient(preset, lr, release_of, tmp_path):
    for name, steps, micro_batch in [("start", 0, None), ("whole", 3, None), ("pieces", 3, 5)]:
        fit(release_of(preset), tmp_path / name, steps=steps, optimizer="sgd", lr=lr, micro_batch=micro_batch, **QUICK)
    start, whole, pieces = (weights_of(tmp_path / name) for name in ("start", "whole", "pieces"))
    assert (whole - pieces).norm() < 1e-3 * (whole - start).norm()


@pytest.mark.parametrize("preset", ["two-rounds", "pearl"])
def test_an_interrupted_fit_ends_like_an_unbroken_one(preset, release_of, tmp_path, monkeypatch):
    options, step, taken = {"steps": 6, "checkpoint_every": 2, **QUICK}, Trainer.step, []
    fit(release_of(preset), tmp_path / "unbroken", **options)

    def interrupted(self, number):
        taken.append(number)
        if len(taken) == 4:
            raise KeyboardInterrupt
        return step(self, number)

    monkeypatch.setattr(Trainer, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(release_of(preset), tmp_path / "resumed", **options)
    fit(release_of(preset), tmp_path / "resumed", **options)
    assert taken == [0, 1, 2, 3, 2, 3, 4, 5] and sorted(p.name for p in tmp_path.iterdir()) == ["resumed", "unbroken"]
    assert torch.allclose(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "unbroken"), atol=1e-6)


@pytest.mark.parametrize("preset", ["paper", "pearl"])
def test_a_finished_fit_goes_on_as_if_it_had_not_stopped(preset, release_of, tmp_path, monkeypatch):
    kind = load_prompt(load_preset(preset).prompt)
    monkeypatch.setattr(kind, "defaults", replace(kind.defaults, decay=False))
    for name, steps in [("short", 2), ("unbroken", 5)]:
        fit(release_of(preset), tmp_path / name, steps=steps, seed=3, **QUICK)
    result = fit(release_of(preset), tmp_path / "longer", steps=5, resume=tmp_path / "short")
    assert result.steps == 5 and not torch.equal(weights_of(tmp_path / "longer"), weights_of(tmp_path / "short"))
    assert torch.allclose(weights_of(tmp_path / "longer"), weights_of(tmp_path / "unbroken"), atol=1e-6)


@pytest.mark.parametrize("preset", ["images", "features"])
def test_a_model_without_its_optimiser_goes_on_too(preset, release_of, tmp_path):
    first = fit(release_of(preset), tmp_path / "short", steps=1, **QUICK)
    (tmp_path / "short/training.safetensors").unlink()
    fit(release_of(preset), tmp_path / "longer", steps=2, resume=tmp_path / "short")
    assert json.loads((tmp_path / "longer/model.json").read_text())["losses"][:-1] == [first.loss]
    assert not torch.equal(weights_of(tmp_path / "longer"), weights_of(tmp_path / "short"))


def test_going_on_refuses_what_does_not_belong_to_the_model(release_of, tmp_path):
    model = tmp_path / "model"
    fit(release_of("pearl"), model, steps=2, **QUICK)
    for preset, out, options, message in [
        ("paper", "other", {"steps": 3}, "another release"),
        ("pearl", "other", {"steps": 2}, "has taken 2 steps"),
        ("pearl", "other", {"steps": 3, "seed": 1}, "another --seed"),
        ("pearl", "model", {"steps": 3}, "give a new --out"),
    ]:
        with pytest.raises(UserError, match=message):
            fit(release_of(preset), tmp_path / out, resume=model, **options)


def test_a_released_versions_unfinished_fit_goes_on(tmp_path, monkeypatch):
    stored, step, taken = Path(__file__).parents[1] / "stored/v2", Trainer.step, []
    folder = shutil.copytree(stored / "unfinished-fit", tmp_path / "fit")
    monkeypatch.setattr(Trainer, "step", lambda self, number: taken.append(number) or step(self, number))
    assert fit(stored / "release", folder / "model", steps=2, batch_size=8).steps == 2
    assert taken == [1] and [path.name for path in folder.iterdir()] == ["model"]


def test_a_fit_leaves_tf32_as_it_was(release_of, tmp_path, monkeypatch):
    cudnn, step, seen = torch.backends.cudnn, Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda *given: seen.append(cudnn.allow_tf32) or step(*given))
    with cudnn.flags(enabled=True, allow_tf32=False):
        fit(release_of("pearl"), tmp_path / "model", steps=1, **QUICK)
    assert seen == [False]


def test_fit_and_sample_repeat_for_a_seed(release_of, tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        fit(release_of("images"), tmp_path / name, steps=2, seed=seed, **QUICK)
        sample(tmp_path / "a", tmp_path / f"{name}-set", count=20, seed=seed)
    a, b, c = (file.read_bytes() for file in sorted(tmp_path.glob("?-set/*.tar")))
    assert a == b != c
    a, b, c = (weights_of(tmp_path / name) for name in "abc")
    # On a GPU, some of PyTorch's backward passes add in an order that changes from run to run.
    assert (a - b).norm() <= 0.05 * torch.cuda.is_available() * (a - c).norm() and not torch.equal(a, c)


@pytest.mark.parametrize("loss", ["mmd", "cosine", "mixed"])
def test_each_loss_falls(loss, release_of, tmp_path):
    fit(release_of("paper"), tmp_path / "model", steps=20, loss=loss, alpha=0, lr=1e-3, **QUICK)
    losses = json.loads((tmp_path / "model/model.json").read_text())["losses"]
    assert losses[-1] < 0.8 * losses[0]  # The noise sets a floor.


@pytest.mark.parametrize("preset", ["features", "two-rounds"])
def test_a_generator_changes_the_samples(preset, release_of, tmp_path):
    for name, generator in [("plain", None), ("prompted", "procedural")]:
        fit(release_of(preset), tmp_path / name, steps=2, generator=generator, **QUICK)
        sample(tmp_path / name, tmp_path / f"{name}-set", count=20)
    files = [next(tmp_path.glob(f"{name}-set/*.[st]a*")).read_bytes() for name in ("plain", "prompted")]
    assert files[0] != files[1]


class Tints(DifferentiableGenerator):
    classes, latent_dim, embedding_dim = 3, 2, 3

    def __init__(self, device, size):
        self.device = device

    def embed(self, labels):
        return torch.ones(len(labels), 3, device=self.device)

    def render(self, latent, embedding):
        return (embedding - 1 + 0.1 * latent[:, :1]).sigmoid()[:, :, None, None].expand(-1, -1, 8, 8)


def test_a_stored_latent_model_yields_the_generators_images(release_of, tmp_path, monkeypatch):
    monkeypatch.setattr("support.Tints", Tints, raising=False)
    prompt = Latent({"classes": 3, "size": 8, "generator_key": "lost", "latent_dim": 2, "embedding_dim": 3})
    prompt.embedding.copy_(3 * torch.eye(3))
    fit(release_of("dp-merf"), tmp_path / "other", steps=0, **QUICK)
    description = Model.load(tmp_path / "other").description | {"prompt": "latent"}
    Model(prompt, description).save(tmp_path / "model", Release.load(release_of("dp-merf")), {})
    with pytest.raises(UserError, match="--generator"):
        sample(tmp_path / "model", tmp_path / "synthetic", count=3)
    sample(tmp_path / "model", tmp_path / "synthetic", count=3, generator="support:Tints")
    rows = open_shards(tmp_path / "synthetic").read(0)
    assert all(decode_square(row.data, 8).mean((0, 1)).argmax() == row.label for row in rows)


@pytest.mark.parametrize("size", [1, 13, 70])
def test_any_size_works_even_when_the_release_is_all_noise(size, shards, tmp_path):
    embed(shards, tmp_path / "release", epsilon=1e-3, **SMALL | {"size": size})
    fit(tmp_path / "release", tmp_path / "model", steps=2, **QUICK)
    sample(tmp_path / "model", tmp_path / "synthetic", count=3, format="folders")
    assert len(list((tmp_path / "synthetic").glob("*/*.png"))) == 3 and (tmp_path / "synthetic/preview.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generator": "nonsense"}, "Unknown generator"),
        ({"prompt": "steered"}, "cannot be fitted"),
        ({"prompt": "latent"}, "no longer offered"),
        ({"prompt": "critic"}, "pearl"),
        ({"lr": 0}, "--lr"),
        ({"engine": "other"}, "--engine"),
        ({"deepspeed_config": "zero1.json"}, "--engine deepspeed"),
    ],
)
def test_mistakes_name_the_fix(options, message, release_of, tmp_path):
    with pytest.raises(UserError, match=message):
        fit(release_of("paper"), tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())
