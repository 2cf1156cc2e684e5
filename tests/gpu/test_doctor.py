import json
import shutil

import pytest
import torch

from distributed.workers import on_ranks
from gpu.work import save_doctors_result
from support import SMALL, charges
from vpntk_dist import UserError, embed
from vpntk_dist.commands.checks import doctor
from vpntk_dist.commands.cli import main
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_kernels.backend import implementation

PRESETS = doctor.PRESETS.names()


def plant(monkeypatch, triton):
    """Make the sums of moments 1% too large."""
    module = implementation("moments", triton)
    monkeypatch.setattr(module, "sums", lambda *args, right=module.sums: 1.01 * right(*args))


def test_doctor_passes_on_a_cpu(capfd, monkeypatch):
    monkeypatch.setattr(doctor, "is_downloaded", lambda name: False)
    assert main(["doctor", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    names = [row["check"] for row in result["checks"]]
    assert result["passed"] and {row["verdict"] for row in result["checks"]} == {"ok"}
    assert {"collective", "shared memory", "extractor untrained", *(f"preset {name}" for name in PRESETS)} < set(names)


def test_a_wrong_kernel_on_one_of_two_ranks_is_found(tmp_path):
    pytest.importorskip("triton")
    assert on_ranks(2, save_doctors_result, tmp_path / "result.json") == [0, 0]
    result = json.loads((tmp_path / "result.json").read_text())
    failed = [row for row in result["checks"] if row["verdict"] != "ok"]
    assert not result["passed"] and len(result["devices"]) == 2 and "2 ranks" in result["checks"][0]["detail"]
    assert {row["check"].split()[1] for row in failed} == {"mean", "moments"}
    assert all(row["detail"].startswith("rank 1: the kernel is") for row in failed)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_embed_refuses_a_wrong_kernel_before_any_charge(backend, shards, tmp_path, monkeypatch):
    plant(monkeypatch, backend == "triton")
    with pytest.raises(UserError, match="computes wrongly"):
        embed(shards, tmp_path / "release", epsilon=1, backend=backend, **SMALL)
    assert not charges(shards)


@pytest.mark.parametrize(
    ("gain", "precision", "message"), [(1e6, "fp16", "In fp16.*--precision"), (torch.nan, "auto", "not finite")]
)
def test_embed_refuses_an_overflow_before_any_charge(gain, precision, message, extractor, shards, tmp_path):
    folder = shutil.copytree(extractor, tmp_path / "extractor")
    state = read_tensors(folder / "model.safetensors")
    write_tensors(folder / "model.safetensors", state | {"conv1.0.weight": state["conv1.0.weight"] * gain})
    with pytest.raises(UserError, match=message):
        embed(shards, tmp_path / "release", epsilon=1, preset="paper", size=8, extractor=folder, precision=precision)
    assert not charges(shards)
