import pytest
import torch

from distributed.workers import command, fits, on_ranks, save_sums
from support import charges, exact_sums, flat, make_shards, weights_of
from vpntk_dist import fit, sample
from vpntk_dist.common.tensors import read_tensors

EMBED = ("--epsilon", 1, "--preset", "two-rounds", "--size", 8, "--extractor", "none")


@pytest.mark.parametrize(("ranks", "count"), [(2, 60), (3, 60), (3, 5)])
def test_the_sums_do_not_depend_on_the_ranks(ranks, count, tmp_path, extractor):
    shards = make_shards(tmp_path / "shards", count)  # Five images are one block, so two ranks get none.
    # Later rounds add a rank's resident rows in fp32, 256 at a time, and which rows meet depends on the ranks.
    for preset, rounding in (("paper", 1e-12), ("images", 1e-5)):
        assert on_ranks(1, save_sums, tmp_path / "one", shards, preset, extractor) == [0]
        assert on_ranks(ranks, save_sums, tmp_path / "many", shards, preset, extractor, workers=1) == [0] * ranks
        one, many = (read_tensors(tmp_path / name) for name in ("one", "many"))
        assert set(many) == set(exact_sums(shards, preset, extractor))
        assert torch.allclose(flat(one), flat(many), rtol=0, atol=rounding)


@pytest.mark.parametrize(("preset", "lr"), [("paper", 0.1), ("two-rounds", 10)])
def test_prompts_trained_with_sgd_agree_on_one_and_two_ranks(preset, lr, release_of, tmp_path):
    options = {"steps": 4, "optimizer": "sgd", "lr": lr, "batch_size": 24, "bank": 8}
    alone = {tmp_path / "start": options | {"steps": 0}, tmp_path / "one": options}
    shared = {tmp_path / "two": options, tmp_path / "pieces": options | {"micro_batch": 5}}
    assert on_ranks(1, fits, release_of(preset), alone) + on_ranks(2, fits, release_of(preset), shared) == [0, 0, 0]
    start, one = map(weights_of, alone)
    for out in shared:
        assert (weights_of(out) - one).norm() < 1e-3 * (one - start).norm()


@pytest.mark.parametrize(
    ("preset", "count", "file"), [("images", 200, "shard-000000.tar"), ("paper", 9000, "features.safetensors")]
)
def test_samples_do_not_depend_on_the_ranks(preset, count, file, release_of, tmp_path):
    fit(release_of(preset), tmp_path / "model", steps=0, bank=8)
    for ranks in (1, 2):
        assert not any(on_ranks(ranks, sample, tmp_path / "model", tmp_path / str(ranks), count=count))
    assert (tmp_path / "1" / file).read_bytes() == (tmp_path / "2" / file).read_bytes()


@pytest.mark.parametrize("difference", [("--epsilon", 2), ("--seed", 1), ("--epsilon", -1)])
def test_ranks_that_disagree_release_nothing(difference, shards, tmp_path):
    assert on_ranks(2, command, "embed", shards, "--out", tmp_path / "out", *EMBED, rank_1_adds=difference) == [2, 2]
    assert not (tmp_path / "out").exists() and not charges(shards)


def test_one_ranks_damaged_shard_stops_all(shards, tmp_path):
    tar = shards / "shard-000001.tar"
    tar.write_bytes(tar.read_bytes().replace(b"PNG", b"png", 1))
    assert on_ranks(3, command, "embed", shards, "--out", tmp_path / "out", *EMBED) == [2, 2, 2]
    assert not (tmp_path / "out").exists() and not charges(shards)
