"""No slip starts a count from zero, pays twice, or spends on what was bound to fail."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import CLASSES, charges, make_shards, pictures
from vpntk_dist.engine.releasing import job, rounds
from vpntk_dist.privacy import ledger_search, register
from vpntk_shards import pack, write_folders

TINY = ("--epsilon", 1, "--preset", "dp-merf", "--size", 2)
TWO = pytest.approx(1.46517)


@pytest.fixture
def embed(vpntk, tmp_path, monkeypatch):
    """Releases into ever new folders, from a working folder with the class folders `images`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "images").mkdir()
    write_folders(pictures(30), tmp_path / "images", CLASSES)
    outs = (f"release-{number}" for number in range(99))
    return lambda shards, *words, **more: vpntk("embed", shards, "--out", next(outs), *TINY, *words, **more)


def packed(out, **options):
    pack("images", out, classes=CLASSES, **options)
    return out


def test_a_tilde_is_the_home_folder(embed, vpntk, tmp_path):
    vpntk("pack", "images", "--out=~/shards", "--classes", ",".join(CLASSES))
    vpntk("embed", "~/shards", "--out=~/release", "--ledger=~/books/ledger.json", *TINY)
    assert vpntk("inspect", "~/books/ledger.json")["releases"] == 1
    assert (tmp_path / "home/release/release.json").exists() and not (tmp_path / "~").exists()


def test_the_same_images_find_their_ledger(embed, tmp_path):
    first = embed(packed("first"), "--budget", 1.5)
    next((tmp_path / "images/red").iterdir()).unlink()
    second = embed(packed("second", shard_size=7))
    assert second["ledger"] == first["ledger"] and second["epsilon_spent"] == TWO
    assert "past its budget" in embed(packed("third"), status=2)
    assert embed(make_shards(tmp_path / "others", seed=1))["releases"] == 1
    assert register.folder().stat().st_mode & 0o777 == 0o700


def test_deleting_the_shards_does_not_delete_their_ledger(embed):
    embed(packed("shards"), "--budget", 2)
    shutil.rmtree("shards")
    again = embed(packed("shards"))
    assert again["epsilon_spent"] == TWO and again["budget"] == 2


def test_an_old_copy_of_a_ledger_forgets_nothing(embed):
    embed(packed("shards"), "--budget", 3)
    shutil.copytree("shards", "backup")
    embed("shards")
    assert embed("backup")["releases"] == 3 and embed("shards")["releases"] == 4


@pytest.mark.parametrize("remembered", [True, False])
def test_a_deleted_ledger_is_not_made_anew(remembered, embed, tmp_path):
    embed(packed("shards", ledger="book.json"), "--budget", 2)
    (tmp_path / "book.json").unlink()
    if not remembered:
        shutil.rmtree(register.folder())
    assert "missing" in embed("shards", status=2) and not (tmp_path / "book.json").exists()
    if remembered:
        shutil.copy(next(register.folder().iterdir()), "book.json")
        assert embed("shards")["epsilon_spent"] == TWO


@pytest.mark.parametrize("named", [None, "book.json"])
def test_another_ledger_takes_a_recorded_fresh_start(named, embed, vpntk):
    first = embed(packed("shards", ledger=named))["ledger"]
    assert "--fresh-ledger" in embed("shards", "--ledger", "other.json", status=2)
    assert "never emptied" in embed("shards", "--fresh-ledger", "a new study", status=2)
    assert embed("shards", "--ledger", "other.json", "--fresh-ledger", "a new study", "--budget", 2)["releases"] == 1
    assert [vpntk("inspect", path)["events"][0]["reason"] for path in (first, "other.json")] == ["a new study"] * 2
    assert embed("shards", "--ledger", "other.json")["releases"] == 2 and embed(packed("again"))["releases"] == 3


def test_the_total_stands_beside_the_ledgers_delta(embed):
    embed(packed("shards"), "--budget", 2)
    result = embed("shards", "--delta", 1e-9)
    assert (result["delta"], result["ledger_delta"]) == (1e-9, 1e-5)
    page = Path(result["release"], "PRIVACY.md").read_text()
    assert f"ε = {result['epsilon_spent']:.4g} at δ = 1e-05, for 2 releases" in page


def test_a_resumed_embed_pays_once_in_another_precision_and_folder(vpntk, shards, tmp_path, extractor, monkeypatch):
    words = ("--epsilon", 1, "--preset", "two-rounds", "--size", 8, "--extractor", extractor)
    sum_round = rounds.sum_round

    def stopping(reader, round, *rest):
        if round:
            raise KeyboardInterrupt
        return sum_round(reader, round, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "sum_round", stopping)
        vpntk("embed", shards, "--out", tmp_path / "first", *words, status=130)
    moved = shards.rename(tmp_path / "moved")
    assert len(charges(moved)) == 1
    assert vpntk("embed", moved, "--out", tmp_path / "second", *words, "--precision", "bf16")["releases"] == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--preset dp-merf --prompt steered", "cannot be fitted"),
        ("--preset dp-merf --prompt latent", "no longer offered"),
        ("--preset dp-ntk --prompt critic", "pearl"),
        ("--preset dp-merf --generator procedural", "generator of its own"),
        ("--preset dp-merf --classifier linear --judge-extractor no/such-model", "no/such-model"),
        ("--preset dp-merf --fidelity-extractor no/such-model", "no/such-model"),
        ("--preset dp-merf --count 100000000", "Lower --count"),
        ("--micro-batch 0", "--micro-batch"),
        ("--checkpoint-every 0", "--checkpoint-every"),
        ("--deepspeed-config none.json", "--engine deepspeed"),
    ],
)
def test_run_finds_a_later_steps_mistake_before_the_charge(words, cause, vpntk, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**10))
    line = ("--out", tmp_path / "run", "--test", shards, "--epsilon", 1, "--size", 4, *words.split())
    assert cause in vpntk("run", shards, *line, status=2)
    assert not charges(shards) and not (tmp_path / "run").exists()


def test_shards_with_no_readable_image_are_not_spent(embed, tmp_path):
    for file in (tmp_path / "images").rglob("*.png"):
        file.write_bytes(b"not an image" + file.name.encode())
    assert "can be read" in embed(packed("shards", min_readable=0), status=2) and not charges(tmp_path / "shards")


def test_shards_on_a_read_only_disk(embed, tmp_path, monkeypatch):
    shards, temporary = tmp_path / packed("shards"), ledger_search.tempfile.TemporaryFile

    def refusing(dir):
        if dir == shards:
            raise OSError(30, "Read-only file system")
        return temporary(dir=dir)

    monkeypatch.setattr(ledger_search.tempfile, "TemporaryFile", refusing)
    monkeypatch.setattr(job.os, "access", lambda path, mode: str(path) != str(shards))
    before = sorted(shards.iterdir())
    assert "with --ledger" in embed(shards, status=2)
    assert embed(shards, "--ledger", "book.json")["releases"] == 1 and sorted(shards.iterdir()) == before


def test_too_many_classes_are_refused_at_once(vpntk, tmp_path):
    shards = make_shards(tmp_path / "shards", 3, [str(number) for number in range(1000)])
    message = vpntk("embed", shards, "--out", tmp_path / "out", "--epsilon", 1, "--preset", "two-rounds", status=2)
    assert "at most 200 classes" in message and not charges(shards)
