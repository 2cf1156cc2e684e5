"""A job that is paid for is finished, and never paid for again unasked, however much the budget would allow."""

import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support import SMALL, charges, make_shards
from vpntk_dist import UserError, embed, inspect
from vpntk_dist.common.registry import PRESETS
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.releasing import rounds
from vpntk_dist.privacy import ledger_search
from vpntk_dist.release.release import Release

OPTIONS = SMALL | {"epsilon": 1, "size": 4, "budget": 5, "seed": 3}


def stop_between_rounds(shards, **options):
    sum_round = rounds.sum_round

    def stopping(reader, round, *rest):
        if round:
            raise KeyboardInterrupt
        return sum_round(reader, round, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rounds, "sum_round", stopping)
        embed(shards, "release", **OPTIONS | options)


@pytest.fixture
def first_round(tmp_path, monkeypatch):
    """The noisy sums of a job that was stopped in `shards`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    stop_between_rounds(make_shards(Path("shards"), 9))
    return read_tensors(next(Path("shards").glob(".partial-*/*-0.safetensors")))


def assert_finishes(first_round, shards="shards", **options):
    assert embed(shards, "release", **OPTIONS | options).releases == 1
    sums = Release.load("release").sums
    assert all(torch.equal(sums[name], saved) for name, saved in first_round.items())
    assert "unfinished" not in inspect(shards)


def test_a_rerun_with_any_other_option_is_refused_and_told_what_to_repeat(first_round):
    changes = [{"seed": 0}, {"epsilon": 0.5}, {"size": 8}, {"preset": "dp-merf"}, {"preset": "no-such"}]
    changes += [{"adjacency": "add-remove"}, {"unit": "person"}, {"budget": 9}, {"ledger": "other.json"}]
    for change in changes:
        with pytest.raises(UserError, match=r"is unfinished in .*--size 4.*") as refusal:
            embed("shards", "release", **OPTIONS | change)
        assert str(refusal.value).count("--seed 3") == 1
    with pytest.raises(UserError, match=r"already exists.* is unfinished in"):
        embed("shards", "shards", **OPTIONS)
    assert all("--seed 3" in inspect(path)["unfinished"][0] for path in ("shards", "shards/ledger.json"))
    assert_finishes(first_round, unit="image")


def test_another_packing_of_the_same_images_does_not_pay_either(first_round):
    with pytest.raises(UserError, match="is unfinished in"):
        embed(make_shards(Path("other-blocks"), 9, shard_size=4), "release", **OPTIONS)
    assert "unfinished" in inspect("other-blocks")
    assert_finishes(first_round, make_shards(Path("the-same"), 9))


def test_a_job_is_finished_by_its_own_recipe_when_the_preset_has_changed(first_round, monkeypatch):
    changed = replace(PRESETS.load(SMALL["preset"]), count_share=0.5)
    monkeypatch.setitem(PRESETS.entries, SMALL["preset"], changed)
    assert_finishes(first_round)
    assert Release.load("release").recipe.view("count").share < 0.5


def test_a_job_without_stored_terms_is_found_by_its_name(first_round):
    next(Path("shards").glob(".partial-*/job.json")).unlink()
    with pytest.raises(UserError, match="is unfinished in"):
        embed("shards", "release", **OPTIONS | {"seed": 0})
    assert_finishes(first_round)


def test_a_job_whose_disk_turns_read_only_is_finished_as_the_refusal_advises(first_round, monkeypatch):
    shards = Path("shards").resolve()
    access = os.access
    temporary = ledger_search.tempfile.TemporaryFile

    def refusing(dir):
        if dir == shards:
            raise OSError(errno.EROFS, "Read-only file system")
        return temporary(dir=dir)

    def contents():
        return {file: file.read_bytes() for file in shards.rglob("*") if file.is_file()}

    monkeypatch.setattr(ledger_search.tempfile, "TemporaryFile", refusing)
    monkeypatch.setattr(os, "access", lambda path, mode: not Path(path).is_relative_to(shards) and access(path, mode))
    before = contents()
    with pytest.raises(UserError, match=r"Copy .* --ledger.* is unfinished in"):
        embed("shards", "release", **OPTIONS)
    shutil.copy("shards/ledger.json", "copy.json")
    stop_between_rounds("shards", ledger="copy.json")
    assert_finishes(first_round, ledger="copy.json")
    assert contents() == before
    assert embed("shards", "next", **OPTIONS | {"seed": 0}, ledger="copy.json").releases == 2


def test_a_job_that_lost_a_round_pays_again_only_once_it_is_deleted(first_round):
    file = next(Path("shards").glob(".partial-*/*-0.safetensors"))
    file.unlink()
    with pytest.raises(UserError, match="damaged or missing"):
        embed("shards", "release", **OPTIONS)
    assert len(charges(Path("shards"))) == 1
    shutil.rmtree(file.parent)
    assert embed("shards", "release", **OPTIONS).releases == 2
