import json
import os
import pickle
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shards.made_up import lay_out, pixels, png, read_all
from vpntk_shards import Block, Manifest, ShardError, ShardSet, open_shards, pack, plan, tars, write_shards
from vpntk_shards.manifest import Shard


@pytest.fixture
def packed(tmp_path):
    source = lay_out(tmp_path / "source", [f"{'ab'[n % 2]}/{n}.png" for n in range(5)])
    lay_out(tmp_path, {"persons.txt": "".join(f"{n}.png {n // 2}\n" for n in range(5))})
    pack(source, tmp_path / "out", shard_size=2, persons=tmp_path / "persons.txt")
    return tmp_path / "out"


def edit(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_each_image_is_read_once_on_any_number_of_ranks(tmp_path):
    write_shards(((pixels(n), n % 3) for n in range(600)), tmp_path, ["a", "b", "c"], shard_size=520)
    shards = pickle.loads(pickle.dumps(open_shards(tmp_path)))
    assert [block.count for block in shards.blocks] == [256, 256, 8, 80]
    assert sum(block.size for block in shards.blocks) == sum(path.stat().st_size for path in tmp_path.glob("*.tar"))
    expected = sorted((png(n), n % 3, 1) for n in range(600))
    for ranks in (1, 3, 7):
        samples = [sample for share in plan(shards, ranks) for block in share for sample in shards.read(block)]
        assert sorted((sample.data, sample.label, sample.person_images) for sample in samples) == expected


def test_large_images_make_short_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "BLOCK_BYTES", 4096)
    write_shards(((pixels(n), 0) for n in range(5)), tmp_path, ["a"])
    assert [block.count for block in open_shards(tmp_path).blocks] == [2, 2, 1]
    assert len(read_all(tmp_path)) == 5


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.tuples(st.integers(0, 256), st.booleans()), max_size=40), st.integers(1, 9))
def test_plans_are_complete_and_balanced(blocks, ranks):
    counts, done = [count for count, _ in blocks], [at for at, (_, is_done) in enumerate(blocks) if is_done]
    shard = Shard("a.tar", 0, tuple(Block(0, 1, count, "") for count in counts))
    shards = ShardSet("/", Manifest(classes=("a",), count=sum(counts), shards=(shard,)))
    shares = plan(shards, ranks, done)
    assert len(shares) == ranks and shares == plan(shards, ranks, set(done))
    assert sorted(done + [block for share in shares for block in share]) == list(range(len(counts)))
    loads = [sum(counts[block] for block in share) for share in shares]
    assert max(loads) - min(loads) <= max(counts, default=0)


@pytest.mark.parametrize(("ranks", "done", "message"), [(0, (), "at least one rank"), (1, [3], "no such block")])
def test_impossible_plans(packed, ranks, done, message):
    with pytest.raises(ShardError, match=message):
        plan(open_shards(packed), ranks, done)


@pytest.mark.parametrize("position", [3, 600, 1536, -1], ids=["header", "image", "label", "end-marker"])
def test_any_changed_byte_is_refused(packed, position):
    data = bytearray((packed / "shard-000001.tar").read_bytes())
    data[position] ^= 1
    (packed / "shard-000001.tar").write_bytes(data)
    with pytest.raises(ShardError, match=r"shard-000001\.tar is damaged"):
        read_all(packed)


FOLDER_FAULTS = {
    "cut or damaged": lambda folder: os.truncate(folder / "shard-000001.tar", 2048),
    "shard-000001.tar is missing": lambda folder: (folder / "shard-000001.tar").unlink(),
    "copy.tar is not in the manifest": lambda folder: shutil.copy(folder / "shard-000001.tar", folder / "copy.tar"),
    "has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    "not a manifest": lambda folder: os.truncate(folder / "manifest.json", 50),
    "is not a folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", FOLDER_FAULTS)
def test_damaged_folders_are_refused_on_opening(packed, message):
    FOLDER_FAULTS[message](packed)
    with pytest.raises(ShardError, match=message):
        open_shards(packed)


MANIFEST_FAULTS = {
    "format version 4": lambda m: m.update(format_version=4, classes={"of another": "shape"}),
    "lists shard-000000.tar twice": lambda m: m["shards"].append(m["shards"][0]),
    "samples of copy.tar twice": lambda m: m["shards"].append({**m["shards"][0], "name": "copy.tar"}),
    "its count is 4": lambda m: m.update(count=4),
    "overlap or leave a gap": lambda m: m["shards"][0]["blocks"][0].update(offset=512),
    "do not cover": lambda m: m["shards"][0]["blocks"][0].update(size=512),
    "do not match its samples": lambda m: m.update(persons=None),
    "do not add up": lambda m: m["shards"][0]["blocks"][0].update(person_images=[1, 1]),
    "matching regex": lambda m: m["shards"][0].update(name="../x.tar"),
    "Expected `int`": lambda m: m.update(count="5"),
}


@pytest.mark.parametrize("message", MANIFEST_FAULTS)
def test_damaged_manifests_are_refused_on_opening(packed, message):
    edit(packed, MANIFEST_FAULTS[message])
    with pytest.raises(ShardError, match=message):
        open_shards(packed)


def test_a_consistently_wrong_count_is_refused_on_reading(tmp_path):
    write_shards([(pixels(0), 0), (pixels(1), 0)], tmp_path, ["a"])
    edit(tmp_path, lambda m: (m.update(count=1), m["shards"][0]["blocks"][0].update(count=1)))
    with pytest.raises(ShardError, match="there are 2"):
        read_all(tmp_path)


def test_the_fingerprint_follows_the_contents(packed, tmp_path):
    fingerprint = open_shards(packed).manifest.fingerprint
    assert open_shards(shutil.copytree(packed, tmp_path / "moved")).manifest.fingerprint == fingerprint
    pack(tmp_path / "source", tmp_path / "no-persons", shard_size=2)
    lay_out(tmp_path / "source", {"a/0.png": png(9)})
    pack(tmp_path / "source", tmp_path / "changed", shard_size=2, persons=tmp_path / "persons.txt")
    assert fingerprint not in {open_shards(tmp_path / name).manifest.fingerprint for name in ("no-persons", "changed")}
