"""Text-to-image pipelines, through a tiny Stable Diffusion with random weights."""

import json
import shutil
import string

import diffusers
import pytest
import torch
import transformers

from support import CLASSES, make_shards
from vpntk_dist import UserError, run
from vpntk_dist.generators import diffusion, load_generator, map_labels

CPU = torch.device("cpu")


def save_pipeline(folder, kind=diffusers.StableDiffusionPipeline, brightness=None):
    torch.manual_seed(0)
    words = ["<|startoftext|>", "<|endoftext|>", *string.ascii_lowercase, *(f"{c}</w>" for c in string.ascii_lowercase)]
    tokenizer = transformers.CLIPTokenizer({word: n for n, word in enumerate(words)}, [], model_max_length=24)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, pad_token_id=1, **sizes)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    if brightness is not None:
        vae.decoder.conv_out.bias.data.fill_(brightness)
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    kind(vae, transformers.CLIPTextModel(text), tokenizer, unet, scheduler, None, None, None, False).save_pretrained(
        folder
    )
    return f"diffusers:{folder}?images=3&steps=2"


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("pipeline"))


def test_each_class_is_drawn_from_its_own_caption(name, draw):
    def drawn(classes, caption=None, options=""):
        generator = load_generator(name + options, CPU, 8, classes, caption)
        assert map_labels(generator, 2, seed=1).tolist() == [0, 1]
        return draw(generator, [0, 1])

    first = drawn(["cat", "dog"])
    second = drawn(["cat", "fox"], "a photo of {class}")
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
    assert not torch.equal(first[0], drawn(["cat", "dog"], "a scan of {class}")[0])
    assert not torch.equal(first, drawn(["cat", "dog"], options="&guidance=0"))
    assert not torch.equal(first, drawn(["cat", "dog"], options="&precision=bf16"))


@pytest.mark.parametrize(
    ("folder", "file", "old", "new", "sign"),
    [
        ("SD-Turbo", "model_index.json", "", "", "name"),
        ("models--owner--sdxl-lightning/snapshots/1", "model_index.json", "", "", "name"),
        ("model", "scheduler/scheduler_config.json", "leading", "trailing", "scheduler"),
        ("model", "model_index.json", "DDIMScheduler", "LCMScheduler", "scheduler"),
    ],
)
def test_a_distilled_model_is_refused_until_it_has_steps_and_guidance(name, tmp_path, folder, file, old, new, sign):
    copy = shutil.copytree(name.removeprefix("diffusers:").partition("?")[0], tmp_path / folder)
    (copy / file).write_text((copy / file).read_text().replace(old, new))
    for options in "", "?steps=1":
        with pytest.raises(UserError, match=f"By its {sign}.*steps=1&guidance=0"):
            load_generator(f"diffusers:{copy}{options}", CPU, 8, CLASSES)
    assert load_generator(f"diffusers:{copy}?steps=1&guidance=0", CPU, 8, CLASSES).classes == len(CLASSES)


def test_a_pipeline_for_few_steps_gets_its_own_number():
    pipeline = object.__new__(diffusers.LatentConsistencyModelPipeline)
    assert diffusion._steps(diffusion._Request.parse("owner/LCM_model"), pipeline) == 4


def test_a_gpu_samples_in_half_precision():
    card = torch.device("meta")
    assert diffusion._usual_dtype({"text_encoder": [], "unet": []}, card) == torch.bfloat16
    assert diffusion._usual_dtype({"unet": []}, card) == torch.float16
    assert diffusion._usual_dtype({"unet": []}, CPU) == torch.float32


def test_a_survey_covers_every_caption(name, cache):
    generator = load_generator(name, CPU, 8, CLASSES)
    assert sum(map(len, generator.survey(3, torch.Generator()))) == 3
    assert len(list(cache.rglob("*.safetensors"))) == 3


def test_a_caption_that_names_no_class_serves_them_all(name):
    assert load_generator(name, CPU, 8, CLASSES, "a scan").classes is None


@pytest.mark.parametrize(
    ("options", "caption", "message"),
    [("", "a {label}", "braces"), ("&guidance=strong", None, "guidance is"), ("&precision=int4", None, "precision is")],
)
def test_mistakes_are_named(name, options, caption, message):
    with pytest.raises(UserError, match=message):
        load_generator(name + options, CPU, 8, CLASSES, caption)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"brightness": -100}, "only black"), ({"kind": diffusers.StableDiffusionImg2ImgPipeline}, "no input image")],
)
def test_a_pipeline_that_gives_no_picture_fails_before_the_charge(tmp_path, changes, message):
    name = save_pipeline(tmp_path / "pipeline", **changes)
    with pytest.raises(UserError, match=message):
        run(make_shards(tmp_path / "shards"), tmp_path / "out", epsilon=10, preset="images", size=8, generator=name)
    assert not (tmp_path / "shards/ledger.json").exists()


def test_run_starts_from_captions_and_reports_nearness(name, tmp_path, cache):
    options = {"epsilon": 100, "preset": "images", "size": 8, "steps": 1, "count": 12, "generator": name}
    shards = make_shards(tmp_path / "shards")
    run(shards, tmp_path / "out", caption="a {class} thing", **options)
    origin = json.loads((tmp_path / "out/public/synthetic/manifest.json").read_text())["extra"]
    assert origin["bank_nearness"]["images"] == 12 and origin["bank_nearness"]["bank"] == 9
    assert len(list(cache.rglob("banks/*/*.safetensors"))) == len(CLASSES)
    with pytest.raises(UserError, match="another value of caption"):
        run(shards, tmp_path / "out", caption="another {class}", **options)
    with pytest.raises(UserError, match="--caption needs"):
        run(shards, tmp_path / "other", epsilon=1, caption="a {class}")
