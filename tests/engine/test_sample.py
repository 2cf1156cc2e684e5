import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distributed.workers import killed, on_ranks
from engine.descending import BLOCK, SHARD, Descending, sample_on_rank
from vpntk_dist import UserError, fit, sample
from vpntk_dist.common.registry import PROMPTS
from vpntk_dist.engine.drawing import labels, sampling
from vpntk_shards import decode_square, open_shards

COUNT, BLOCKS = 50, 9


@pytest.fixture(autouse=True)
def diary(monkeypatch, tmp_path_factory):
    path = tmp_path_factory.mktemp("diary") / "blocks"
    monkeypatch.setitem(PROMPTS.entries, "descending", Descending)
    monkeypatch.setattr(Descending, "diary", path)
    monkeypatch.setattr(sampling, "SHARD_ROWS", SHARD)
    return path


@pytest.fixture
def model(release_of, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    fit(release_of("paper"), out, prompt="descending")
    return out


@pytest.fixture
def unbroken(model, diary, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    sample(model, out, count=COUNT)
    diary.unlink()
    return files(out)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def drawn(diary):
    return [[int(word) for word in line.split()] for line in diary.read_text().splitlines()]


def stored_in(folder):
    shards = open_shards(folder)
    return [one for block in range(len(shards.blocks)) for one in shards.read(block)]


def test_blocks_have_one_size_and_their_rows_are_mixed(model, diary, tmp_path, monkeypatch):
    def draw(prompt, block, original=Descending.draw):
        return original(prompt, block) * 0.1 + block.labels.view(-1, 1, 1, 1) / 3

    monkeypatch.setattr(Descending, "draw", draw)
    sample(model, tmp_path / "set", count=COUNT)
    blocks = [own for _, _, *own in drawn(diary)]
    assert [len(own) for own in blocks] == [BLOCK] * BLOCKS and all(len(set(own)) <= 2 for own in blocks)
    stored = stored_in(tmp_path / "set")
    assert all(one.label == round(decode_square(one.data, 8).mean() / 85) for one in stored)
    assert len({one.data for one in stored}) == COUNT
    assert {one.label for one in stored[:10]} == {one.label for one in stored[-10:]} == {0, 1, 2}
    assert [path.name for path in tmp_path.iterdir()] == ["set"]


def test_classes_can_be_balanced_or_chosen_and_are_then_new_images(model, tmp_path):
    assert set(sample(model, tmp_path / "even", count=6, balanced=True).class_counts.values()) == {2}
    chosen = sample(model, tmp_path / "chosen", count=6, classes=["red"])
    assert chosen.class_counts == {"red": 6, "green": 0, "blue": 0}
    assert "| red | 6 | 100.0% | 3" in (tmp_path / "chosen/README.md").read_text()
    sample(model, tmp_path / "plain", count=6)
    assert len({one.data for name in ("even", "chosen", "plain") for one in stored_in(tmp_path / name)}) == 18
    with pytest.raises(UserError, match="no class 'pink'"):
        sample(model, tmp_path / "refused", count=6, classes=["red", "pink"])


@pytest.mark.parametrize(
    ("count", "expected"), [(1000, [914, 40, 0, 46]), (60, [40, 10, 0, 10]), (3, [1, 1, 0, 1]), (1, [1, 0, 0, 0])]
)
def test_a_rare_class_gets_a_floor(count, expected):
    sizes = labels.class_sizes(torch.tensor([0.95, 0.003, 0, 0.047], dtype=torch.float64), count).tolist()
    assert sizes == pytest.approx(expected, abs=1 if count == 1000 else 0) and sum(sizes) == count


def test_a_smaller_size_is_served_and_recorded(model, release_of, tmp_path):
    sample(model, tmp_path / "set", count=3, size=5)
    assert {decode_square(one.data, 8).shape for one in stored_in(tmp_path / "set")} == {(5, 5, 3)}
    assert open_shards(tmp_path / "set").manifest.extra["size"] == 5
    with pytest.raises(UserError, match="beyond 8 px"):
        sample(model, tmp_path / "refused", count=3, size=9)
    fit(release_of("features"), tmp_path / "features", steps=0)
    with pytest.raises(UserError, match="no side"):
        sample(tmp_path / "features", tmp_path / "refused", count=3, size=4)


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(bytes(file.stat().st_size))])
@pytest.mark.parametrize(("format", "lost"), [("shards", "*.tar"), ("folders", "*/*.png"), (None, "*.safetensors")])
def test_what_a_draft_has_lost_is_drawn_again(format, lost, harm, model, release_of, tmp_path, monkeypatch):
    if format is None:
        fit(release_of("features"), model := tmp_path / "features", steps=0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sampling.Draft, "publish", lambda *arguments: 1 / 0)
        sample(model, tmp_path / "set", count=18, format=format)
    harm(min(tmp_path.glob(f".set*/set/{lost}")))
    for name in ("set", "unbroken"):
        sample(model, tmp_path / name, count=18, format=format)
    assert files(tmp_path / "set") == files(tmp_path / "unbroken")


def test_a_file_that_is_lost_while_drawing_stops_the_set(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling.Draft, "drop_block", lambda draft, _: shutil.rmtree(draft.set / "red", True))
    monkeypatch.setattr(sampling, "STRETCH", SHARD)
    with pytest.raises(OSError, match="draw them again"):
        sample(model, tmp_path / "set", count=SHARD + 1, format="folders")
    assert not (tmp_path / "set").exists()


@pytest.mark.parametrize("shared", [True, False])
def test_two_ranks_share_the_blocks_and_make_the_same_files(shared, model, unbroken, diary, tmp_path):
    homes = [tmp_path / "a", tmp_path / ("a" if shared else "b")]
    for home in homes:
        home.mkdir(exist_ok=True)
    assert on_ranks(2, sample_on_rank, diary, model, "set", count=COUNT, homes=homes) == [0, 0]
    assert files(tmp_path) == {f"a/set/{name}": data for name, data in unbroken.items()}
    assert Counter(rank for rank, *_ in drawn(diary)) == {0: 5, 1: 4}


def test_a_killed_sample_goes_on_with_other_ranks(model, unbroken, diary, tmp_path):
    work = sample_on_rank, diary, model, tmp_path / "set"
    assert all(on_ranks(2, killed, 1, "engine.descending:Descending.draw", 4, *work, count=COUNT))
    assert not (tmp_path / "set").exists() and len(drawn(diary)) == BLOCKS - 1
    sample(model, tmp_path / "set", count=COUNT)
    assert files(tmp_path) == {f"set/{name}": data for name, data in unbroken.items()}
    assert len({seed for _, seed, *_ in drawn(diary)}) == len(drawn(diary)) == BLOCKS


@pytest.mark.parametrize("format", ["shards", "folders"])
@pytest.mark.parametrize("name", ["save_shard", "publish"])
def test_a_full_disk_loses_nothing(name, format, model, diary, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(sampling.Draft, name, full)
        sample(model, tmp_path / "set", count=20, format=format)
    sample(model, tmp_path / "set", count=20, format=format)
    assert len(drawn(diary)) == 4
    sample(model, tmp_path / "unbroken", count=20, format=format)
    assert files(tmp_path / "set") == files(tmp_path / "unbroken")


def test_a_damaged_block_is_drawn_again_and_other_settings_start_afresh(model, unbroken, diary, tmp_path, monkeypatch):
    for seed in (1, 0):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(sampling.Draft, "save_shard", lambda *arguments: 1 / 0)
            sample(model, tmp_path / "set", count=COUNT, seed=seed)
    for block in tmp_path.glob(".set*/blocks/1"):
        block.write_bytes(block.read_bytes()[:-1] + b"\0")
    diary.unlink()
    sample(model, tmp_path / "set", count=COUNT)
    assert files(tmp_path) == {f"set/{name}": data for name, data in unbroken.items()}
    assert len(drawn(diary)) == 1


def test_effort_reaches_the_prompt_and_is_recorded(model, unbroken, release_of, tmp_path):
    sample(model, tmp_path / "set", count=COUNT, effort=0.5)
    assert open_shards(tmp_path / "set").manifest.extra["effort"] == 0.5
    assert files(tmp_path / "set")["shard-000000.tar"] != unbroken["shard-000000.tar"]
    fit(release_of("pearl"), tmp_path / "model", steps=0)
    with pytest.raises(UserError, match="--effort would change nothing"):
        sample(tmp_path / "model", tmp_path / "refused", count=1, effort=2)


def test_a_model_insists_on_its_own_release(model, release_of, tmp_path):
    shutil.rmtree(model / "release")
    shutil.copytree(release_of("pearl"), model / "release")
    with pytest.raises(UserError, match="not the release"):
        sample(model, tmp_path / "set", count=1)


def test_a_count_past_the_disk_leaves_nothing(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="Lower --count"):
        sample(model, tmp_path / "set", count=1)
    assert not list(tmp_path.iterdir())


def test_blocks_that_cross_a_stretch_get_its_labels(monkeypatch):
    monkeypatch.setattr(sampling, "STRETCH", 8)
    sampler = sampling.Sampler(Descending({}), [0.75, 0.25], 20, 0, 1, torch.device("cpu"))
    drawn = torch.cat([sampler.labels(sampler.rows(block)) for block in range(4)])
    sources = sampler.sources(range(20))
    assert torch.equal(drawn, sampler.labels(range(20))) and sorted(sources.tolist()) == list(range(20))
    assert torch.equal(drawn[sources], sampler.stored_labels(range(20)))
    assert torch.equal(drawn.bincount(), sampler.class_sizes())


def test_a_joint_prompt_gets_runs_of_one_class_at_even_spaces():
    found = labels.labels_in_runs(torch.tensor([0.5, 0.25, 0.25]), 320)
    classes, lengths = found.unique_consecutive(return_counts=True)
    assert found.bincount().tolist() == pytest.approx([160, 80, 80], abs=1)
    assert lengths.min() >= labels.CLASS_RUN / 2
    assert set(found[:160].tolist()) == set(classes.tolist())
    assert len(labels.labels_in_runs(torch.ones(5), 2)) == 2


def test_fit_and_sample_can_be_watched_and_make_the_same(release_of, tmp_path):
    watched = {"tensorboard": tmp_path / "board", "profile": True}
    options = {"steps": 3, "batch_size": 12, "bank": 4}
    results = [
        fit(release_of("two-rounds"), tmp_path / "model", **options, **watched),
        sample(tmp_path / "model", tmp_path / "set", count=5, **watched),
    ]
    fit(release_of("two-rounds"), tmp_path / "unwatched", **options)
    assert torch.cuda.is_available() or files(tmp_path / "model") == files(tmp_path / "unwatched")
    for result, out, name in zip(results, ("model", "set"), ("fit", "sample"), strict=True):
        tags = EventAccumulator(str(tmp_path / "board" / out)).Reload().Tags()
        assert f"{name}/images_per_s" in tags["scalars"] and tags["images"] == [f"{name}/samples"]
        assert result.trace == str(tmp_path / f"{out}.trace.json") and result.seconds["writing"] > 0
        events = json.loads((tmp_path / f"{out}.trace.json").read_text())["traceEvents"]
        assert any(event["name"].startswith("aten::") for event in events)
