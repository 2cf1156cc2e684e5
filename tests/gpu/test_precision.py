import shutil

import pytest
import torch
import transformers

from vpntk_dist import UserError
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_dist.engine import compute
from vpntk_dist.engine.compute import Compute
from vpntk_dist.engine.extractors import load_extractor
from vpntk_dist.engine.precision import accurate_extractor, probe_images, require_sound
from vpntk_dist.engine.weights import find_weights

CPU, CARD = torch.device("cpu"), torch.device("cuda")
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8, "image_size": 64}


def opened(folder, dtype=FP32):
    return load_extractor(find_weights(str(folder)), 32, CPU, dtype)


def changed(extractor, folder, change):
    shutil.copytree(extractor, folder)
    write_tensors(folder / "model.safetensors", change(read_tensors(folder / "model.safetensors")))
    return folder


def amplified(extractor, folder, gain):
    return changed(extractor, folder, lambda state: state | {"conv1.0.weight": state["conv1.0.weight"] * gain})


def transformer(kind, folder):
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TINY)).save_pretrained(folder)
    return folder


def test_features_prefer_fp16_and_gradients_bf16(monkeypatch):
    monkeypatch.setattr(compute, "has_bf16", lambda device: True)
    assert Compute(CARD).dtypes == (FP16, BF16, FP32) and Compute(CARD, training=True).dtypes == (BF16, FP16, FP32)
    monkeypatch.setattr(compute, "has_bf16", lambda device: False)
    assert Compute(CARD, training=True).dtypes == (FP16, FP32) and Compute(CPU, training=True).dtypes == (FP32,)


@pytest.mark.parametrize(("has_instructions", "dtypes"), [(True, (BF16, FP32)), (False, (FP32,))])
def test_a_cpu_draws_samples_in_bf16_only_where_that_is_quicker(has_instructions, dtypes, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_instructions)
    assert Compute(CPU, training=True, rough=True).dtypes == dtypes


@pytest.mark.parametrize(
    ("gain", "offered", "chosen"),
    [
        (1, (FP16, BF16, FP32), FP16),
        (1e6, (FP16, BF16, FP32), BF16),
        (1e6, (FP16, FP32), FP32),
        (1e4, (FP16, FP32), FP32),
    ],
)
def test_auto_avoids_overflow_and_its_brink(gain, offered, chosen, extractor, tmp_path, monkeypatch):
    monkeypatch.setattr(Compute, "dtypes", offered)
    weights = find_weights(str(amplified(extractor, tmp_path / "loud", gain)))
    assert accurate_extractor(weights, 32, ["pooled"], Compute(CPU)).dtype == chosen


def test_a_vit_mae_masks_and_shuffles_nothing(tmp_path):
    model, images = opened(transformer("vit_mae", tmp_path)), probe_images(32, CPU)
    require_sound(model, ["pooled", "stage1"])
    images[:, :, :8, 8:16] = torch.nan
    assert model(images, ["stage0"])["stage0"][0, 0].isnan().nonzero().tolist() == [[0, 1]]


def test_weights_that_are_missing_matter_only_if_they_are_used(tmp_path):
    def without(part):
        return lambda state: {name: tensor for name, tensor in state.items() if part not in name}

    whole = transformer("vit", tmp_path / "whole")
    require_sound(opened(changed(whole, tmp_path / "a", without("pooler"))), ["pooled"])
    with pytest.raises(UserError, match="lacks some"):
        require_sound(opened(changed(whole, tmp_path / "b", without("projection"))), ["pooled"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x + 0.1 * x.norm() * torch.rand_like(x), "random"),
        (lambda x: x - x.mean(0), "other images"),
        (torch.ones_like, "the same"),
    ],
)
def test_features_must_be_a_function_of_one_image(spoil, message, extractor):
    model = opened(extractor)
    model.model.register_forward_hook(lambda module, inputs, output: spoil(output))
    with pytest.raises(UserError, match=message):
        require_sound(model, ["pooled"])


def pulled(model, sizes):
    """The gradient of the probe images, where row i's outputs have gradients of about `sizes[i]`."""
    images, rng = probe_images(32, CPU)[:3].requires_grad_(), torch.Generator().manual_seed(0)
    outputs = [t.float().flatten(1) for t in model(images, ["pooled", "stage1", "stage2"]).values()]
    loss = sum((t * torch.randn(t.shape, generator=rng)).sum(1) for t in outputs) @ torch.tensor(sizes)
    return torch.autograd.grad(loss, images)[0].flatten(1).double()


@pytest.mark.parametrize("gain", [1, 1000])
def test_fp16_gradients_neither_underflow_nor_overflow(gain, extractor, tmp_path):
    folder, sizes = amplified(extractor, tmp_path / "loud", gain), [1e-10, 1e-7, 1e6]
    half, exact = (pulled(opened(folder, dtype), sizes) for dtype in (FP16, FP32))
    # What remains is the forward pass's rounding, which moves some maxima and ReLU masks.
    assert ((half - exact).norm(dim=1) < 0.25 * exact.norm(dim=1)).all()
    assert (half == 0).float().mean() < (exact == 0).float().mean() + 0.001


def test_a_row_with_no_gradient_gets_none(extractor):
    gradient = pulled(opened(extractor, FP16), [0.0, 1.0, 1.0])
    assert not gradient[0].any() and gradient[1].any() and gradient.isfinite().all()
