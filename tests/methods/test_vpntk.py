"""The `vpntk` preset, with a very small extractor that has random weights."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from support import CLASSES, make_shards, pictures
from vpntk_dist import embed, fit, merge, plan, predict, sample
from vpntk_dist.common import local_names
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.drawing.sampling import Sampler
from vpntk_dist.engine.feature_map import Compute, open_feature_map, signal_names
from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.engine.prompts import Context
from vpntk_dist.engine.releasing.presets import chosen_extractors, load_preset, make_recipe
from vpntk_dist.engine.resampling import enlarged_in_bytes, filled, moving, resampled, resize, resizing
from vpntk_dist.engine.signals import taps
from vpntk_dist.engine.weights import save_random_extractor
from vpntk_dist.methods.vpntk import tuning
from vpntk_dist.methods.vpntk.aims import Block, RowAim
from vpntk_dist.methods.vpntk.canvas import Canvas
from vpntk_dist.methods.vpntk.descent import canvas_sides, judging
from vpntk_dist.methods.vpntk.goal import Estimate
from vpntk_dist.methods.vpntk.loss import Pass
from vpntk_dist.methods.vpntk.signals import Bands, centre
from vpntk_dist.privacy.register import public_data
from vpntk_dist.release.recipe import FIRST, SECOND
from vpntk_dist.release.release import Release
from vpntk_shards import decode_square, open_shards, write_shards

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model(release_of, extractor, tmp_path_factory):
    out = tmp_path_factory.mktemp("vpntk") / "model"
    fit(release_of("vpntk"), out, extractor=extractor)
    return out


def drawn(model, out, count=6, side=8, effort=0.2, **options):
    """A set's pixels [n, side, side, 3], and its labels."""
    sample(model, out, count=count, effort=effort, **options)
    rows = list(open_shards(out).read(0))
    images = torch.stack([torch.tensor(decode_square(row.data, side)) for row in rows])
    return images.float(), torch.tensor([row.label for row in rows])


def prepared(model, **changes):
    loaded = Model.load(model)
    release = loaded.read_release(model)
    feature_map = open_feature_map(release, Compute(CPU, training=True))
    loaded.prompt.tuning = replace(loaded.prompt.tuning, **changes)
    loaded.prompt.prepare(Context(release, feature_map, loaded.settings, Ranks.alone()))
    return loaded.prompt


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def test_one_release_holds_every_view_and_a_classifier(release_of, shards, extractor, tmp_path):
    recipe = Release.load(release_of("vpntk")).recipe
    assert sum(view.share for view in recipe.views) == pytest.approx(1)
    assert predict(release_of("vpntk"), shards, out=tmp_path / "labels.csv", extractor=extractor)["accuracy"] > 0.9


def test_each_extractor_is_read_at_sides_that_it_was_trained_for(tmp_path):
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=3, num_attention_heads=1, image_size=518)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "first")
    (tmp_path / "first/preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": 224, "width": 224}}))
    first = str(tmp_path / "first")
    second = save_random_extractor(tmp_path / "second", "test_resnet", side=224)

    def sides(size, **facts):
        recipe, _ = make_recipe("vpntk", size, first, 0, **facts)
        read = taps(signal_names(recipe.views), recipe.signals)
        return recipe.extractor.side, [sorted({t.side for t in read if t.role == r and t.side}) for r in recipe.by_role]

    assert sides(None, second_extractor=second) == (224, [[98], [56, 112, 224]])
    assert sides(512, second_extractor=second) == (224, [[98], [56, 112, 224, 448]])
    assert sides(32, second_extractor=second, extractor_size=98) == (98, [[98], [56, 112]])
    assert sides(64, second_extractor=second) == (224, [[98], [56, 112, 224]])
    assert sides(256) == (224, [[98, 224]])
    assert make_recipe("features", 32, first, 0)[0].extractor.side == 224
    assert make_recipe("paper", 64, second, 0)[0].extractor.side == 64


def test_each_octave_is_judged_at_its_own_side_and_the_one_below():
    passes = [Pass(role, side, [], []) for role, side in [(FIRST, 98), (SECOND, 56), (SECOND, 112), (SECOND, 224)]]
    assert [canvas_sides(size) for size in (32, 64, 224, 256)] == [[32], [64], [56, 112, 224], [64, 128, 256]]
    judges = [[own.side for own in judging(passes, side, side == 256)] for side in canvas_sides(256)]
    assert judges == [[98, 56], [98, 56, 112], [98, 112, 224]]
    assert [own.side for own in judging(passes[:3], 32, True)] == [98, 56, 112]


@pytest.mark.parametrize("enlarging", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("before", "after"), [(32, 98), (256, 98), (56, 56)])
def test_the_matrices_resize_as_the_private_pass_does(before, after, enlarging):
    images = 0.25 + random(2, 3, before, before) / 2
    matrix = resizing(before, after, enlarging)
    assert torch.allclose(resampled(images, matrix, matrix), resize(images, after, enlarging), atol=1e-5)


def test_small_images_are_enlarged_as_pillow_does_it():
    """Only a tie may be rounded the other way. Without the rounding, `predict` and an export differ on dark scans."""
    canvas = (255 * random(4, 40, 40, 3)).byte()
    sides = [1, 13, 40]
    *images, unreadable = filled(canvas, torch.tensor([*sides, 0]), "bicubic")
    assert not unreadable.any()
    for stored, side, image in zip(canvas, sides, images, strict=False):
        small = stored[:side, :side]
        expected = torch.tensor(np.array(Image.fromarray(small.numpy()).resize((40, 40), Image.Resampling.BICUBIC)))
        for enlarged in (image, enlarged_in_bytes(small.permute(2, 0, 1)[None] / 255, 40, "bicubic")[0]):
            misses = (255 * enlarged.permute(1, 2, 0) - expected).abs()
            assert misses.max() < 1.01 and misses.mean() < 0.01


def test_resize_enlarges_by_the_cubic_of_pillow():
    small = (64 + 128 * random(13, 13, 3)).byte()
    expected = torch.tensor(np.array(Image.fromarray(small.numpy()).resize((40, 40), Image.Resampling.BICUBIC)))
    image = resize(small.permute(2, 0, 1)[None] / 255, 40, "bicubic")[0]
    assert (255 * image.permute(1, 2, 0) - expected).abs().max() < 1.2


def test_the_matrices_zoom_and_shift_as_a_bicubic_sampler_does():
    images = random(1, 1, 40, 40)
    rows, columns = moving(40, torch.tensor(1.03), torch.tensor([0.02, -0.04]))
    places = F.affine_grid(torch.tensor([[[1.03, 0, -0.08], [0, 1.03, 0.04]]]), images.shape, align_corners=False)
    expected = F.grid_sample(images, places, mode="bicubic", align_corners=False)
    assert torch.allclose(resampled(images, rows, columns)[..., 5:-5, 5:-5], expected[..., 5:-5, 5:-5], atol=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_canvas_turns_down_only_the_bands_that_exceed_its_ceiling(channels):
    bands = Bands(16, **tuning.BAND_EDGES)
    images = 0.25 + random(2, channels, 16, 16) / 2
    own = bands.levels(images)[:, :channels].exp() / 16
    canvas = Canvas(bands, 2, channels, tuning.Tuning())
    canvas.load(images, own * 1.1)
    assert torch.allclose(canvas.pixels, images, atol=1e-5)
    canvas.load(images, own / 2)
    assert torch.allclose(bands.levels(canvas.pixels)[:, :channels].exp() / 16, own / 2, rtol=0.02)


def test_a_prompt_that_nothing_asks_for_decays_and_grain_is_smoothed():
    bands = Bands(32, **tuning.BAND_EDGES)
    edge = 0.3 + 0.4 * (torch.arange(32) > 15).expand(1, 3, 32, 32)
    grainy = edge + (random(1, 3, 32, 32) - 0.5) / 10

    def moved(start, **changes):
        canvas = Canvas(bands, 1, 3, replace(tuning.Tuning(), **changes))
        canvas.load(start, 2 * bands.levels(grainy).exp() / 32)
        canvas.pixels.data.copy_(grainy)
        canvas.rates.fill_(0.05)
        for _ in range(20):
            canvas.step()
        return (canvas.pixels - edge).diff(dim=2).std() / (grainy - edge).diff(dim=2).std()

    assert moved(edge, smoothness=0, decay=2) < 0.3
    assert moved(grainy, decay=0, colour_decay=0) < 0.8


@pytest.mark.parametrize("is_aligned", [True, False])
def test_only_aligned_images_get_their_outline_into_the_starts(is_aligned, extractor, tmp_path, monkeypatch):
    monkeypatch.setattr("vpntk_dist.methods.vpntk.pixels.EXAMPLES", 12)
    pattern = (random(32, 32, 1) > 0.5).byte() * 60
    shifts = [(0, 0) if is_aligned else divmod(37 * number, 32) for number in range(150)]
    rows = zip(pictures(150, size=32), shifts, strict=True)
    images = ((image // 2 + pattern.roll(shift, (0, 1)).numpy(), label) for (image, label), shift in rows)
    (tmp_path / "shards").mkdir()
    write_shards(images, tmp_path / "shards", CLASSES)
    with public_data():
        embed(tmp_path / "shards", tmp_path / "release", epsilon=1e6, size=32, extractor=extractor, workers=0)
    fit(tmp_path / "release", tmp_path / "model")
    pull = Model.load(tmp_path / "model").prompt.tuning.pull
    assert pull == tuning.ALIGNED_TUNING["pull"] if is_aligned else pull < 1.5 * tuning.Tuning.pull
    samples, _ = drawn(tmp_path / "model", tmp_path / "set", side=32, effort=0.01)
    likeness = torch.stack([samples.mean((0, 3)).flatten(), pattern.flatten()]).corrcoef()[0, 1]
    assert (likeness > 0.5) == is_aligned


def row_aim(release, gains=1.0, **changes):
    """That of a release's first row of statistics, with its first two coordinates as the leading directions."""
    feature_map = open_feature_map(release, Compute(CPU))
    spec = next(view for view in release.recipe.views if view.name.startswith("mean("))
    means = release.mean(spec.name)[0].float()
    estimate = Estimate(means, torch.eye(2, means.shape[1]), torch.ones(3, 3) * gains)
    settings = replace(tuning.Tuning(), guidance=1, **changes)
    return RowAim(estimate, torch.ones(3) / 3, settings, feature_map.maker(spec.signal)), feature_map, means


def test_an_aim_undoes_the_centring_of_its_class_means(release_of):
    aim, feature_map, _ = row_aim(Release.load(release_of("vpntk")))
    images, labels = zip(*pictures(90), strict=True)
    pixels = resize(torch.stack([torch.tensor(image) for image in images]).permute(0, 3, 1, 2) / 255, 8)
    rows = feature_map.signals(pixels, [aim.signal])[aim.signal]
    assert torch.cdist(rows, aim.homes).argmin(1).tolist() == list(labels)


def test_a_direction_counts_as_far_as_the_filter_kept_it(release_of):
    aim, _, means = row_aim(Release.load(release_of("vpntk")), torch.tensor([1, 0.5, 0]), least_trust=0.2)
    trust = torch.tensor([1, 0.6, 0.2, 0.2])
    steps = torch.eye(4, means.shape[1])
    assert torch.allclose(torch.stack([aim.of_classes(aim.goal + step)[0] for step in steps]), trust, atol=1e-5)
    overall = means.mean(0)
    assert torch.allclose((aim.goal - overall)[:, :4] * trust, (means - overall)[:, :4], atol=1e-5)


def test_each_image_is_asked_to_lean_its_own_way_between_the_classes(release_of):
    aim, _, means = row_aim(Release.load(release_of("vpntk")), leaning=3**0.5)
    labels = torch.zeros(2, dtype=torch.int64)
    members = F.one_hot(labels, 3).T.float()
    block = Block(labels, members, members / 2, torch.tensor([[0.0, 1, 0], [0, 0, 1]]))

    def loss(rows):
        return float(aim.of_leanings(rows, block).sum())

    assert loss(means[[1, 2]]) < 1e-6
    assert loss(means[[2, 1]]) > loss(means[[0, 0]]) > 0.01


def test_each_centring_brings_the_centre_nearer_at_a_noise_that_defeats_one():
    generator = torch.Generator().manual_seed(0)
    rows = F.normalize(1 + random(512) + 0.1 * torch.randn(500, 512, generator=generator))
    errors = []
    for _ in range(tuning.CENTRINGS):
        noise = torch.tensor([[0.03]])
        rows = F.normalize(rows - centre(rows.mean(0) + noise * torch.randn(1, 512, generator=generator), noise))
        errors.append(float(rows.mean(0).norm()))
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.7 * errors[0]


def test_the_descent_lowers_the_loss_of_every_pass(model):
    prompt = prepared(model, jitter=0, guidance=1, pull=1, smoothness=0, leaning=0)
    labels = torch.tensor([0, 0, 1, 1, 2, 2])

    def losses(effort):
        sampler = Sampler(prompt, [1, 1, 1], 6, 0, effort, CPU)
        images = sampler.draw(0, lambda *_, **__: None)
        return [float(own.loss(images, labels, torch.zeros(6, 3))) for own in prompt._passes]

    assert all(after < before for before, after in zip(losses(0.01), losses(1), strict=True))


def test_samples_show_their_class_and_outlive_todays_constants(model, release_of, tmp_path, monkeypatch):
    images, labels = drawn(model, tmp_path / "before")
    assert torch.equal(images.mean((1, 2)).argmax(1), labels)
    for constants in (tuning.BAND_EDGES, tuning.PHOTOGRAPH, tuning.SHARES):
        for name in constants:
            monkeypatch.setitem(constants, name, None)
    fit(release_of("vpntk"), tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").read_bytes() == (model / "model.safetensors").read_bytes()
    monkeypatch.setattr(tuning, "TOLERANCE", 1)
    assert torch.equal(drawn(model, tmp_path / "after")[0], images)


def test_the_last_octave_adds_detail_and_a_smaller_size_stops_before_it(extractor, tmp_path, monkeypatch):
    monkeypatch.setattr("vpntk_dist.methods.vpntk.pixels.EXAMPLES", 12)
    (tmp_path / "shards").mkdir()
    write_shards(pictures(6, size=96), tmp_path / "shards", CLASSES)
    with public_data():
        embed(tmp_path / "shards", tmp_path / "release", epsilon=1e6, size=96, extractor=extractor, workers=0)
    fit(tmp_path / "release", tmp_path / "model")
    large, _ = drawn(tmp_path / "model", tmp_path / "large", count=3, side=96)
    sides = []
    monkeypatch.setattr(Canvas, "step", lambda self, step=Canvas.step: (sides.append(self.side), step(self)))
    small, _ = drawn(tmp_path / "model", tmp_path / "small", count=3, side=48, size=48)
    assert set(sides) == {48} and small.shape == (3, 48, 48, 3)
    bands = Bands(96, **tuning.BAND_EDGES)
    finest = [bands.levels(images.permute(0, 3, 1, 2) / 255)[:, 0, -1].mean() for images in (large, small)]
    assert finest[0] > finest[1] + 1


def test_a_bank_gives_the_starts_and_the_set_says_how_near_it_stays(release_of, extractor, tmp_path):
    (tmp_path / "public").mkdir()
    for number, (image, _) in enumerate(pictures(12, seed=7)):
        Image.fromarray(image).save(tmp_path / "public" / f"{number}.png")
    generator = {"generator": f"folder:{tmp_path / 'public'}", "generator_is_public": True}
    fit(release_of("vpntk"), tmp_path / "model", extractor=extractor, **generator)
    shutil.rmtree(tmp_path / "public")
    bank = Model.load(tmp_path / "model").prompt.starts.bank.float()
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
    images, labels = drawn(tmp_path / "model", tmp_path / "set")
    assert torch.equal(images[..., 0], images[..., 2])
    assert images[labels == 2].mean() > images[labels == 1].mean()


def test_it_needs_an_extractor_and_says_so_before_the_charge(tmp_path):
    shards = make_shards(tmp_path / "shards")
    with pytest.raises(UserError, match="needs an extractor"):
        embed(shards, tmp_path / "release", epsilon=1, size=8, extractor="none")
    assert not (shards / "ledger.json").exists() or not json.loads((shards / "ledger.json").read_text())["charges"]


def test_the_second_extractor_comes_unasked_only_beside_the_presets_own():
    preset = load_preset("vpntk")
    assert chosen_extractors("vpntk", preset, {FIRST: None})[SECOND] == "timm/resnet18.a1_in1k"
    assert chosen_extractors("vpntk", preset, {FIRST: None, SECOND: "none"}) == {FIRST: preset.extractor}
    assert chosen_extractors("vpntk", preset, {FIRST: "a/folder"}) == {FIRST: "a/folder"}


@pytest.mark.parametrize(("preset", "cause"), [("images", "reads no second"), ("vpntk", "as --second-extractor")])
def test_a_second_extractor_that_cannot_serve_is_refused_before_the_charge(preset, cause, shards, extractor, tmp_path):
    with pytest.raises(UserError, match=cause):
        embed(shards, tmp_path / "out", epsilon=1, preset=preset, extractor=extractor, second_extractor="no/such")
    assert not (shards / "ledger.json").exists()


def test_a_second_extractor_is_pinned_by_its_weights(shards, extractor, tmp_path, monkeypatch):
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
    images, labels = drawn(tmp_path / "model", tmp_path / "set", extractor=extractor, second_extractor=second)
    assert torch.equal(images.mean((1, 2)).argmax(1), labels)
