import os
from pathlib import Path

import pytest

from shards.made_up import lay_out
from vpntk_shards import ShardError, atomic, new_folder, open_shards, pack, write_file


def test_a_file_is_replaced_whole_with_its_mode(tmp_path):
    path = tmp_path / "new" / "file"
    write_file(path, b"first")
    write_file(path, b"second", mode=0o600)
    assert (path.read_bytes(), path.stat().st_mode & 0o777, [*path.parent.iterdir()]) == (b"second", 0o600, [path])


def test_a_failure_leaves_neither_draft_nor_parents(tmp_path):
    with pytest.raises(TypeError):
        write_file(tmp_path / "a" / "b" / "file", "not bytes")
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "a" / "b" / "out") as draft:
        lay_out(draft, ["deep/x.png"])
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_the_draft_of_a_killed_writer_is_removed_but_not_that_of_a_live_one(tmp_path):
    lay_out(tmp_path, [".out.0123abcd.partial/private.png"])
    with new_folder(tmp_path / "out") as live:
        with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out"):
            raise KeyboardInterrupt
        assert list(tmp_path.iterdir()) == [live]
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_every_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    lay_out(lay_out(tmp_path, ["images/x.png"]), {"l.csv": "file,label\nx,a\n", "p.csv": "file,person\nx,1\n"})
    pack("~/images", "~/out", labels="~/l.csv", persons="~/p.csv", ledger="~/ledger.json")
    assert open_shards("~/out").manifest.ledger == str(tmp_path / "ledger.json")


def test_a_kill_between_the_last_two_renames_does_not_block_the_rerun(tmp_path):
    source = lay_out(tmp_path / "source", [f"a/{n}.png" for n in range(12)])
    options = {"test_fraction": 0.5, "test_out": tmp_path / "test"}
    if (child := os.fork()) == 0:
        atomic._sync = lambda path: (tmp_path / "test").exists() and os._exit(0)
        pack(source, tmp_path / "train", **options)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and not (tmp_path / "train").exists()
    with pytest.raises(ShardError, match="already exists"):
        pack(source, tmp_path / "train", test_fraction=0.5, test_out=lay_out(tmp_path / "mine", ["0.png"]))
    report = pack(source, tmp_path / "train", **options)
    assert report.count + open_shards(tmp_path / "test").manifest.count == 12
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine", "source", "test", "train"]


def test_a_mount_point_is_refused_as_the_output(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "is_mount", lambda path: path.name == "volume")
    (tmp_path / "volume").mkdir()
    with pytest.raises(ShardError, match=r"mount point.*volume/shards"):
        pack(lay_out(tmp_path / "source", ["a/0.png"]), tmp_path / "volume")
