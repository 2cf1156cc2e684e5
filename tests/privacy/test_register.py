"""The same images find their ledger, a charge gives one release, and nothing public shows either."""

import errno
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from support import CLASSES, SMALL, charges, pictures
from vpntk_dist import UserError, embed, fit, inspect, merge
from vpntk_dist.engine.releasing import job
from vpntk_dist.privacy import register
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards, shard_hashes, write_folders, write_shards

TINY = {"epsilon": 1, "preset": "dp-merf", "size": 2}
TWO_ROUNDS = SMALL | {"epsilon": 1, "size": 4, "budget": 2}
PICTURES = list(pictures(700, size=4))


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(name, rows):
    Path(name).mkdir()
    write_shards((PICTURES[row] for row in rows), Path(name), CLASSES)
    return Path(name)


def spend(shards, budget=None):
    """A charge, without the work of a release."""
    ledger = find_ledger(open_shards(shards), None, Guarantee(1))
    if budget:
        ledger.limit(Guarantee(1), budget)
    ledger.draw(secrets.token_hex(), 0, Guarantee(1))
    return ledger


def test_every_subset_finds_the_spent_budget_with_the_shards_gone():
    spend(packed("all", range(600)), budget=1)
    shutil.rmtree("all")
    for row in range(12):  # Most single pictures lie beyond the sketch.
        with pytest.raises(UserError, match="past its budget"):
            spend(packed(f"part-{row}", [row]))
    assert spend(packed("new", range(600, 700))).totals()["releases"] == 1


def test_a_few_shared_images_keep_their_budget_and_a_refusal_ties_no_others():
    first = spend(packed("first", range(100)), budget=1.5)
    with pytest.raises(UserError, match=r"also charged.*--budget 1\.47"):
        spend(packed("second", range(98, 200)))
    assert spend("second", budget=2).totals()["releases"] == 1
    with pytest.raises(UserError, match=r"to 1\.835, past its budget of 1\.5"):
        spend("second")
    first.limit(Guarantee(1), 1)
    with pytest.raises(UserError, match="budget"):
        spend(packed("mixed", [*range(50), *range(300, 400)]))
    assert spend(packed("rest", range(300, 400))).path.parent.name == "rest"


@pytest.mark.parametrize("loss", ["deleted", "damaged"])
def test_a_register_without_a_sound_index_makes_one_or_uses_the_sketch(loss):
    """Without an index, it is as an earlier version left it."""

    def lose_index():
        (file,) = register.folder().with_name("pictures").iterdir()
        file.unlink() if loss == "deleted" else file.write_bytes(bytes(file.stat().st_size))

    home = spend(packed("all", range(600)), budget=1).path
    lose_index()
    for row in range(8):
        assert find_ledger(open_shards(packed(f"part-{row}", [row])), None, Guarantee(1)).path == home
    lose_index()
    shutil.rmtree("all")
    with pytest.raises(UserError, match="past its budget"):
        spend(packed("large-part", range(100)))
    beyond = int(shard_hashes(open_shards("large-part")).content.argmax())
    with pytest.raises(UserError, match="Too little is left"):
        spend(packed("beyond-the-sketch", [beyond]))


def test_packings_that_start_at_once_share_a_ledger():
    sets = [open_shards(packed(f"set-{number}", range(number, 30))) for number in range(4)]
    with ThreadPoolExecutor(len(sets)) as pool:
        ledgers = list(pool.map(lambda shards: find_ledger(shards, None, Guarantee(1)), sets))
    assert len({ledger.path for ledger in ledgers}) == 1
    ledgers[0].draw("first", 0, Guarantee(1, adjacency="add-remove"))  # Nothing was spent, so no terms were fixed.


@pytest.mark.parametrize("text", ["", "{", '{"kind": "ledger", "format_version": 2}'])
def test_a_damaged_copy_blocks_only_its_own_images_until_their_ledger_mends_it(text):
    first = spend(packed("first", range(30)), budget=2)
    register.file_of(first.id).write_text(text)
    assert spend(packed("unrelated", range(30, 60))).totals()["releases"] == 1
    with pytest.raises(UserError, match="is damaged, and it counted"):
        spend(packed("again", range(30)))
    spend("first")
    assert spend("again").totals()["releases"] == 3
    register.file_of("unindexed").write_text(text)
    with pytest.raises(UserError, match="is damaged, and it may have counted"):
        spend(packed("unknown", range(60, 70)))


def test_a_fresh_start_of_a_part_leaves_the_whole_with_its_ledger():
    spend(packed("all", range(100)), budget=1)
    embed(packed("part", range(20)), "release", **TINY, ledger="new.json", fresh_ledger="ward 7 agreed again")
    page = Path("release/PRIVACY.md").read_text()
    assert "started afresh" in page and "ward 7" not in page
    with pytest.raises(UserError, match="Choose one"):
        spend(packed("repacked", range(100)))


@pytest.mark.parametrize("earlier_shards", ["kept", "deleted"])
def test_nothing_public_shows_an_overlap_with_an_earlier_set(earlier_shards, tmp_path, monkeypatch):
    public, private = [], []
    for shared in (1, 2):  # Of 20: one image decides whether the sets count as the same.
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / f"state-{shared}"))
        old = packed(f"old-{shared}", range(20))
        embed(old, f"first-{shared}", **TINY, delta=1e-7, budget=9, fresh_ledger="a new study")
        if earlier_shards == "deleted":
            shutil.rmtree(f"old-{shared}")
        new = packed(f"new-{shared}", range(20 - shared, 40 - shared))
        for out in (f"second-{shared}", f"third-{shared}"):
            made = embed(new, out, **TINY, budget=3)
            page = Path(out, "PRIVACY.md").read_text().replace(made.id, "")
            public.append(page + str(inspect(out)["record"]["ledger"]))
        private.append(made.releases)
        if earlier_shards == "kept":
            embed(f"old-{shared}", f"last-{shared}", **TINY)
            assert inspect(f"last-{shared}")["record"]["ledger"]["releases"] == 2
    assert private == [2, 3] and public[:2] == public[2:] and "ε = 1.465 at δ = 1e-05, for 2 releases" in public[1]


def test_the_statement_gives_the_true_epsilon_of_groups_and_the_sensitivity():
    embed(packed("shards", range(9)), "release", **TINY)
    page = Path("release/PRIVACY.md").read_text()
    assert "2, 10, 20, 50 images have ε = 2.15, 14.4, 36.5, 146" in page and "| sensitivity | 2:" in page


def stop_at_the_last_round(shards, monkeypatch):
    write = job.write_tensors

    def full(file, tensors):
        if file.stem.endswith("-1"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, tensors)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(job, "write_tensors", full)
        embed(shards, "release", **TWO_ROUNDS)
    return shards


@pytest.mark.parametrize("ledger", ["copied", "shared"])
def test_of_two_copies_of_a_job_only_one_is_finished_on_its_charge(ledger, monkeypatch):
    shutil.copytree(stop_at_the_last_round(packed("shards", range(9)), monkeypatch), "copy")
    named = {"ledger": "shards/ledger.json"} if ledger == "shared" else {}
    if named:
        Path("copy/ledger.json").unlink()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Release, "save", Mock(side_effect=KeyboardInterrupt))
        embed("shards", "first", **TWO_ROUNDS)
    shutil.rmtree(next(Path("shards").glob(".partial-*")))  # As if it lay on another machine.
    with pytest.raises(UserError, match="a copy of these shards went on"):
        embed("copy", "second", **TWO_ROUNDS, **named)
    shutil.rmtree(next(Path("copy").glob(".partial-*")))
    assert embed("copy", "second", **TWO_ROUNDS, **named).releases == 2


def test_a_permit_seals_one_result():
    ledger = spend(packed("shards", range(9)))
    shutil.copy(ledger.path, "copy.json")
    charge = charges(Path("shards"))[0]["id"]
    assert ledger.seal(charge, ["ours"]) and ledger.seal(charge, ["ours"])
    assert not Ledger("copy.json").seal(charge, ["theirs"])


def test_a_damaged_round_is_refused_and_nothing_is_lost(monkeypatch):
    file = next(stop_at_the_last_round(packed("shards", range(9)), monkeypatch).glob(".partial-*/*-0.safetensors"))
    sound = file.read_bytes()
    file.write_bytes(sound[:-1] + bytes([sound[-1] ^ 64]))
    with pytest.raises(UserError, match="one is damaged"):
        embed("shards", "release", **TWO_ROUNDS)
    file.write_bytes(sound)
    assert embed("shards", "release", **TWO_ROUNDS).releases == 1


def test_merge_refuses_one_charge_twice_and_points_out_one_ledger(caplog):
    embed(packed("shards", range(9)), "first", **TWO_ROUNDS)
    first = Release.load("first")
    last = first.recipe.views_of(1)[0].name
    replace(first, sums=first.sums | {last: first.sums[last] + 1}, record={}).save(Path("same-first-round"))
    replace(first, sums={name: sums + 1 for name, sums in first.sums.items()}).save(Path("same-id"))
    for twin in ("same-first-round", "same-id"):
        with pytest.raises(UserError, match="same site"):
            merge(["first", twin], "merged")
    embed("shards", "second", **TWO_ROUNDS)
    merge(["first", "second"], "merged")
    assert "charged to one ledger" in caplog.text
    assert "ε = 1.465 at δ = 1e-05, for 2 releases" in Path("merged/PRIVACY.md").read_text()


def test_a_merged_release_checks_the_generator_against_each_site():
    for name, rows in {"north": range(9), "south": range(9, 18)}.items():
        embed(packed(name, rows), f"{name}-release", **TWO_ROUNDS)
    merge(["north-release", "south-release"], "merged")
    shutil.rmtree("south")
    for row in (0, 9):
        Path(f"folder-{row}").mkdir()
        write_folders([PICTURES[row], *PICTURES[20:30]], Path(f"folder-{row}"), CLASSES)
        with pytest.raises(UserError, match="1 of the images"):
            fit("merged", "model", generator=f"folder:folder-{row}", generator_is_public=True, steps=0)
    for place, message in {"instances.npy": "--generator-is-public", "north/instances.npy": "private data"}.items():
        np.save(place, np.ones((1, 4)))
        with pytest.raises(UserError, match=message):
            fit("merged", "model", generator=f"icgan:weights?instances={place}", steps=0)
