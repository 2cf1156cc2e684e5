import errno
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import SMALL, charges, exact_sums, flat, pictures
from vpntk_dist import ShardError, UserError, embed, pack
from vpntk_dist.commands.checks import neighbours
from vpntk_dist.common import monitor
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.releasing import decoding
from vpntk_dist.release.release import Release
from vpntk_shards import atomic


@pytest.mark.parametrize("preset", ["paper", "features", "images"])
def test_a_release_holds_the_sums_that_it_describes(preset, shards, tmp_path, extractor):
    embed(shards, tmp_path / "release", epsilon=1e8, preset=preset, size=8, extractor=extractor)
    release, description = (
        Release.load(tmp_path / "release"),
        json.loads((tmp_path / "release/release.json").read_text()),
    )
    expected = exact_sums(shards, preset, extractor, release=release)
    assert (flat(release.sums) - flat(expected)).std() == pytest.approx(description["noise_std"], rel=0.1)
    assert {"format_version", "epsilon", "delta", "classes", "unit", "adjacency", "preprocessing"} <= set(description)
    tensors = read_tensors(tmp_path / "release/release.safetensors")
    assert all(len(sums) == 3 for name, sums in tensors.items() if name.startswith("sum."))
    assert "What is not protected" in (tmp_path / "release/PRIVACY.md").read_text()
    assert not list(shards.glob(".partial*"))


def test_both_back_ends_give_the_same_sums(shards, extractor):
    triton, twin = (flat(exact_sums(shards, "paper", extractor, batch_size=32, backend=b)) for b in ("triton", "torch"))
    assert (triton - twin).norm() < 1e-3 * twin.norm()


def test_images_are_decoded_once_for_two_rounds_and_not_at_all_with_a_cache(shards, tmp_path, extractor, monkeypatch):
    decoded, decode = [], decoding.decode_square
    monkeypatch.setattr(decoding, "decode_square", lambda *image: decoded.append(1) or decode(*image))
    options = {"epsilon": 1, "preset": "features", "size": 8, "extractor": extractor, "workers": 0, "budget": 2}
    for name, cache, total in [("a", None, 60), ("b", tmp_path / "cache", 120), ("c", tmp_path / "cache", 120)]:
        embed(shards, tmp_path / name, cache=cache, **options)
        assert len(decoded) == total


def test_the_profile_splits_the_time_and_tensorboard_gets_only_released_values(shards, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(monitor, "LINE_SECONDS", 1e-9)
    caplog.set_level("INFO", "vpntk")
    result = embed(shards, tmp_path / "out", epsilon=1, profile=True, tensorboard=tmp_path / "board", **SMALL)
    assert "embed, round 1: image 25 of 60" in caplog.text and "images/s, memory" in caplog.text
    assert all(result.seconds[name] > 0 for name in ("decoding", "extractor", "kernels", "writing"))
    assert "aten::" in Path(result.trace).read_text() and not Path(result.trace).is_relative_to(tmp_path / "out")

    board = EventAccumulator(str(tmp_path / "board/out")).Reload()
    curves = {name: [point.value for point in board.Scalars(name)] for name in board.Tags()["scalars"]}
    release = Release.load(tmp_path / "out")
    rounds = [flat({view.name: release.sums[view.name] for view in release.recipe.views_of(n)}) for n in (0, 1)]
    ratios = [float((sums.square().mean() / release.noise_std**2 - 1).clamp_min(0).sqrt()) for sums in rounds]
    assert curves.keys() == {"embed/budget_share", "embed/signal_to_noise"} and not board.Tags()["images"]
    assert curves["embed/signal_to_noise"] == pytest.approx(ratios, abs=1e-5) and curves["embed/budget_share"][-1] == 1
    assert len({point.wall_time for name in curves for point in board.Scalars(name)}) == 1


def test_a_dry_run_spends_and_writes_nothing(shards):
    before = sorted(shards.iterdir())
    forecast = embed(shards, epsilon=1, budget=0.5, dry_run=True, **SMALL)
    assert sorted(shards.iterdir()) == before
    assert forecast["classes"]["red"]["units"] == 20 and 2 < forecast["classes"]["red"]["signal_to_noise"] < 20 / 7.46
    assert forecast["estimated_seconds"] > 0 and forecast["within_budget"] is False


def test_persons_need_an_explicit_unit(shards, tmp_path):
    with pytest.raises(UserError, match="--unit person or --unit image"):
        embed(neighbours.packed(neighbours.crowd(8, 2), tmp_path / "people"), tmp_path / "out", epsilon=1, **SMALL)
    with pytest.raises(UserError, match="--persons"):
        embed(shards, tmp_path / "out", epsilon=1, unit="person", **SMALL)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_shard_releases_nothing(workers, shards, tmp_path):
    data = bytearray((shards / "shard-000002.tar").read_bytes())
    data[600] ^= 1
    (shards / "shard-000002.tar").write_bytes(data)
    with pytest.raises(ShardError, match=r"^\S+shard-000002.tar is damaged"):
        embed(shards, tmp_path / "release", epsilon=1, workers=workers, **SMALL)
    assert not (tmp_path / "release").exists() and not charges(shards)


def test_a_full_disk_at_any_write_leaves_a_charged_release_or_none(shards, tmp_path, monkeypatch):
    sync, writes = atomic._sync, iter(())

    def filling(path):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(path)

    monkeypatch.setattr(atomic, "_sync", filling)
    for room in range(100):
        out, before, writes = tmp_path / str(room), len(charges(shards)), iter(range(room))
        try:
            embed(shards, out, epsilon=1, budget=1000, **SMALL)
            break
        except OSError:
            writes = iter(range(100))
            if not out.exists():
                embed(shards, out, epsilon=1, budget=1000, **SMALL)
        assert Release.load(out).classes and len(charges(shards)) - before <= 1
    assert 15 < room < 99


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_image_form_embeds_like_its_plain_form(backend, tmp_path):
    grey = Image.fromarray(next(pictures(1, size=6))[0][..., 0])
    plain, turned = grey.convert("RGB"), Image.Exif()
    turned[274] = 6
    forms = {
        "plain.png": (plain, {}),
        "grey.png": (grey, {}),
        "palette.png": (grey.convert("P"), {}),
        "alpha.png": (plain.convert("RGBA"), {}),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}),
        "turned.png": (plain.rotate(90), {"exif": turned}),
        "cmyk.tif": (plain.convert("CMYK"), {}),
        "web.webp": (plain, {"lossless": True}),
        "bitmap.BMP": (plain, {}),
        "named.jpg": (plain, {"format": "PNG"}),
    }
    for number, (name, (image, options)) in enumerate(forms.items()):
        (tmp_path / "source" / str(number)).mkdir(parents=True)
        image.save(tmp_path / "source" / str(number) / name, **options)
    pack(tmp_path / "source", tmp_path / "shards", keep=["copies"])
    sums = exact_sums(tmp_path / "shards", "dp-hp", backend=backend)["sum"]
    assert sums[0].norm() > 0.5 and torch.allclose(sums, sums[:1], atol=1e-7)
