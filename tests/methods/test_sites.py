import shutil
from dataclasses import replace

import pytest
import torch

from support import CLASSES, PRESETS, charges, make_shards
from vpntk_dist import UserError, embed, fit, inspect, merge, plan, predict, sample
from vpntk_dist.commands.sites import pooled
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.release.recipe import Recipe, ViewSpec
from vpntk_dist.release.release import Release


def other_site(release, out):
    """A release by the same plan with other noise, for less than it costs to embed."""
    own = Release.load(release)
    sums = {name: t + own.noise_std * torch.randn_like(t) for name, t in own.sums.items()}
    replace(own, sums=sums, record={}).save(out)
    return out


def test_a_merged_release_adds_up_predicts_and_states_its_guarantee(sites, tmp_path):
    result = merge([sites / "0", sites / "1"], tmp_path / "both")
    both, parts = Release.load(tmp_path / "both"), [Release.load(sites / name) for name in "01"]
    torch.testing.assert_close(both.counts(), parts[0].counts() + parts[1].counts())
    assert inspect(tmp_path / "both")["noise_std"] == pytest.approx(parts[0].noise_std * 2**0.5)
    assert result.epsilon == 50
    assert Guarantee(result.epsilon_at_two_sites).sigma == pytest.approx(Guarantee(50).sigma / 2**0.5, rel=1e-4)
    statement = (tmp_path / "both/PRIVACY.md").read_text()
    assert "at two sites" in statement and all(part.record["id"] in statement for part in parts)
    assert predict(tmp_path / "both", sites / "shards0", tmp_path / "out.csv").accuracy > 0.95
    assert merge([sites / "1", sites / "0"], tmp_path / "swapped").id == result.id
    assert merge([tmp_path / "both", other_site(sites / "0", tmp_path / "third")], tmp_path / "all").sites == 3
    with pytest.raises(UserError, match="same site"):
        merge([tmp_path / "both", sites / "1"], tmp_path / "twice")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_fits_and_samples_once_merged(preset, release_of, extractor, tmp_path):
    merge([release_of(preset), other_site(release_of(preset), tmp_path / "other")], tmp_path / "both")
    fit(tmp_path / "both", tmp_path / "model", steps=1, batch_size=12, bank=2, extractor=extractor)
    assert sample(tmp_path / "model", tmp_path / "set", count=6).count == 6
    assert "merged from those of 2 sites" in (tmp_path / "set/PRIVACY.md").read_text()


def test_moments_about_each_sites_centre_are_moved_to_the_common_one():
    views = (
        ViewSpec("count", "count", 0.1),
        ViewSpec("centre", "mean", 0.1, radius=9, by_class=False),
        ViewSpec("mean", "mean", 0.2, radius=7, centre="centre", round=1),
        ViewSpec("outer", "outer", 0.3, radius=7, centre="centre", round=1),
        ViewSpec("total", "outer", 0.3, radius=7, centre="centre", round=1, by_class=False),
    )
    recipe = Recipe("own", 2, 0, views, None)

    def exact(images, labels):
        feature_map = FeatureMap(recipe, 2, Compute(torch.device("cpu")))
        release = Release(recipe, Guarantee(100), ("a", "b"), {})
        for round in recipe.rounds:
            feature_map.adapt(release, round)
            sums = feature_map.sums(recipe.views_of(round), {"pixels": images}, labels, torch.ones(len(labels)))
            release.sums.update({name: t.double() * recipe.view(name).scale for name, t in sums.items()})
        return release

    images = torch.rand(60, 3, 2, 2, generator=torch.Generator().manual_seed(0)) / 2
    images[:20] += 0.5
    labels = (torch.arange(60) % 4 == 0).long()
    merged = pooled([exact(images[:20], labels[:20]), exact(images[20:], labels[20:])])
    torch.testing.assert_close(merged.sums, exact(images, labels).sums, atol=1e-4, rtol=1e-3)


def test_merge_refuses_copies_and_other_plans(sites, release_of, tmp_path):
    shutil.copytree(sites / "0", tmp_path / "copy")
    faults = {"same site": [tmp_path / "copy"], "differ in epsilon": [release_of("dp-merf")], "two or more": []}
    for message, others in faults.items():
        with pytest.raises(UserError, match=message):
            merge([sites / "0", *others], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_embed_refuses_what_departs_from_the_plan_before_any_charge(sites, shards, tmp_path):
    planned, out = sites / "plan.json", tmp_path / "out"
    plan(tmp_path / "grey.json", classes=CLASSES, epsilon=1, preset="images", size=8, grey=True)
    reordered = make_shards(tmp_path / "reordered", classes=CLASSES[::-1])
    for message, source, options in [
        ("sets --epsilon to 50", shards, {"plan": planned, "epsilon": 1}),
        ("in that order", reordered, {"plan": planned}),
        ("with --grey", shards, {"plan": tmp_path / "grey.json"}),
        ("is not a plan", shards, {"plan": sites / "0/release.json"}),
        ("--epsilon", shards, {}),
    ]:
        with pytest.raises(UserError, match=message):
            embed(source, out, **options)
        assert not charges(source)


def test_a_plan_names_no_folder_and_insists_on_its_weights(shards, extractor, tmp_path):
    plan(tmp_path / "plan.json", classes=CLASSES, epsilon=1, preset="paper", size=8, extractor=extractor)
    assert extractor not in (tmp_path / "plan.json").read_text()
    with pytest.raises(UserError, match="Give your copy"):
        embed(shards, tmp_path / "out", plan=tmp_path / "plan.json")
    assert embed(shards, tmp_path / "out", plan=tmp_path / "plan.json", extractor=extractor).epsilon == 1
