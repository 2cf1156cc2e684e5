import sys

import pytest

from vpntk_dist.common.errors import UserError
from vpntk_dist.generators import own_weights, paths_read

PLUGIN = """
import torch
from vpntk_dist.generators import Generator

class Grey(Generator):
    def __init__(self, device, size):
        self.device, self.size = device, size

    def generate(self, labels, rng):
        return torch.full((len(labels), 3, self.size, self.size), 0.5, device=self.device)

def text(device, size):
    return "grey"

def bare():
    return Grey("cpu", 4)

def broken(device, size):
    raise TypeError("a bug of the user's")

number = 3
"""


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch):
    (tmp_path / "own_generator.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_generator", None)


def test_a_factory_gets_the_device_and_size(load, draw):
    assert draw(load("own_generator:Grey", 5), [0]).shape[3] == 5


def test_a_bug_in_a_factory_keeps_its_traceback(load):
    with pytest.raises(TypeError, match="a bug of the user's"):
        load("own_generator:broken")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("biggan", "Unknown generator 'biggan'.*procedural, folder:PATH"),
        ("", "Unknown generator"),
        ("no/such/folder", "no such folder"),
        ("gan:weights/G.pth", "Unknown generator"),
        ("icgan", "needs a path"),
        ("diffusers:", "needs a path"),
        ("no_such_module:make", "PYTHONPATH"),
        ("own_generator:absent", "no attribute 'absent'"),
        ("own_generator:text", "returned str"),
        ("own_generator:bare", r"takes \(device, size\)"),
        ("own_generator:number", r"takes \(device, size\)"),
        ("icgan:G.pth?steps=3", "takes instances=VALUE"),
        ("diffusers:./model?images", "takes images=VALUE, steps=VALUE"),
        ("diffusers:./model?images=0", "at least 1"),
        ("diffusers:./model?steps=few", "whole number"),
    ],
)
def test_bad_names(load, name, message):
    with pytest.raises(UserError, match=message):
        load(name)


def test_missing_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(UserError, match=r'pip install "\.\[diffusers\]" in the checkout'):
        load("diffusers:./model")


def test_a_name_tells_which_paths_it_reads(tmp_path):
    (instances := tmp_path / "instances.npy").touch()
    assert paths_read(f"folder:{tmp_path}") == paths_read(str(tmp_path)) == [tmp_path]
    assert paths_read(f"diffusers:{tmp_path}?steps=2") == [tmp_path]
    assert paths_read(f"icgan:{tmp_path}?instances={instances}") == [tmp_path, instances]
    assert paths_read("procedural") == paths_read("diffusers:google/ddpm-cifar10-32") == paths_read("tints:Tints") == []
    assert (
        own_weights(f"icgan:{tmp_path}?instances={instances}")
        == own_weights(f"diffusers:{tmp_path}")
        == [str(tmp_path)]
    )
    assert own_weights("tints:Tints") == ["tints:Tints"] and own_weights(f"folder:{tmp_path}") == []
