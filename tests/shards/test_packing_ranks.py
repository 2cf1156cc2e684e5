"""`pack` gives the same bytes on any number of ranks, and after a kill at any step."""

import multiprocessing
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from shards.made_up import lay_out, members, pixels, png, read_all, tar
from vpntk_shards import ALONE, ShardError, index, manifest, open_shards, pack, packing, spool

COUNT = 23


class Rank:
    """A thread that stands in for a process: all that it is sent is pickled."""

    progress = ALONE.progress

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self.slots, self.barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self.slots[self.rank] = pickle.dumps(value)
        self.barrier.wait()
        values = list(map(pickle.loads, self.slots))
        self.barrier.wait()
        return values

    def each(self, work):
        try:
            result = work()
        except BaseException:
            self.barrier.abort()
            raise
        self.barrier.wait()
        return result

    def main(self, work):
        return self.gather(self.each(lambda: work() if self.rank == 0 else None))[0]


def on_ranks(size, command, *arguments, **options):
    slots, barrier = [None] * size, threading.Barrier(size, timeout=60)
    with ThreadPoolExecutor(size) as pool:
        jobs = [pool.submit(command, *arguments, team=Rank(rank, slots, barrier), **options) for rank in range(size)]
    reports = [job.result() for job in jobs]
    assert reports == reports[:1] * size
    return reports[0]


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (packing, spool):
        monkeypatch.setattr(module, "CHUNK_ROWS", 4)


def folders(root):
    """With copies, and a file that cannot be read."""
    return lay_out(root, {f"{'ab'[n % 2]}/{n}.png": png(n % 20) if n != 7 else b"broken" for n in range(COUNT)})


def parquet(root):
    root.mkdir()
    for name, numbers in ("a", range(10)), ("b", range(10, COUNT)):
        columns = {"image": [png(n) for n in numbers], "label": [[None, "x", "y"][n % 3] for n in numbers]}
        pyarrow.parquet.write_table(pyarrow.table(columns), root / f"{name}.parquet", row_group_size=3)
    return root


def arrays(root):
    labels = np.arange(COUNT) % 2
    np.savez_compressed(root.with_suffix(".npz"), train_images=[pixels(n) for n in range(COUNT)], train_labels=labels)
    return root.with_suffix(".npz")


def tars(root):
    return lay_out(root, {"a.tar": tar(members(range(9))), "b.tar": tar(members(range(9, COUNT)))})


def pack_into(folder, source, ranks=1, **options):
    options = {"shard_size": 5, "test_fraction": 0.3, "test_out": folder / "test", "copies_as_one": True} | options
    return replace(on_ranks(ranks, pack, source, folder / "train", **options), contact_sheet=None)


@pytest.mark.parametrize("make", [folders, parquet, arrays, tars])
def test_any_number_of_ranks_gives_the_same_shards_and_report(tmp_path, make):
    source = make(tmp_path / "source")
    report = pack_into(tmp_path / "1", source)
    assert report.count > 5 and report.test_count > 0
    for ranks in (2, 7):
        assert pack_into(tmp_path / str(ranks), source, ranks) == report
        assert files(tmp_path / str(ranks)) == files(tmp_path / "1")


def test_ranks_share_the_tars_of_an_index(tmp_path):
    source = tars(tmp_path / "source")
    reports = [on_ranks(size, index, source, tmp_path / str(size), classes=["a", "b"]) for size in (1, 3)]
    assert reports[0] == reports[1] and files(tmp_path / "1") == files(tmp_path / "3")


def kill_at(name, call, folder, source, **options):
    """Pack in a process that is killed when it calls this function of `packing` for that time."""

    def doomed():
        real, calls = getattr(packing, name), iter(range(1, call + 1))

        def counted(*arguments):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)

        setattr(packing, name, counted)
        pack_into(folder, source, **options)

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not (folder / "train").exists() and not (folder / "test").exists()
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o700}


@pytest.fixture
def converted(monkeypatch):
    names, real = [], packing.convert
    monkeypatch.setattr(packing, "convert", lambda name, *rest: names.append(name) or real(name, *rest))
    return names


@pytest.mark.parametrize(("step", "call", "again"), [("convert", 11, 15), ("_draw_sheet", 1, 0), ("write_tar", 4, 0)])
def test_a_killed_pack_goes_on_with_other_ranks(tmp_path, converted, step, call, again):
    source = folders(tmp_path / "source")
    kill_at(step, call, tmp_path / "killed", source)
    resumed = pack_into(tmp_path / "killed", source, ranks=2)
    assert len(converted) == again
    assert resumed == pack_into(tmp_path / "whole", source) and files(tmp_path / "killed") == files(tmp_path / "whole")


@pytest.mark.parametrize("change", ["image", "label", "option"])
def test_work_on_another_source_is_not_taken_up(tmp_path, change):
    source = folders(tmp_path / "source")
    kill_at("write_tar", 4, tmp_path / "killed", source)
    options = {"grey": True} if change == "option" else {}
    if change == "image":
        (source / "a/0.png").write_bytes(png(99))
    if change == "label":
        (source / "a/18.png").rename(source / "b/18.png")
    assert pack_into(tmp_path / "killed", source, **options) == pack_into(tmp_path / "whole", source, **options)
    assert files(tmp_path / "killed") == files(tmp_path / "whole")


@pytest.mark.parametrize("name", ["0.bytes", "0.entries"])
def test_damaged_working_files_never_reach_the_shards(tmp_path, name):
    source = folders(tmp_path / "source")
    kill_at("convert", 11, tmp_path / "killed", source)
    (path,) = (tmp_path / "killed").rglob(name)
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(ShardError, match="Run the command again"):
        pack_into(tmp_path / "killed", source)
    assert pack_into(tmp_path / "killed", source) == pack_into(tmp_path / "whole", source)


def test_two_packs_do_not_share_one_draft(tmp_path, monkeypatch):
    source, real = folders(tmp_path / "source"), packing._draw_sheet

    def meanwhile(*arguments):
        with pytest.raises(ShardError, match="Another process is writing"):
            pack(source, tmp_path / "out")
        return real(*arguments)

    monkeypatch.setattr(packing, "_draw_sheet", meanwhile)
    assert pack(source, tmp_path / "out").count == len(read_all(tmp_path / "out")) == 20


def test_converted_bytes_are_freed_as_the_tars_are_written(tmp_path):
    kill_at("write_tar", 5, tmp_path / "out", folders(tmp_path / "source"), test_fraction=0.1, keep=["copies"])
    assert 0 < len(list((tmp_path / "out").rglob("*.bytes"))) <= 3


def test_a_large_set_keeps_its_persons_beside_the_manifest(tmp_path, monkeypatch):
    source = folders(tmp_path / "source")
    lay_out(tmp_path, {"p.csv": "file,person\n" + "".join(f"{n}.png,{int(n**0.5)}\n" for n in range(COUNT))})
    pack(source, tmp_path / "listed", persons=tmp_path / "p.csv", shard_size=5, keep=["copies"], fit="crop")
    monkeypatch.setattr(manifest, "MOST_LISTED_IMAGES", COUNT - 1)
    pack(source, tmp_path / "beside", persons=tmp_path / "p.csv", shard_size=5, keep=["copies"], fit="crop")
    listed, beside = open_shards(tmp_path / "listed"), open_shards(tmp_path / "beside")
    assert (listed.manifest.format_version, beside.manifest.format_version) == (1, 2)
    assert not any(block.person_images for block in beside.blocks)
    assert read_all(tmp_path / "beside") == read_all(tmp_path / "listed")
    assert beside.person_images().tolist() == listed.person_images().tolist()
    assert (1 / beside.person_images()).sum() == pytest.approx(beside.manifest.persons)

    path = tmp_path / "beside" / manifest.PERSON_IMAGES
    path.write_bytes(path.read_bytes()[:-4] + (1).to_bytes(4, "little"))
    with pytest.raises(ShardError, match=r"person-images\.bin is damaged"):
        read_all(tmp_path / "beside")
    os.truncate(path, 8)
    with pytest.raises(ShardError, match="cut or damaged"):
        open_shards(tmp_path / "beside")
