"""Every kernel compiles for Ampere and Hopper as it is launched, and fits. None of this needs a GPU."""

import importlib
import inspect
import pkgutil
from dataclasses import replace

import pytest
import torch

import vpntk_kernels
from support import PRESETS
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.feature_map import FeatureMap
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.engine.releasing.presets import load_preset, make_recipe
from vpntk_dist.engine.releasing.rounds import rehearse
from vpntk_dist.engine.weights import save_random_extractor
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_kernels.dispatch import watching

triton = pytest.importorskip("triton")
from kernel_tests.compiling import CALLS, compiled_for, launch_on_meta, layers_on_meta, pixels_on_meta  # noqa: E402

# The shared memory that a program can have. Ampere's limit is that of its smallest GPUs, not the A100's.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async"}


def all_kernels():
    """The Triton functions that some host function names. The others are called only by kernels."""
    found = set()
    for entry in pkgutil.walk_packages(vpntk_kernels.__path__, "vpntk_kernels."):
        members = vars(importlib.import_module(entry.name))
        classes = [value for value in members.values() if inspect.isclass(value)]
        hosts = [
            *members.values(),
            *(getattr(kind, name, None) for kind in classes for name in ("forward", "backward")),
        ]
        functions = [inspect.unwrap(value) for value in hosts if inspect.isfunction(value)]
        named = {name for function in functions for name in function.__code__.co_names}
        found |= {members[name] for name in named if isinstance(members.get(name), triton.JITFunction)}
    return found


def assert_fit(launched, capability):
    for _, binary in launched:
        assert binary.metadata.target.arch == capability and binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_BYTES[capability], binary.name
        assert "tf32" not in binary.asm["ptx"] and "atom." not in binary.asm["ptx"], binary.name


def on_tensor_cores(launched, capability):
    return {binary.name for _, binary in launched if TENSOR_CORES[capability] in binary.asm["ptx"]}


def test_every_kernel_compiles_and_fits_on_ampere():
    with compiled_for(80) as launched:
        pixels_on_meta()
        layers_on_meta()
        for call in CALLS:
            launch_on_meta(call)
    assert {kernel for kernel, _ in launched} == all_kernels()
    assert_fit(launched, 80)
    assert on_tensor_cores(launched, 80) == {"_activate", "_accumulate", "_class_matmul", "_gradient"}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Untrained extractors whose outputs have the shapes of the presets' own."""
    import transformers

    folder = tmp_path_factory.mktemp("stand-ins")
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14, num_hidden_layers=1)
    transformers.Dinov2Model(config).save_pretrained(folder / "dinov2")
    resnet = save_random_extractor(folder / "resnet")
    return {None: None, "facebook/dinov2-small": str(folder / "dinov2"), "timm/resnet18.a1_in1k": resnet}


def calls_of(name, stand_ins):
    """What the preset's views ask of the kernels for ten classes: in a GPU's batches, forward and backward."""
    preset, calls = load_preset(name), {}
    recipe, weights = make_recipe(name, None, stand_ins[preset.extractor], 0, classes=10)
    with torch.no_grad(), watching(lambda call, *_: calls.setdefault(call)):
        rehearse(FeatureMap(recipe, 10, Compute(torch.device("cpu")), weights), Guarantee(1), tuple("0123456789"))
    fit, dtype = load_prompt(preset.prompt).defaults, vpntk_kernels.fastest_dtype("triton", torch.device("meta"))
    for call in calls:
        if call.op == "ntk":
            yield replace(call, n=256, dtype=dtype)
            step = {"n": fit.batch_size, "classes": call.classes * fit.parts, "surrogate": fit.surrogate}
            yield replace(call, dtype=dtype, backward=True, **step)
        else:
            yield replace(call, n=256, backward=call.op != "residual" and call.d > 1)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_presets_own_shapes_compile_and_fit_on_hopper(preset, stand_ins):
    calls = list(calls_of(preset, stand_ins))
    with compiled_for(90) as launched:
        for call in calls:
            launch_on_meta(call)
    assert len(calls) > 1
    assert_fit(launched, 90)
    assert bool(on_tensor_cores(launched, 90)) == any(call.op == "ntk" for call in calls)
