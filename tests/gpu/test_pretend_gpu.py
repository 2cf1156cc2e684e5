import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import PRESETS

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretend")
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "gpu.pretend", folder], env=environment, check=True)
    return json.loads((folder / "cases.json").read_text())


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_goes_from_shards_to_samples(preset, cases):
    found = cases[preset]
    assert "error" not in found, found["error"]
    assert found["unreadable"] == 0 and found["count"] == 6 and math.isfinite(found["loss"] or 0)
    assert len(found["launches"]) > 1 and all(found["launches"].values())
    if found["step"] and found["step"]["recordable"]:
        assert found["step"]["transfers"] == 0, "a CUDA graph cannot record this step"


def test_nothing_in_the_descent_adds_with_atomics(cases):
    assert cases["vpntk"]["unordered_in_sample"] == []


def test_launches_and_host_operations_of_a_classifier_round_do_not_grow_with_the_rows(cases):
    found = cases["classifier_round"]
    assert "error" not in found, found["error"]
    few, many = found["rounds"]
    assert few == many and few["launches"] == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("none_for_a_float", "must be real number, not NoneType"),
        ("cpu_operand", "on the same device"),
        ("cpu_pointer", "cannot be accessed from Triton"),
        ("cpu_generator", "generator on the device"),
    ],
)
def test_planted_faults_are_noticed(fault, message, cases):
    assert message in cases[fault]["error"]
