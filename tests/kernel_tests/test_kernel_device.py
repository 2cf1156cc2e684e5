"""What a device can run, and the comparison that says whether it computes rightly."""

import shutil

import pytest
import torch

from kernel_tests.cases import DEVICE
from vpntk_kernels import backend, compare, fastest_dtype, rounding, uses_triton
from vpntk_kernels.launch import launch
from vpntk_kernels.tiles import Tile
from vpntk_kernels.trials import comparison

CUDA = torch.device("cuda", 0)
pytest.importorskip("triton")


@pytest.fixture
def card(monkeypatch, caplog):
    """Name a card's capability, on a machine that has a C compiler."""
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name if name == "gcc" else None)
    monkeypatch.setattr(backend.Path, "exists", lambda path: True)
    monkeypatch.setattr(backend.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(backend.logger, "propagate", False)
    yield lambda *capability: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    backend.triton_obstacle.cache_clear()
    backend._warn_once.cache_clear()


def test_ampere_runs_the_kernels_in_bf16(card, caplog):
    card(8, 0)
    backend.triton_obstacle.cache_clear()
    assert uses_triton("auto", CUDA) and not uses_triton("torch", CUDA) and not caplog.records
    assert fastest_dtype("auto", CUDA) == torch.bfloat16
    assert fastest_dtype("torch", CUDA) == fastest_dtype("triton", torch.device("cpu")) == torch.float32


@pytest.mark.parametrize(("capability", "compiler", "cause"), [((7, 5), "gcc", "sm_75"), ((9, 0), "cc9", "C compiler")])
def test_where_triton_cannot_run_the_twin_does_and_it_is_said_once(
    card, caplog, monkeypatch, capability, compiler, cause
):
    card(*capability)
    monkeypatch.setenv("CC", compiler)
    backend.triton_obstacle.cache_clear()
    assert not uses_triton("auto", CUDA) and not uses_triton("triton", CUDA)
    assert fastest_dtype("auto", CUDA) == torch.float32
    assert len(caplog.records) == 1 and cause in caplog.text


@pytest.mark.parametrize(("place", "value"), [(-1, None), (-5, 2**31), (-4, 1.0), (1, torch.ones(1, device="meta"))])
def test_the_interpreter_refuses_the_arguments_that_a_gpu_would(place, value):
    from vpntk_kernels.ntk.shallow_backward import _pull

    arguments = [*[torch.zeros(8)] * 9, 1, 1, 1, 1.0, 0.0]
    arguments[place] = value
    with pytest.raises(TypeError, match=f"cannot take that {_pull.arg_names[:14][place]}"):
        launch(_pull, 1, Tile(1, 1), *arguments, SOFT=False)


def failed(**options):
    return {verdict.name.split()[0]: verdict.detail for verdict in compare(DEVICE, **options) if not verdict.ok}


def test_the_full_comparison_finds_a_wrong_gradient_and_a_crash_and_nothing_else(monkeypatch):
    from vpntk_kernels.layers import kernel as layers
    from vpntk_kernels.moments import kernel as moments
    from vpntk_kernels.pixels import kernel as pixels

    monkeypatch.setattr(comparison, "FULL", [call for call in comparison.FULL if call.op != "ntk"])
    gradient = moments.gradient
    monkeypatch.setattr(moments, "gradient", lambda *args: gradient(*args) * 0.9)
    monkeypatch.setattr(layers, "gradient", lambda *args, right=layers.gradient: right(*args) * 0.9)
    monkeypatch.setattr(pixels, "stretch", None)
    found = failed()
    assert set(found) == {"mean", "moments", "statistics", "stretch"}
    assert found["mean"] == "the kernel is 1e-01 from the twin" and found["stretch"].startswith("TypeError")


def test_the_quick_comparison_finds_a_row_just_above_the_bound(monkeypatch):
    assert not failed(backend="torch", quick=True)
    monkeypatch.setattr(rounding, "SHRINK", 1 + 1e-5)
    found = failed(backend="torch", quick=True)
    assert set(found) == {"ntk", "mean", "moments", "outer", "residual"} and "adds 1.0000" in found["ntk"]
