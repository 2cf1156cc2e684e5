import shutil

import pytest
import timm
import torch
import transformers

from vpntk_dist import UserError, embed, fit
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_dist.engine.extractors import load_extractor
from vpntk_dist.engine.weights import find_weights, save_random_extractor

IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8, "image_size": 64}


def opened(folder):
    return load_extractor(find_weights(str(folder)), 32, torch.device("cpu"), torch.float32)


def test_folding_the_norms_changes_nothing(extractor, tmp_path):
    folder = shutil.copytree(extractor, tmp_path / "extractor")
    state = read_tensors(folder / "model.safetensors")
    write_tensors(folder / "model.safetensors", {k: t + 0.3 if "running" in k else t for k, t in state.items()})
    ours, theirs = opened(folder), timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    expected = theirs((IMAGES - ours.mean) / ours.std)
    for names in (["pooled"], ["pooled", "stage1"]):
        assert torch.allclose(ours(IMAGES, names)["pooled"], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["timm vit", "dinov2", "vit", "resnet"])
def test_other_models_serve_as_extractors(kind, tmp_path):
    if kind == "timm vit":
        save_random_extractor(tmp_path, "test_vit")
    else:
        sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]} if kind == "resnet" else TINY
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path)
    names = ["pooled", "stage0", "stage1"]
    found, alone = opened(tmp_path)(IMAGES, names), opened(tmp_path)(IMAGES[:1], names)
    assert [found[name].ndim for name in names] == [2, 4, 4]
    assert all(torch.allclose(found[name][:1], alone[name], atol=1e-4) for name in names)


def test_a_release_insists_on_its_weights(shards, tmp_path, extractor):
    embed(shards, tmp_path / "release", epsilon=1, preset="paper", size=8, extractor=extractor)
    other = save_random_extractor(tmp_path / "other", "test_vit")
    with pytest.raises(UserError, match="SHA-256"):
        fit(tmp_path / "release", tmp_path / "model", extractor=other)


def test_a_missing_extractor_is_named(tmp_path):
    for name in ("nobody/nothing", str(tmp_path)):
        with pytest.raises(UserError, match=r"config\.json"):
            find_weights(name)
