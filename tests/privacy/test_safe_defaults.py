"""With no flag given, the statement is true, and nothing is spent or published by a slip."""

import json
import shutil
from pathlib import Path

import pytest

from support import CLASSES, charges, make_shards, pictures
from vpntk_dist import UserError, audit, budget, embed, inspect
from vpntk_dist.commands.own_weights import require_declared
from vpntk_dist.common.storage import require_empty
from vpntk_dist.privacy import register
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_dist.privacy.ledger_search import find_ledger
from vpntk_dist.privacy.options import Budgeted
from vpntk_dist.privacy.public_weights import PUBLIC_FOLDERS
from vpntk_dist.release.release import Release
from vpntk_shards import open_shards, pack, write_folders, write_shards

TINY = {"epsilon": 1, "preset": "dp-merf", "size": 2}
PICTURES = list(pictures(200, size=4))
PERSON = Guarantee(1, unit="person")


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def packed(name, rows):
    Path(name).mkdir()
    write_shards((PICTURES[row] for row in rows), Path(name), CLASSES)
    return name


def with_persons(name, ids, seed, **options):
    """One new picture for each id."""
    (folder := Path(f"{name}-images")).mkdir()
    write_folders(pictures(len(ids), size=4, seed=seed), folder, CLASSES)
    rows = (f"{file.name},{who}\n" for file, who in zip(sorted(folder.rglob("*.png")), ids, strict=True))
    Path("persons.csv").write_text("file,person\n" + "".join(rows))
    pack(folder, name, classes=CLASSES, persons="persons.csv", **options)
    return name


def found(shards, guarantee=PERSON, most=None):
    ledger = find_ledger(open_shards(shards), Budgeted(budget=most), guarantee)
    if most:
        ledger.limit(guarantee, most)
    return ledger


def spend(shards, guarantee=PERSON, most=None):
    ledger = found(shards, guarantee, most)
    ledger.draw(shards, 0, guarantee)
    return ledger.totals()


def as_an_earlier_version_left_it(shards):
    for file in (Path(shards, "ledger.json"), *register.folder().iterdir()):
        state = json.loads(file.read_text()) | {"budget": None, "budget_changes": []}
        for entry in (*state["images"], *state["charges"]):
            for key in ("persons", "pictures", "done"):
                entry.pop(key, None)
        file.write_text(json.dumps(state))
    shutil.rmtree(register.folder().with_name("pictures"))


def test_the_first_release_sets_the_budget_and_the_statement_gives_it():
    assert embed(packed("first", range(9)), "one", **TINY).budget == 1
    with pytest.raises(UserError, match=r"past its budget of 1\. .*first/ledger.json --raise-to 1\.47"):
        embed(packed("second", range(9)), "two", **TINY)
    with pytest.raises(UserError, match="can only lower"):
        embed("second", "two", **TINY, budget=2)
    budget("first/ledger.json", raise_to=2, reason="approved")
    assert embed("second", "two", **TINY).epsilon_spent == pytest.approx(1.46517)
    for out, ceiling in (("one", 1), ("two", 2)):
        assert f"this one included | ε = {ceiling} at δ = 1e-05 |" in Path(out, "PRIVACY.md").read_text()


def test_the_budget_of_a_ledger_that_is_gone_can_be_raised_as_the_refusal_says():
    embed(packed("first", range(9)), "one", **TINY)
    shutil.rmtree("first")
    with pytest.raises(UserError) as refusal:
        embed(packed("second", range(9)), "two", **TINY)
    budget(str(refusal.value).partition("vpntk budget ")[2].split()[0], raise_to=2, reason="approved")
    assert embed("second", "two", **TINY).releases == len(charges(Path("second"))) == 2


def test_a_ledger_without_a_budget_is_spent_up_until_it_gets_one():
    embed(packed("shards", range(9)), "one", **TINY)
    as_an_earlier_version_left_it("shards")
    assert inspect("shards/ledger.json")["budget"] == pytest.approx(1)
    with pytest.raises(UserError, match=r"--budget 1\.47"):
        embed("shards", "two", **TINY)
    assert embed("shards", "two", **TINY, budget=1.47).releases == 2


def test_a_ceiling_is_never_stated_at_a_smaller_delta_than_it_holds_at():
    embed(packed("first", range(9)), "one", **TINY, budget=5)
    with pytest.raises(UserError, match="Use --delta 1e-05"):
        embed(packed("second", range(9)), "two", **TINY, delta=1e-7)


@pytest.mark.parametrize("returning", [1, 20])
@pytest.mark.parametrize("is_old", [False, True])
def test_new_images_of_the_same_persons_count_against_their_budget(returning, is_old):
    spend(with_persons("january", range(1, 21), seed=1))
    if is_old:
        as_an_earlier_version_left_it("january")
    ids = [f"{number:04}" for number in range(21 - returning, 41 - returning)]
    with pytest.raises(UserError, match=rf"past its budget.* counted {returning} of these persons.*--id-scope"):
        spend(with_persons("february", ids, seed=2))
    assert spend(with_persons("unrelated", ids, seed=3, id_scope="another study"))["releases"] == 1
    budget("january/ledger.json", raise_to=1.5, reason="a second visit")
    assert spend("february", most=1.5)["epsilon_overall"] == pytest.approx(1.46517)


@pytest.mark.parametrize("returning", [1, 20])
@pytest.mark.parametrize(("first", "second"), [("person", "image"), ("image", "person"), ("image", "image")])
def test_persons_tie_two_sets_unless_both_protect_images(first, second, returning):
    spend(with_persons("january", range(20), seed=1), Guarantee(1, unit=first), most=5)
    with_persons("february", range(20 - returning, 40 - returning), seed=2)
    if first == second:
        assert spend("february", Guarantee(1))["epsilon_overall"] == pytest.approx(1)
    else:
        with pytest.raises(UserError, match=r"--unit.*--id-scope"):
            spend("february", Guarantee(1, unit=second), most=5)


def test_a_refused_study_does_not_lower_the_budget_of_its_namesakes():
    spend(with_persons("ours", range(9), seed=1), most=5)
    with pytest.raises(UserError, match="--id-scope"):
        embed(with_persons("theirs", range(9), seed=2), "release", **TINY, unit="person", budget=1)
    assert inspect("ours/ledger.json")["budget"] == 5


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_sets_that_start_at_once_cannot_both_pass(order):
    ledgers = [found(packed(f"set-{start}", range(start, start + 100)), Guarantee(1), 1) for start in (0, 98)]
    first, second = ledgers[::order]
    assert first.path != second.path
    for ledger in ledgers:
        ledger.admit(Guarantee(1))
    first.draw("first", 0, Guarantee(1))
    with pytest.raises(UserError, match="past its budget"):
        second.draw("second", 0, Guarantee(1))


def test_nothing_is_released_without_a_register(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("file/state").resolve()))
    with pytest.raises(UserError, match=r"cannot be written.*XDG_STATE_HOME"):
        embed(packed("shards", range(9)), "release", **TINY)
    assert inspect("shards")["ledger"] is None


@pytest.mark.parametrize("ids", [["ANONYMOUS"] * 6, ["ANONYMOUS"] * 20 + list(range(10))])
def test_one_id_for_most_patients_spends_nothing(ids):
    with pytest.raises(UserError, match="One person's id has"):
        embed(with_persons("shards", ids, seed=1), "release", **TINY, unit="person")
    assert not charges(Path("shards"))


def test_a_class_that_cannot_be_read_spends_nothing_but_an_empty_or_single_one_is_released():
    Path("images").mkdir()
    write_folders(pictures(6, 1, size=4), Path("images"), CLASSES)
    Path("images/blue/broken.png").write_bytes(b"broken")
    pack("images", "broken", classes=CLASSES, min_readable=0)
    with pytest.raises(UserError, match="No image of 'blue' in"):
        embed("broken", "release", **TINY)
    assert embed(make_shards(Path("single"), 6, ["all"]), "single-release", **TINY).releases == 1
    assert embed(packed("empty", [0, 3]), "empty-release", **TINY).releases == 1


def test_copies_of_a_picture_are_not_released_as_separate_units():
    with pytest.raises(UserError, match=r"is there 10 times, so it would get only ε = 14\.4"):
        embed(packed("shards", [*range(9), *[0] * 9]), "release", **TINY)
    assert not charges(Path("shards"))


def test_a_mount_point_is_refused_before_the_charge_unless_it_is_filled_in_place(monkeypatch):
    (volume := Path("volume").resolve()).mkdir()
    (volume / "lost+found").mkdir()
    monkeypatch.setattr(Path, "is_mount", lambda path: path == volume)
    with pytest.raises(UserError, match="mount point"):
        embed(packed("shards", range(9)), volume, **TINY)
    require_empty(volume)
    assert embed("shards", volume / "release", **TINY).releases == 1


def test_local_weights_need_a_declaration_which_the_release_keeps(extractor, monkeypatch):
    monkeypatch.setenv(PUBLIC_FOLDERS, str(Path("elsewhere").resolve()))
    monkeypatch.setattr("support.own_network", None, raising=False)
    packed("shards", range(9))
    paper = {"epsilon": 1, "preset": "paper", "size": 8, "extractor": extractor}
    for options in (paper, TINY | {"preset": "dp-ntk", "ntk_network": "support:own_network"}):
        with pytest.raises(UserError, match="--weights-are-public"):
            embed("shards", "release", **options)
    assert not Path("shards/ledger.json").exists()
    embed("shards", "release", **paper, weights_are_public=True)
    release = Release.load("release")
    assert "declared public" in Path("release/PRIVACY.md").read_text()
    require_declared(release.recipe, False, release.record)
    with pytest.raises(UserError, match="--weights-are-public"):  # As an earlier version made it.
        require_declared(release.recipe, False, {"id": release.record["id"]})


@pytest.mark.parametrize("is_old", [False, True])
def test_an_audit_takes_only_the_images_that_were_released(is_old):
    embed(packed("members", range(30)), "release", **TINY)
    if is_old:
        as_an_earlier_version_left_it("members")
    attack = {"release": "release", "others": packed("others", range(30, 40)), "candidates": 5}
    for wrong in (packed("strangers", range(40, 70)), packed("part", range(29))):
        with pytest.raises(UserError, match="was not made from"):
            audit(members=wrong, **attack)
    shutil.rmtree(register.folder())
    with pytest.raises(UserError, match="No ledger here"):
        audit(members=packed("repacked", range(29, -1, -1)), **attack)
    assert audit(members="repacked", ledger="members/ledger.json", **attack).candidates["members"] == 5
