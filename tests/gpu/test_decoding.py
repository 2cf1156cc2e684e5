import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch

from support import SMALL, charges, make_shards
from vpntk_dist import ShardError, UserError, embed
from vpntk_dist.engine.releasing import decoding
from vpntk_dist.engine.releasing.decoding import decode_blocks, default_workers
from vpntk_shards import open_shards

#: A mount namespace of the test's own, with Docker's default size of /dev/shm.
SMALL_SHM = [
    "unshare",
    "--map-root-user",
    "--mount",
    "sh",
    "-c",
    'mount -t tmpfs -o size=64m shm /dev/shm && "$@"',
    "-",
]


@pytest.mark.parametrize("size", [8, 20])
def test_workers_give_the_same_blocks_in_the_same_order(size, tmp_path):
    shards = open_shards(make_shards(tmp_path / "shards", 61, shard_size=7))
    order = [8, 0, 3, 3, 1, 2, 7, 4]
    alone, shared = (list(decode_blocks(shards, order, size, workers, False)) for workers in (0, 3))
    assert [len(block["labels"]) for block in shared] == [shards.blocks[block].count for block in order]
    assert all(torch.equal(a[name], b[name]) for a, b in zip(alone, shared, strict=True) for name in a)
    assert not multiprocessing.active_children()


def test_a_pass_that_is_given_up_leaves_no_worker(shards):
    blocks = decode_blocks(open_shards(shards), [0, 1, 2] * 5, 8, 2, False)
    next(blocks)
    assert len(multiprocessing.active_children()) == 2
    blocks.close()
    assert not multiprocessing.active_children()


def test_a_workers_error_keeps_its_message(shards):
    source, tar = open_shards(shards), min(shards.glob("*.tar"))
    tar.write_bytes(bytes(tar.stat().st_size))
    with pytest.raises(ShardError, match="checksum"):
        list(decode_blocks(source, [0, 1, 2], 8, 2, False))


def test_a_dead_worker_stops_the_pass_before_any_charge(shards, tmp_path, monkeypatch):
    decode = decoding._decode

    def fatal(source, block, canvas):
        if block == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return decode(source, block, canvas)

    monkeypatch.setattr(decoding, "_decode", fatal)
    with pytest.raises(UserError, match=r"worker died.*--workers"):
        embed(shards, tmp_path / "release", epsilon=1, workers=2, **SMALL)
    assert not charges(shards) and not multiprocessing.active_children()


def test_workers_do_not_outlive_a_killed_parent(shards):
    read, write = os.pipe()
    if not (parent := os.fork()):
        blocks = decode_blocks(open_shards(shards), [0, 1, 2] * 5, 8, 2, False)
        next(blocks)
        os.kill(os.getpid(), signal.SIGKILL)
    os.close(write)
    assert os.waitstatus_to_exitcode(os.waitpid(parent, 0)[1]) == -signal.SIGKILL
    assert multiprocessing.connection.wait([read], 60) and os.read(read, 1) == b""  # The workers held it open too.
    os.close(read)


def test_blocks_need_no_room_in_dev_shm(tmp_path):
    shards = open_shards(make_shards(tmp_path / "shards", 60))
    blocks = decode_blocks(shards, [0, 1, 2], 64, 2, False)
    first = next(blocks)
    for process in [os.getpid(), *(child.pid for child in multiprocessing.active_children())]:
        with open(f"/proc/{process}/maps") as maps:  # noqa: PTH123
            assert not [line for line in maps if "/dev/shm/" in line and "/dev/shm/sem." not in line]
    assert not first["canvas"].is_shared()
    blocks.close()


def test_embed_works_with_64_mb_of_shared_memory(tmp_path):
    if subprocess.run(["sh", "-c", '"$@" true', "-", *SMALL_SHM], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    shards = make_shards(tmp_path / "shards", 256, shard_size=128)  # One block is 100 MB at this size.
    words = ["embed", shards, "--out", tmp_path / "release", "--epsilon", "1", "--preset", "dp-hp", "--size", "512"]
    subprocess.run([*SMALL_SHM, sys.executable, "-m", "vpntk_dist", *words, "--workers", "2"], check=True, timeout=240)
    assert len(charges(shards)) == 1


def test_cores_are_counted_by_affinity(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert default_workers(torch.device("cuda")) == 7 and default_workers(torch.device("cpu")) == 1
