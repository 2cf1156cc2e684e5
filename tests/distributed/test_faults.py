import pytest
import torch
from safetensors.torch import load_file

from distributed.workers import command, finish, killed, on_ranks, start
from support import SMALL, charges, exact_sums, flat, make_shards, weights_of
from vpntk_dist import embed, fit
from vpntk_dist.engine.releasing.reader import Reader
from vpntk_dist.release.release import Release

DECODE = "vpntk_dist.engine.releasing.decoding._decode"
JOB = "vpntk_dist.engine.releasing.job"
SUM_ROUND = "vpntk_dist.engine.releasing.rounds.sum_round"


@pytest.mark.parametrize(
    ("rank", "place", "call", "charged", "in_all"),
    [
        (1, "vpntk_dist.common.ranks:Ranks.agree", 1, 0, 1),
        (1, "vpntk_shards:ShardSet.read", 2, 0, 1),
        (0, "vpntk_shards:ShardSet.read", 2, 0, 1),
        (1, "vpntk_dist.common.ranks:Ranks.sum", 1, 0, 1),
        (0, "vpntk_dist.privacy.ledger:Ledger.draw", 1, 0, 1),
        (0, f"{JOB}.add_noise", 2, 1, 1),  # That noise was never saved, so nothing has seen it.
        (1, "vpntk_dist.common.ranks:Ranks.sum", 2, 1, 1),
        (0, f"{JOB}.write_tensors", 2, 1, 1),
        (0, "vpntk_dist.release.release.write_json", 1, 1, 1),
    ],
)
def test_a_killed_rank_leaves_no_release_and_the_rerun_a_whole_one(rank, place, call, charged, in_all, tmp_path):
    shards, out = make_shards(tmp_path / "shards", shard_size=10), tmp_path / "release"
    statuses = on_ranks(2, killed, rank, place, call, embed, shards, out, epsilon=1e8, **SMALL)
    assert statuses[rank] == -9 and all(statuses)
    assert not out.exists() and len(charges(shards)) == charged
    assert on_ranks(3, embed, shards, out, epsilon=1e8, **SMALL) == [0, 0, 0]
    release = Release.load(out)
    assert torch.allclose(flat(release.sums), flat(exact_sums(shards, release=release)), rtol=0, atol=2e-3)
    assert len(charges(shards)) == in_all and not list(shards.glob(".partial*"))


def test_the_images_preset_goes_on_after_two_kills_on_other_ranks(tmp_path):
    """Once among the rounds of appearance, and once among the classifier's steps.

    Each round adapts to the noise before it, so a round that was resumed wrongly leaves more than noise over.
    """
    shards = make_shards(tmp_path / "shards", 30, shard_size=10)
    out = tmp_path / "release"
    options = {"epsilon": 1000, "preset": "images", "size": 8, "workers": 0}
    saved = {}
    for ranks, victim, call in [(2, 1, 4), (1, 0, 20)]:
        statuses = on_ranks(ranks, killed, victim, SUM_ROUND, call, embed, shards, out, **options)
        assert statuses[victim] == -9 and not out.exists()
        for file in shards.glob(".partial-*/*.safetensors"):
            saved = load_file(file) | saved
    assert on_ranks(2, embed, shards, out, **options) == [0, 0]
    release = Release.load(out)
    assert len(charges(shards)) == 1 and not list(shards.glob(".partial*"))
    early = [view.name for view in release.recipe.views if view.round < 22]
    assert all(torch.equal(saved[name], release.sums[name]) for name in early)
    for name, exact in exact_sums(shards, release=release).items():
        assert (release.sums[name] - exact).abs().max() < 7 * release.noise_std, name


def test_a_resumed_pass_reads_only_what_is_left(tmp_path, monkeypatch):
    shards, out = make_shards(tmp_path / "shards", shard_size=10), tmp_path / "release"
    on_ranks(1, killed, 0, DECODE, 5, embed, shards, out, epsilon=1, precision="fp32", workers=0, **SMALL)
    (partial,) = shards.glob(".partial*")
    assert partial.stat().st_mode & 0o777 == 0o700
    rounds, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *given: rounds.append(sorted(given[1])) or read(*given))
    embed(shards, out, epsilon=1, precision="fp32", workers=0, **SMALL)
    assert rounds[0] == [4, 5] and not partial.exists()


@pytest.mark.parametrize(
    ("outputs", "more", "made"), [("abc", [], 1), ("abc", ["--budget", 1.5], 2), ("aa", ["--budget", 2], 1)]
)
def test_runs_at_once_on_one_ledger(outputs, more, made, shards, tmp_path):
    words = ["embed", shards, "--epsilon", 1, "--preset", "dp-merf", "--size", 2, *more, "--out"]
    statuses = finish([process for name in outputs for process in start(1, command, *words, tmp_path / "out" / name)])
    assert sorted(statuses) == [0] * made + [2] * (len(outputs) - made)
    assert len(charges(shards)) == len(list((tmp_path / "out").iterdir())) == made


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_fit_goes_on_with_other_ranks(rank, release_of, tmp_path):
    release, options = release_of("two-rounds"), {"steps": 6, "checkpoint_every": 2, "batch_size": 24, "lr": 1e-3}
    place = "vpntk_dist.engine.fitting.training:Trainer.step"
    assert all(on_ranks(2, killed, rank, place, 4, fit, release, tmp_path / "model", **options))
    # It would be killed again if it took more than the four steps that are left.
    assert on_ranks(3, killed, rank, place, 5, fit, release, tmp_path / "model", **options) == [0, 0, 0]
    assert on_ranks(1, fit, release, tmp_path / "unbroken", **options) == [0]
    assert (weights_of(tmp_path / "model") - weights_of(tmp_path / "unbroken")).abs().mean() < 1e-5
