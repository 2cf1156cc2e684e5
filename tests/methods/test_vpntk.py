"""The `vpntk` preset, with a very small extractor that has random weights."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

from support import CLASSES, make_shards, pictures
from vpntk_dist import embed, evaluate, fit, merge, plan, predict, sample
from vpntk_dist.common import local_names
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.drawing.sampling import Sampler
from vpntk_dist.engine.feature_map import Compute, open_feature_map
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.prompts import Context
from vpntk_dist.engine.releasing.presets import load_preset, second_extractor
from vpntk_dist.engine.weights import save_random_extractor
from vpntk_dist.evaluation.judges import unseen_model
from vpntk_dist.methods.vpntk import pixels, rounds
from vpntk_dist.methods.vpntk.signals import Bands
from vpntk_dist.privacy.register import public_data
from vpntk_dist.release.release import Release
from vpntk_shards import decode_square, open_shards, write_shards

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(release_of, extractor, tmp_path_factory):
    out = tmp_path_factory.mktemp("vpntk") / "model"
    fit(release_of("vpntk"), out, extractor=extractor)
    return out


def drawn(model, out, extractor, count=6, size=8, **options):
    """A set's pixels [n, size, size, 3], and its labels."""
    sample(model, out, count=count, extractor=extractor, **options)
    rows = list(open_shards(out).read(0))
    images = torch.stack([torch.tensor(decode_square(row.data, size)) for row in rows])
    return images.float(), torch.tensor([row.label for row in rows])


def prepared(model, extractor, **aim):
    loaded = Model.load(model)
    release = loaded.read_release(model)
    feature_map = open_feature_map(release, Compute(CPU, training=True), extractor)
    loaded.prompt.aim = replace(loaded.prompt.aim, **aim)
    loaded.prompt.prepare(Context(release, feature_map, loaded.settings, Ranks.alone()))
    return loaded.prompt


def descended(prompt, effort, losses=None):
    losses = [] if losses is None else losses
    return Sampler(prompt, [1, 1, 1], 6, 0, effort, CPU).draw(0, lambda _, loss: losses.append(float(loss)))


def test_one_release_holds_every_view_and_a_classifier(release_of, shards, extractor, tmp_path):
    recipe = Release.load(release_of("vpntk")).recipe
    assert {view.name for view in recipe.views} >= set(rounds.SHARES)
    assert sum(view.share for view in recipe.views) == pytest.approx(1)
    assert predict(release_of("vpntk"), shards, out=tmp_path / "labels.csv", extractor=extractor)["accuracy"] > 0.9


def test_the_descent_lowers_the_loss(model, extractor):
    losses = []
    descended(prepared(model, extractor, jitter=0, grain=0), 2, losses)
    assert len(losses) == 24
    assert losses[-1] < losses[0]


def test_each_matched_view_moves_the_pixels(model, extractor):
    alone = {"target": 0, "likeness": 0, "pull": 0, "smoothness": 0}
    nothing = dict.fromkeys(pixels.AIM.weights, 0)
    starts = descended(prepared(model, extractor, weights=nothing, **alone), 0.1)
    for view in nothing:
        moved = descended(prepared(model, extractor, weights=nothing | {view: 1}, **alone), 0.1)
        assert (moved - starts).abs().max() > 1e-3, view


def test_samples_show_their_class_and_outlive_todays_constants(model, extractor, tmp_path, monkeypatch):
    images, labels = drawn(model, tmp_path / "before", extractor)
    assert torch.equal(images.mean((1, 2)).argmax(1), labels)
    monkeypatch.setattr(pixels, "AIM", replace(pixels.AIM, spread=0))
    monkeypatch.setattr(pixels, "PACE", replace(pixels.PACE, rate=1))
    for constants in (rounds.BAND_EDGES, rounds.PHOTOGRAPH, rounds.SECOND_OPTIONS, rounds.SHARES):
        for name in constants:
            monkeypatch.setitem(constants, name, None)
    assert torch.equal(drawn(model, tmp_path / "after", extractor)[0], images)


def test_a_release_with_one_extractor_stores_the_constants_of_its_textures(shards, extractor, tmp_path, monkeypatch):
    embed(shards, tmp_path / "release", epsilon=1000, size=8, preset="vpntk", extractor=extractor)
    fit(tmp_path / "release", tmp_path / "before", extractor=extractor)
    for name in rounds.TEXTURE_OPTIONS:
        monkeypatch.setitem(rounds.TEXTURE_OPTIONS, name, None)
    fit(tmp_path / "release", tmp_path / "after", extractor=extractor)
    before, after = (Model.load(tmp_path / name).prompt.state_dict() for name in ("before", "after"))
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_a_stored_release_is_read_by_its_own_constants(model, release_of, extractor, tmp_path, monkeypatch):
    for constants in (rounds.BAND_EDGES, rounds.PHOTOGRAPH, rounds.SECOND_OPTIONS, rounds.SHARES):
        for name in constants:
            monkeypatch.setitem(constants, name, None)
    fit(release_of("vpntk"), tmp_path / "model", extractor=extractor)
    assert (tmp_path / "model/model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()


def test_a_trained_network_draws_alone_or_as_the_warm_start(release_of, model, extractor, tmp_path):
    assert not Model.load(model).prompt.network.is_trained
    result = fit(release_of("vpntk"), tmp_path / "model", extractor=extractor, steps=3, batch_size=6)
    prompt = prepared(tmp_path / "model", extractor)
    assert result.steps == 3 and prompt.network.is_trained
    losses = []
    alone = descended(prompt, 0.01, losses)
    assert not losses
    assert not torch.allclose(alone, descended(prompt, 0.5))


def test_a_bank_gives_the_starts_and_the_set_says_how_near_it_stays(release_of, extractor, tmp_path):
    (tmp_path / "public").mkdir()
    for number, (image, _) in enumerate(pictures(12, seed=7)):
        Image.fromarray(image).save(tmp_path / "public" / f"{number}.png")
    generator = {"generator": f"folder:{tmp_path / 'public'}", "generator_is_public": True}
    fit(release_of("vpntk"), tmp_path / "model", extractor=extractor, **generator)
    shutil.rmtree(tmp_path / "public")
    bank = Model.load(tmp_path / "model").prompt.bank.float()
    assert bank.mean((1, 3, 4)).argmax(1).tolist() == [0, 1, 2]
    result = sample(tmp_path / "model", tmp_path / "set", count=3, extractor=extractor, effort=0.1)
    assert "bank_nearness" in json.dumps(result)


def test_two_sites_with_grey_images_make_one_set(extractor, tmp_path):
    plan(tmp_path / "plan.json", classes=CLASSES, epsilon=1000, size=8, preset="vpntk", extractor=extractor, grey=True)
    with public_data():
        for site in "01":
            rows = ((image[..., :1] // 3 + 60 * label, label) for image, label in pictures(30, seed=int(site)))
            (tmp_path / f"shards{site}").mkdir()
            write_shards(rows, tmp_path / f"shards{site}", CLASSES, grey=True)
            embed(tmp_path / f"shards{site}", tmp_path / site, plan=tmp_path / "plan.json", extractor=extractor)
    merge([tmp_path / "0", tmp_path / "1"], tmp_path / "merged")
    fit(tmp_path / "merged", tmp_path / "model", extractor=extractor)
    images, labels = drawn(tmp_path / "model", tmp_path / "set", extractor, effort=0.3)
    assert torch.equal(images[..., 0], images[..., 2])
    assert images[labels == 2].mean() > images[labels == 1].mean()


@pytest.mark.parametrize(("side", "steps"), [(8, 12), (32, 48), (64, 71), (112, 90)])
def test_larger_canvases_take_fewer_steps_for_each_pixel(side, steps):
    assert round(side * pixels._towards(pixels.PACE, pixels.FINE_PACE, pixels._fineness(side)).steps) == steps


def test_the_ceiling_turns_down_only_what_exceeds_it():
    bands = Bands(16, **rounds.BAND_EDGES)
    images = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    levels = bands.levels(images)
    assert torch.allclose(bands.limited(images, levels + 1), images, atol=1e-5)
    assert torch.allclose(bands.levels(bands.limited(images, levels - 1)), levels - 1, atol=0.01)


def test_it_needs_an_extractor_and_says_so_before_the_charge(tmp_path):
    shards = make_shards(tmp_path / "shards")
    with pytest.raises(UserError, match="needs an extractor"):
        embed(shards, tmp_path / "release", epsilon=1, preset="vpntk", size=8, extractor="none")
    assert not (shards / "ledger.json").exists() or not json.loads((shards / "ledger.json").read_text())["charges"]


def test_the_second_extractor_comes_unasked_only_beside_the_presets_own():
    preset = load_preset("vpntk")
    assert second_extractor("vpntk", preset, preset.extractor, None) == "timm/resnet18.a1_in1k"
    assert second_extractor("vpntk", preset, preset.extractor, "none") is None
    assert second_extractor("vpntk", preset, "a/folder", None) is None
    assert unseen_model([preset.extractor, preset.second_extractor]) == "timm/resnet50.a1_in1k"


@pytest.mark.parametrize(("preset", "cause"), [("images", "reads no second"), ("vpntk", "as --second-extractor")])
def test_a_second_extractor_that_cannot_serve_is_refused_before_the_charge(preset, cause, shards, extractor, tmp_path):
    with pytest.raises(UserError, match=cause):
        embed(shards, tmp_path / "out", epsilon=1, preset=preset, extractor=extractor, second_extractor="no/such")
    assert not (shards / "ledger.json").exists()


def test_a_second_extractor_is_pinned_by_its_weights_and_is_no_fair_judge(shards, extractor, tmp_path, monkeypatch):
    second = save_random_extractor(tmp_path / "second", "test_efficientnet")
    terms = {"epsilon": 1000, "size": 8, "preset": "vpntk", "extractor": extractor, "second_extractor": second}
    plan(tmp_path / "plan.json", classes=CLASSES, **terms)
    with pytest.raises(UserError, match="copy of it with --second-extractor"):
        embed(shards, tmp_path / "release", plan=tmp_path / "plan.json", extractor=extractor)
    embed(shards, tmp_path / "release", plan=tmp_path / "plan.json", extractor=extractor, second_extractor=second)
    assert str(tmp_path) not in (tmp_path / "release/release.json").read_text()

    monkeypatch.setattr(local_names, "recall", lambda key: None)  # As on another machine.
    for wrong in (None, extractor):
        with pytest.raises(UserError, match="--second-extractor"):
            fit(tmp_path / "release", tmp_path / "model", extractor=extractor, second_extractor=wrong)
    fit(tmp_path / "release", tmp_path / "model", extractor=extractor, second_extractor=second)
    drawn(tmp_path / "model", tmp_path / "set", extractor, second_extractor=second, effort=0.1)
    assert evaluate(tmp_path / "set", test=shards, classifier="linear", extractor=second, fidelity=0).own_extractor
