"""The rules of docs/explanation/guarantee.md. `break_rules.py` breaks each in turn, to show that its test fails."""

import json
import math
import random

import numpy as np
import pytest
import torch

from support import CLASSES, PRESETS, SMALL, charges, exact_sums, flat, make_reader, make_shards, pictures
from vpntk_dist import UserError, embed, fit, pack, sample
from vpntk_dist.commands.checks import neighbours
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.releasing import job, private_pass
from vpntk_dist.privacy.noise import add_noise
from vpntk_dist.release.release import Release
from vpntk_shards import write_folders, write_shards


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_rule_1_a_row_adds_a_norm_of_at_most_1(preset, backend, shards, extractor):
    feature_map = make_reader(shards, preset, extractor, size=4, backend=backend).feature_map
    specs, device = feature_map.recipe.views, feature_map.compute.device
    assert sum(spec.share for spec in specs) == pytest.approx(1, abs=1e-12)
    assert feature_map.recipe.largest_norm == pytest.approx(1, abs=1e-12)
    label, weight = torch.ones(1, dtype=torch.int64, device=device), torch.ones(1, device=device)
    for spec in {(spec.kind, spec.signal): spec for spec in specs}.values():
        row = torch.randn(1, *feature_map.views[spec.name].shape, generator=torch.Generator().manual_seed(0)).to(device)
        scaled = ({spec.signal: row * scale} for scale in (1, 0, 1e4, 1e30, math.inf, math.nan))
        norms = torch.stack([feature_map.sums([spec], s, label, weight)[spec.name].double().norm() for s in scaled])
        assert norms[0] > 0 and (norms <= 1).all(), spec.name


def test_rule_2_each_image_counts_once(tmp_path):
    shards = make_shards(tmp_path / "shards", 301, shard_size=280)
    for workers, batch_size in [(0, 5), (2, 256)]:  # Batches of 5 leave one image over in a block of 256.
        counts = exact_sums(shards, workers=workers, batch_size=batch_size)["count"][:, 0] / math.sqrt(0.01)
        assert counts.tolist() == pytest.approx([101, 100, 100], rel=1e-5)


@pytest.mark.parametrize("blocks", [[0, 1], [0, 1, 1], [0, 0, 2], [0, 1, 2, 2]])
def test_rule_2_a_block_missed_or_repeated_stops_the_release(blocks, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(private_pass, "share_blocks", lambda *_: [blocks])
    with pytest.raises(UserError, match="exactly once"):
        embed(shards, tmp_path / "release", epsilon=1, **SMALL)
    assert not (tmp_path / "release").exists() and not charges(shards)


@pytest.mark.parametrize("preset", PRESETS)
def test_rule_2_a_person_adds_at_most_1(preset, tmp_path, extractor):
    crowd = neighbours.crowd(8, 2)
    person = [(np.full((8, 8, 3), 250), int(number == 0)) for number in range(23)]
    sets = [neighbours.packed(units, tmp_path / str(len(units))) for units in (crowd, [*crowd, person])]
    without, with_person = (flat(exact_sums(shards, preset, extractor, unit="person")) for shards in sets)
    assert 0.5 < (with_person - without).norm() <= 1


@pytest.mark.parametrize("preset", ["paper", "images"])
def test_rule_3_no_sample_affects_another(preset, tmp_path, extractor):
    images = [image for image, _ in pictures(9, 1)]
    sums = []
    for number, other in enumerate([images[0] * 0, images[0] * 0 + 255]):
        (folder := tmp_path / str(number)).mkdir()
        write_shards([(other, 1), *((image, 0) for image in images)], folder, CLASSES)
        by_class = {name: t for name, t in exact_sums(folder, preset, extractor).items() if len(t) > 1}
        # A sample's gradient reaches every class's row of the classifier's head.
        by_class = {name: t for name, t in by_class.items() if not name.startswith("teacher_step")}
        sums.append(flat({name: t[0] for name, t in by_class.items()}))
    assert torch.equal(*sums)


def test_rule_3_an_unreadable_or_infinite_sample_adds_zero(tmp_path, extractor):
    crowd = neighbours.crowd(8, 1)
    clean = neighbours.packed(crowd, tmp_path / "clean")
    spoilt = neighbours.packed([*crowd, [(None, 0)], [(np.full((8, 8, 3), 255), 1)]], tmp_path / "spoilt")
    reader = make_reader(spoilt, "paper", extractor)
    overflowing = lambda images: torch.where(images.mean((1, 2, 3), keepdim=True) > 0.99, math.inf, images)  # noqa: E731
    reader.feature_map.extract = lambda images, names: reader.feature_map.extractor(overflowing(images), names)
    found = private_pass.sum_round(reader, 0, "image", Ranks.alone())
    assert found.unreadable == 2
    assert torch.allclose(flat(found.sums), flat(exact_sums(clean, "paper", extractor)), atol=1e-6)


def test_rule_4_one_all_reduce_and_one_draw_for_each_number(shards, tmp_path, monkeypatch):
    events, reduce = [], Ranks.sum
    monkeypatch.setattr(Ranks, "sum", lambda self, tensor: events.append("sum") or reduce(self, tensor))
    monkeypatch.setattr(job, "add_noise", lambda sums, std: events.append(sums.size) or add_noise(sums, std))
    embed(shards, tmp_path / "release", epsilon=1, **SMALL)
    assert events[0] == "sum" and events.count("sum") == 2  # One for each round.
    assert sum(event for event in events if event != "sum") == len(flat(Release.load(tmp_path / "release").sums))


@pytest.mark.parametrize("adjacency", ["replace", "add-remove"])
def test_rule_5_two_releases_differ_by_exactly_the_calibrated_noise(adjacency, shards, tmp_path, extractor):
    releases = []
    for name in "ab":
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        options = {"preset": "paper", "size": 8, "extractor": extractor, "adjacency": adjacency}
        embed(shards, tmp_path / name, epsilon=1, seed=0, budget=2, **options)
        releases.append(flat(Release.load(tmp_path / name).sums))
    std = 3.7306316348 * (2 if adjacency == "replace" else 1)
    exact, tolerance = flat(exact_sums(shards, "paper", extractor)), 6 / math.sqrt(len(releases[0]))
    for noise in (releases[0] - exact, (releases[0] - releases[1]) / math.sqrt(2)):
        assert abs(noise.mean()) < std * tolerance and noise.std() == pytest.approx(std, rel=tolerance)


@pytest.mark.parametrize("std", [1e-4, 1, 7.46, 1e5])
def test_rule_5_no_low_bits_survive(std):
    noisy = add_noise(np.linspace(0, 1, 20_000), std)
    step = np.diff(np.unique(noisy)).min()
    assert std / 2**10 <= step <= std / 2**8 and math.log2(step).is_integer() and not (noisy % step).any()


def test_rule_6_only_noisy_values_leave(tmp_path, extractor):
    public = []
    for name, count in [("secret-one", 40), ("secret-two", 77)]:
        (source := tmp_path / name).mkdir()
        write_folders(pictures(count, 2, seed=count), source, CLASSES)
        pack(source, tmp_path / f"{name}-shards", classes=CLASSES)
        out = tmp_path / f"{name}-public"
        embed(tmp_path / f"{name}-shards", out / "release", epsilon=1, preset="images", size=8, extractor=extractor)
        fit(out / "release", out / "model", steps=1, batch_size=12)
        sample(out / "model", out / "synthetic", count=5)
        for file in out.glob("*/*"):
            assert b"secret-one" not in file.read_bytes() and str(tmp_path.parent).encode() not in file.read_bytes()
        public.append({file.name: file.read_bytes() for file in (out / "release").iterdir()})
        release = Release.load(out / "release")
        assert all(sums[-1].any() for sums in release.sums.values())  # The empty class too.
        assert json.loads(public[-1]["release.json"])["teacher_recall"] == release.describe()["teacher_recall"]
    for files in public:  # The release's random name, and what follows from it and from the noisy sums.
        description = json.loads(files["release.json"])
        files["PRIVACY.md"] = files["PRIVACY.md"].replace(description["record"].pop("id").encode(), b"")
        files["release.json"] = description | {"checksums": None, "teacher_recall": None}
    assert [name for name in public[0] if public[0][name] != public[1][name]] == ["release.safetensors"]
    assert len(public[0]["release.safetensors"]) == len(public[1]["release.safetensors"])


def test_rule_6_class_names_must_be_public(tmp_path):
    (source := tmp_path / "source").mkdir()
    write_folders(pictures(6), source, CLASSES)
    pack(source, tmp_path / "shards")
    with pytest.raises(UserError, match="--classes-are-public"):
        embed(tmp_path / "shards", tmp_path / "release", epsilon=1, **SMALL)
    embed(tmp_path / "shards", tmp_path / "release", epsilon=1, classes_are_public=True, **SMALL)
    assert json.loads((tmp_path / "release" / "release.json").read_text())["classes"] == sorted(CLASSES)


def test_rule_7_the_charge_is_on_disk_before_any_noise(shards, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(job, "add_noise", lambda *noise: seen.append(len(charges(shards))) or add_noise(*noise))
    embed(shards, tmp_path / "release", epsilon=1, **SMALL)
    assert set(seen) == {1}
    before = (tmp_path / "release" / "release.safetensors").read_bytes()
    with pytest.raises(UserError, match="already exists"):
        embed(shards, tmp_path / "release", epsilon=1, **SMALL)
    assert (tmp_path / "release" / "release.safetensors").read_bytes() == before and len(charges(shards)) == 1


def test_rule_8_what_is_outside_the_guarantee_is_labelled(shards, tmp_path, caplog):
    assert "PRIVATE" in embed(shards, epsilon=1, dry_run=True, **SMALL)["private"]
    assert "little is protected" not in caplog.text and "Private: δ" not in caplog.text
    embed(shards, tmp_path / "release", epsilon=21, delta=1 / 60, **SMALL)
    assert "little is protected" in caplog.text and "Private: δ" in caplog.text
