"""Tuning chooses the fastest way that is right, from made-up rows alone, and nothing it meets can fail a call."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernel_tests.cases import make_op, make_rows, relative_error, with_gradient
from vpntk_kernels import dispatch, mean_sums, tiles, tuning
from vpntk_kernels.dispatch import Call, Choice
from vpntk_kernels.moments import twin
from vpntk_kernels.trials import search
from vpntk_kernels.trials.trial import TOLERANCE, Trial

CPU = torch.device("cpu")
ROWS = tuple(tensor.cpu() for tensor in make_rows(9, 5, 2, torch.float32))
NAME = "mean fp32 9×5 into 2"


@pytest.fixture(autouse=True)
def timed(monkeypatch, tmp_path):
    """The choices that were timed. By this clock, the compiled twin is the fastest."""
    timed = []

    def seconds(trial, choice):
        timed.append(choice)
        return 1.0 if choice.way == "compiled" else 2.0

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Trial, "seconds", seconds)
    monkeypatch.setattr(dispatch, "_compiled", lambda closed: closed)
    yield timed
    dispatch.CHOSEN.clear()


def tuned():
    with tuning(cpu=True) as choices:
        sums = mean_sums(*ROWS, 2)
    assert relative_error(sums, mean_sums(*ROWS, 2, backend="torch")) < 1e-6
    return choices


def test_the_fastest_is_reported_and_runs_afterwards(monkeypatch):
    assert tuned() == {NAME: "compiled"}
    monkeypatch.setattr(twin, "closed", lambda *args: ("closed", None))
    assert mean_sums(*ROWS, 2) == "closed"
    assert mean_sums(*ROWS, 2, backend="torch").shape == (2, 5)


def test_nothing_is_timed_outside_tuning_or_on_a_cpu_unasked(timed):
    mean_sums(*ROWS, 2)
    with tuning() as choices:
        mean_sums(*ROWS, 2)
    assert not timed and not choices and not dispatch.CHOSEN


def test_trials_see_only_made_up_rows_and_leave_the_global_generator_alone(monkeypatch):
    seen, sums = [], twin.closed
    monkeypatch.setattr(twin, "closed", lambda x, *rest: seen.append(x) or sums(x, *rest))
    state = torch.get_rng_state()
    tuned()
    *trials, real = seen
    assert trials and not any(torch.isin(x, ROWS[0]).any() for x in trials) and torch.equal(real, ROWS[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_the_next_process_reads_the_cache_unless_it_is_damaged(timed, tmp_path):
    tuned()
    dispatch.CHOSEN.clear()
    assert tuned() == {NAME: "compiled"} and len(timed) == 2
    (file,) = tmp_path.rglob("*.json")
    for count, text in enumerate(['{"way": "comp', "[]", '{"way": "triton", "tiling": {"stream": [3, 1]}}']):
        file.write_text(text)
        dispatch.CHOSEN.clear()
        assert tuned() == {NAME: "compiled"} and len(timed) == 4 + 2 * count


def test_only_calls_with_much_arithmetic_are_tuned(monkeypatch):
    searched = []
    monkeypatch.setattr(search, "uses_triton", lambda *args: True)
    monkeypatch.setattr(search, "fastest", lambda call, device: searched.append(call) or Choice("torch"))
    small = [Call("outer", torch.float32, 256, 1024, 10), Call("residual", torch.float32, 256, 1489, 1000)]
    large = Call("ntk", torch.bfloat16, 65_536, 512, 10, widths=(1024, 1))
    with tuning():
        for call in (*small, large):
            dispatch._choose(call, "auto", CPU)
    assert searched == [large]


def test_ranks_that_start_together_search_once(timed):
    together, trial = threading.Barrier(3), Trial(Call.of("mean", ROWS[0], 2), CPU)

    def rank(_):
        together.wait()
        return search.fastest(trial.call, CPU)

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(rank, range(3))) == [Choice("compiled")] * 3
    assert len(timed) == 2


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "vpntk").touch()
    assert tuned() == {NAME: "compiled"}


@pytest.mark.parametrize("factor", [0.9, 1 + 1e-5, None], ids=["wrong", "above the bound", "failing"])
def test_a_faster_way_that_is_not_right_is_never_chosen(monkeypatch, factor):
    sums = twin.closed
    monkeypatch.setattr(twin, "closed", lambda *args: (sums(*args)[0] * factor, None))
    assert tuned() == {NAME: "torch"}


def test_a_trial_that_cannot_even_start_leaves_the_shipped_way(monkeypatch, caplog):
    def no_memory(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(search, "Trial", no_memory)
    monkeypatch.setattr(search.logger, "handlers", [caplog.handler])
    assert tuned() == {NAME: "torch"} and "Could not tune" in caplog.text


def test_every_alternative_tile_is_right_and_the_fastest_of_each_kind_is_kept(gpu_tiles, monkeypatch):
    wanted = {"fp32 logits": tiles.ALTERNATIVES["fp32"][1], "stream": tiles.ALTERNATIVES["stream"][1]}
    timed = []
    monkeypatch.setattr(search, "uses_triton", lambda *args: True)
    monkeypatch.setattr(Trial, "seconds", lambda _, c: timed.append(c) or 3 - len(wanted.items() & c.tiling.items()))
    choice = search.fastest(Call("residual", torch.float32, 5, 40, 3), CPU)
    assert choice == Choice("triton", wanted | {"fp32 residuals": tiles.NARROW_PRODUCTS["residuals"]})
    assert len(timed) == 2 + 2 * len(tiles.ALTERNATIVES["fp32"]) + len(tiles.ALTERNATIVES["stream"])


def test_a_backward_pass_uses_the_tiles_of_its_call(gpu_tiles):
    choice = Choice("triton", {"half accumulate": tiles.ALTERNATIVES["half"][-1]})
    op = make_op("shallow", 70, choice, widths=(70,))
    rows = make_rows(5, 70, 1, torch.bfloat16, op.network)
    for actual, exact in zip(*(with_gradient(f, *rows, classes=1) for f in (op.sums, op.exact)), strict=True):
        assert relative_error(actual, exact) < 1e-2
    assert set(choice.tiling) == {"half activate_short", "half accumulate", "half general", "stream"}


@pytest.mark.parametrize(
    "call",
    [
        Call("ntk", torch.bfloat16, 7, 5, 2, True, (4, 2), surrogate=4.0),
        Call("moments", torch.float32, 7, 5, 2),
        Call("outer", torch.float32, 7, 5, 2),
        Call("residual", torch.float32, 7, 5, 2),
    ],
    ids=lambda call: call.op,
)
def test_a_closed_form_is_one_graph_and_only_a_trial_compiles_it(monkeypatch, call):
    graphs = []
    compiled = functools.partial(
        torch.compile, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=False
    )
    monkeypatch.setattr(dispatch, "_compiled", functools.cache(compiled))
    torch.compiler.reset()
    trial = Trial(call, CPU)
    expected = trial.results(None)
    assert trial.error(Choice("compiled"), expected) < TOLERANCE[call.dtype] and len(graphs) == 1

    dispatch.CHOSEN[call, CPU] = Choice("compiled")
    torch.compiler.reset()
    assert trial.error("auto", expected) < TOLERANCE[call.dtype] and len(graphs) == 1
