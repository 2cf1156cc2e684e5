import json
from pathlib import Path

import pytest

from distributed.workers import fits, killed, on_ranks
from support import weights_of
from vpntk_dist import UserError, fit
from vpntk_dist.engine.fitting import deepspeed_engine

LAUNCH = Path(__file__).parents[2] / "launch"
STEP = "vpntk_dist.engine.fitting.training:Trainer.step"


def zero(name):
    return {"engine": "deepspeed", "deepspeed_config": LAUNCH / f"{name}.json"}


@pytest.mark.parametrize(("preset", "lr"), [("paper", 0.1), ("images", 10)])
def test_deepspeed_equals_ddp_with_sgd_on_two_ranks(preset, lr, release_of, tmp_path):
    variants = {
        "start": {"steps": 0},
        "ddp": {},
        "zero1": {"engine": "deepspeed"},
        "zero2": zero("zero2"),
        "zero1 in pieces": zero("zero1") | {"micro_batch": 5},
        "zero2 in pieces": zero("zero2") | {"micro_batch": 5},
        "bf16": zero("zero2-bf16"),
        "bf16 in pieces": zero("zero2-bf16") | {"micro_batch": 5},
    }
    options = {"steps": 4, "optimizer": "sgd", "lr": lr, "batch_size": 24, "bank": 8}
    assert on_ranks(2, fits, release_of(preset), {tmp_path / k: options | v for k, v in variants.items()}) == [0, 0]
    start, ddp, *others, half, half_in_pieces = (weights_of(tmp_path / name) for name in variants)
    assert (ddp - start).abs().max() > 1e-3
    assert all((weights - ddp).abs().max() < 1e-5 for weights in others)
    assert all(0 < (weights - ddp).norm() < 0.3 * (ddp - start).norm() for weights in (half, half_in_pieces))


@pytest.mark.parametrize(
    ("first", "then"), [((2, zero("zero2")), (1, {})), ((2, {}), (1, zero("zero1"))), ((1, {}), (2, zero("zero2")))]
)
def test_a_checkpoint_moves_between_engines_and_rank_counts(first, then, release_of, tmp_path):
    release, options = release_of("pearl"), {"steps": 6, "checkpoint_every": 3, "batch_size": 24, "lr": 1e-3}
    assert all(on_ranks(first[0], killed, 0, STEP, 5, fit, release, tmp_path / "moved", **options, **first[1]))
    assert not any(on_ranks(then[0], killed, 0, STEP, 4, fit, release, tmp_path / "moved", **options, **then[1]))
    assert on_ranks(1, fit, release, tmp_path / "unbroken", **options) == [0]
    assert (weights_of(tmp_path / "moved") - weights_of(tmp_path / "unbroken")).abs().mean() < 1e-6


def test_either_engine_goes_on_from_a_model_without_its_optimiser(release_of, tmp_path):
    fit(release_of("pearl"), tmp_path / "short", steps=1, batch_size=24, lr=1e-3)
    (tmp_path / "short/training.safetensors").unlink()
    longer = {
        tmp_path / name: {"steps": 3, "resume": tmp_path / "short", "engine": name} for name in ("ddp", "deepspeed")
    }
    assert on_ranks(1, fits, release_of("pearl"), longer) == [0]
    assert (weights_of(tmp_path / "ddp") - weights_of(tmp_path / "deepspeed")).abs().mean() < 1e-6


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "not a DeepSpeed configuration"),
        ({"zero_optimization": {"stage": 3}}, "stage 1 or 2"),
        ({"gradient_clipping": 1}, "gradient_clipping"),
        ({"optimizer": {"type": "Adam"}}, "optimizer"),
    ],
)
def test_configurations_that_would_change_the_result_are_refused(config, message, release_of, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        fit(release_of("paper"), tmp_path / "model", engine="deepspeed", deepspeed_config=tmp_path / "config.json")


def test_the_missing_extra_is_named(release_of, tmp_path, monkeypatch):
    monkeypatch.setattr(deepspeed_engine, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"vpntk\[deepspeed\]"):
        fit(release_of("paper"), tmp_path / "model", engine="deepspeed")
