"""A GPU that cannot be used, and torchrun's variables without torchrun."""

from unittest import mock

import pytest
import torch

from support import SMALL, charges
from vpntk_dist import UserError, embed
from vpntk_dist.commands.cli import main
from vpntk_dist.common import machine
from vpntk_dist.common.ranks import Ranks

RANK_OF_EIGHT = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.fixture(autouse=True)
def no_cuda(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.distributed, "rendezvous", mock.Mock(side_effect=AssertionError("it went on to meet")))


@pytest.mark.parametrize("variables", [{}, RANK_OF_EIGHT])
def test_an_old_driver_stops_embed_and_doctor(variables, shards, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with mock.patch.dict("os.environ", variables):
        with pytest.raises(UserError, match="driver 580 or later"):
            embed(shards, tmp_path / "release", epsilon=1, **SMALL)
        assert main(["doctor"]) == 2
    assert not charges(shards) and "driver 580 or later" in capfd.readouterr().err


def test_a_card_that_pytorch_cannot_count_is_refused_unless_it_is_hidden(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UserError, match="built without CUDA"):
        Ranks.alone()
    for hidden in "", "-1":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert Ranks.alone().device.type == "cpu"


def test_a_card_that_starts_but_cannot_compute_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=RuntimeError("no kernel image is available\nAdvice")))
    with pytest.raises(UserError, match=r"\(no kernel image is available\)"):
        Ranks.alone()


@pytest.mark.parametrize("variables", [{"WORLD_SIZE": "2"}, {"WORLD_SIZE": "", "RANK": ""}, {"RANK": "3"}])
def test_a_job_scripts_variables_leave_a_process_alone(variables):
    with mock.patch.dict("os.environ", variables):
        assert Ranks.join() == Ranks.alone()


@pytest.mark.parametrize("variables", [{"RANK": "0", "WORLD_SIZE": "2"}, RANK_OF_EIGHT | {"RANK": "8"}])
def test_a_rank_that_could_never_meet_the_others_is_refused(variables):
    with mock.patch.dict("os.environ", variables), pytest.raises(UserError, match="unset WORLD_SIZE"):
        Ranks.join()
