"""Where a round finds its rows changes its time and never its sums, and no working file can spoil a release."""

import errno
import shutil
from collections import Counter, namedtuple

import pytest
import torch

from support import SMALL, charges, exact_sums, flat, make_reader, make_shards, sum_all_rounds
from vpntk_dist import embed
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.releasing import decoding, keeper, private_pass, rounds, row_cache, scratch
from vpntk_dist.release.release import Release

Usage = namedtuple("Usage", "free")
DEFAULT = {"preset": "images", "size": 8, "workers": 0}


@pytest.fixture
def work(monkeypatch):
    """How many images are decoded, and how many files of rows are read."""
    counts = Counter()

    def count(module, name, key):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kw: counts.update([key]) or original(*args, **kw))

    count(decoding, "decode_square", "decoded")
    count(row_cache, "read_checked", "read")
    return counts


def before_each_round(monkeypatch, action):
    original = rounds.sum_round
    monkeypatch.setattr(
        rounds, "sum_round", lambda reader, round, *rest: [action(round), original(reader, round, *rest)][1]
    )


def row_files(folder):
    return sorted(folder.rglob("rows-*/*.safetensors"))


def assert_right(shards, out):
    release = Release.load(out)
    assert torch.allclose(flat(release.sums), flat(exact_sums(shards, release=release)), rtol=0, atol=2e-3)
    assert len(charges(shards)) == 1


def test_memory_disk_and_decoding_again_give_the_same_sums(shards, monkeypatch, work):
    expected = flat(exact_sums(shards, "images"))
    assert work == {"decoded": 60}
    for memory in (0, 100_000):
        monkeypatch.setattr(row_cache, "MEMORY_BYTES", memory)
        assert torch.allclose(flat(exact_sums(shards, "images")), expected, rtol=0, atol=1e-5)
    assert work["decoded"] == 180 and work["read"] > 0
    monkeypatch.setattr(row_cache, "free_bytes", lambda path: 0)
    assert torch.allclose(flat(exact_sums(shards, "images")), expected, rtol=0, atol=1e-5)
    assert work["decoded"] > 240


def test_the_default_preset_takes_under_10_kb_an_image_and_rows_return_to_freed_memory(
    shards, tmp_path, monkeypatch, work
):
    monkeypatch.setattr(row_cache, "MEMORY_BYTES", 60 * 3100)  # The classifier's rows fit, once nothing else is kept.
    sizes, reads = [], []

    def look(round):
        sizes.append(sum(file.stat().st_size for file in row_files(shards)))
        reads.append(work["read"])

    before_each_round(monkeypatch, look)
    embed(shards, tmp_path / "release", epsilon=1, **DEFAULT | {"size": 64})
    counted = keeper.scratch_bytes(make_reader(shards, "images", size=64).feature_map)
    assert counted <= max(sizes) / 60 < 1.02 * counted < 10_000
    assert reads[1] < reads[6] == reads[-1] and sizes[-1] < sizes[1] / 2 and work["decoded"] == 60


def test_cached_rounds_have_their_own_batch_size_and_a_step_is_one_call(tmp_path, monkeypatch):
    reader = make_reader(make_shards(tmp_path / "shards", 300, shard_size=300), "images", batch_size=8)
    rows, sums = {}, FeatureMap.sums

    def noted(feature_map, specs, signals, labels, *rest, **options):
        rows.setdefault(specs[0].round, []).append(len(labels))
        return sums(feature_map, specs, signals, labels, *rest, **options)

    monkeypatch.setattr(FeatureMap, "sums", noted)
    sum_all_rounds(reader)
    assert set(rows[0]) == {8} and set(rows[1]) == set(rows[4]) == {256} and rows[5] == rows[42] == [300]


def test_a_batch_of_several_blocks_gives_the_same_sums(tmp_path):
    shards = make_shards(tmp_path / "shards", 300, shard_size=70)
    reader = make_reader(shards, "images")
    reader.cached_batch_size = 512
    assert torch.allclose(flat(sum_all_rounds(reader)), flat(exact_sums(shards, "images")), rtol=0, atol=1e-3)


def test_the_count_decides_no_shape_and_no_compilation(tmp_path, extractor, monkeypatch):
    compiled = []
    monkeypatch.setattr("vpntk_dist.commands.embed.uses_triton", lambda *_: True)
    monkeypatch.setattr(torch, "compile", lambda network, **_: compiled.append(network) or network)
    shapes, sums = {}, FeatureMap.sums

    def noted(feature_map, specs, signals, labels, *rest, **options):
        shapes.setdefault(count, set()).add((specs[0].name, len(labels)))
        return sums(feature_map, specs, signals, labels, *rest, **options)

    monkeypatch.setattr(FeatureMap, "sums", noted)
    options = SMALL | {"extractor": extractor, "epsilon": 1, "budget": 2, "workers": 0, "batch_size": 16}
    for count in (1, 300):
        embed(make_shards(tmp_path / str(count), count, seed=count), tmp_path / f"{count}-out", **options)
    assert shapes[1] == shapes[300] and not compiled
    embed(tmp_path / "1", tmp_path / "compiled", compile=True, **options)
    assert len(compiled) == 1


def zeroed(file, other):
    data = file.read_bytes()
    file.write_bytes(data[:-500] + bytes(500))


def flipped(file, other):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 64
    file.write_bytes(data)


def cut_short(file, other):
    file.write_bytes(file.read_bytes()[:100])


def swapped(file, other):
    shutil.copy(other, file)


@pytest.mark.parametrize("damage", [zeroed, flipped, cut_short, swapped])
def test_a_damaged_block_is_computed_again(damage, shards, tmp_path, monkeypatch, work, caplog):
    def spoil(round):
        for file in row_files(shards) if round == 1 else ():
            if file.stem == "0":
                damage(file, file.with_stem("1"))

    with monkeypatch.context() as patch:
        patch.setattr(row_cache, "MEMORY_BYTES", 0)
        before_each_round(patch, spoil)
        embed(shards, tmp_path / "release", epsilon=1e8, workers=0, **SMALL)
    assert work["decoded"] == 60 + 25 and "is damaged" in caplog.text
    assert_right(shards, tmp_path / "release")


def test_damaged_partial_sums_are_computed_again(shards, tmp_path, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(private_pass, "SAVE_SECONDS", 0)
        patch.setattr(Ranks, "sum", interrupt)
        embed(shards, tmp_path / "release", epsilon=1e8, **SMALL)
    (file,) = shards.glob(".partial-*/sums-0/*")
    zeroed(file, None)
    embed(shards, tmp_path / "release", epsilon=1e8, **SMALL)
    assert "is damaged" in caplog.text
    assert_right(shards, tmp_path / "release")


def test_a_cache_folder_that_is_made_again_is_private(shards, tmp_path, monkeypatch):
    cache = tmp_path / "deep" / "cache"
    before_each_round(monkeypatch, lambda round: round or shutil.rmtree(cache.parent))
    embed(shards, tmp_path / "release", epsilon=1, cache=cache, **DEFAULT)
    assert len(row_files(cache)) == 3
    assert not any(path.stat().st_mode & 0o077 for path in (cache.parent, *cache.parent.rglob("*")))


class SmallDisk:
    """The shards' folder, with so many bytes left. It refuses writes beyond them, as a real one does."""

    def __init__(self, monkeypatch, folder, room, shown=True):
        self.folder = folder
        self.size = self.used() + room
        if shown:  # A quota is not.
            monkeypatch.setattr(shutil, "disk_usage", lambda path: Usage(max(0, self.size - self.used())))
        replace = type(folder).replace

        def limited(draft, path):
            if draft.is_relative_to(folder) and self.used() > self.size:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(draft, path)

        monkeypatch.setattr(type(folder), "replace", limited)

    def used(self):
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())


@pytest.fixture
def needed(shards, monkeypatch):
    """The bytes that the small preset's release needs, with reserves that suit so small a disk."""
    for module in (keeper, row_cache):
        monkeypatch.setattr(module, "LEAST_RESERVE", 20_000)
    monkeypatch.setattr("vpntk_dist.commands.embed._admit", lambda *_: None)
    monkeypatch.setattr(row_cache, "_BACKLOG", 0)
    monkeypatch.setattr(row_cache, "MEMORY_BYTES", 0)
    return keeper.release_bytes(make_reader(shards).feature_map) + 20_000


def test_a_small_disk_is_reported_before_the_charge_and_the_release_finishes(
    shards, tmp_path, monkeypatch, needed, caplog
):
    SmallDisk(monkeypatch, shards, needed + 5000)
    warned = []
    before_each_round(monkeypatch, lambda round: warned.append(("scratch space" in caplog.text, len(charges(shards)))))
    embed(shards, tmp_path / "release", epsilon=1e8, **SMALL)
    assert warned[0] == (True, 0)
    assert_right(shards, tmp_path / "release")


@pytest.mark.parametrize("rows", [0.9, 1.1], ids=["a block is refused", "a round is refused"])
def test_rows_give_way_under_a_quota(rows, shards, tmp_path, monkeypatch, needed):
    room = rows * 600 * keeper.scratch_bytes(make_reader(shards).feature_map)
    shards = make_shards(tmp_path / "more", 600, shard_size=100)
    SmallDisk(monkeypatch, shards, room, shown=False)
    embed(shards, tmp_path / "release", epsilon=1e8, **SMALL)
    assert_right(shards, tmp_path / "release")


@pytest.mark.parametrize("is_stopped", [False, True])
def test_rows_give_way_when_the_disk_fills_after_the_charge(is_stopped, shards, tmp_path, monkeypatch, needed):
    def fill(round):
        if round:
            SmallDisk(monkeypatch, shards, 0)
            if is_stopped:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) if is_stopped else patch.context():
        before_each_round(patch, fill)
        embed(shards, tmp_path / "release", epsilon=1e8, **SMALL)
    if is_stopped:
        embed(shards, tmp_path / "release", epsilon=1e8, **SMALL)
    assert_right(shards, tmp_path / "release")


def test_a_working_file_keeps_every_dtype(tmp_path):
    tensors = {str(dtype): torch.ones(2, 3).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.float64)}
    scratch.write_checked(tmp_path / "file", tensors)
    found = scratch.read_checked(tmp_path / "file")
    assert found.keys() == tensors.keys() and all(torch.equal(found[name], tensors[name]) for name in tensors)
