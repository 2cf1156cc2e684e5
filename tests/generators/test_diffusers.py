import shutil

import diffusers
import pytest
import torch

from vpntk_dist.common.errors import UserError
from vpntk_dist.generators import load_generator


def unet(**settings):
    return diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=4,
        **settings,
    )


def ddpm(**settings):
    return diffusers.DDPMPipeline(unet(**settings), diffusers.DDPMScheduler())


def dit(classes):
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=4,
        num_layers=1,
        sample_size=8,
        out_channels=8,
        num_embeds_ada_norm=classes,
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    # This scheduler adds noise at each step, and DiT's pipeline leaves that to the global generator.
    return diffusers.DiTPipeline(transformer, vae, diffusers.DDPMScheduler())


def consistency(classes):
    return diffusers.ConsistencyModelPipeline(
        unet(num_class_embeds=classes), diffusers.CMStochasticIterativeScheduler()
    )


@pytest.fixture
def save(tmp_path):
    def saved(pipeline, **settings):
        pipeline.save_pretrained(tmp_path / "model", **settings)
        return f"diffusers:{tmp_path / 'model'}"

    torch.manual_seed(0)
    return saved


@pytest.mark.parametrize(("build", "classes"), [(dit, 1000), (dit, 3), (consistency, 4)])
def test_conditional_pipelines_repeat_warm_or_cold(save, load, draw, cache, build, classes):
    name = save(build(classes)) + "?images=2&steps=2"
    generator = load(name)
    state = torch.get_rng_state()
    cold = draw(generator, [2, 0, 2])
    assert generator.classes == classes and torch.equal(state, torch.get_rng_state())
    assert sorted(file.stem for file in cache.rglob("*.safetensors")) == ["0-0", "2-0"]
    assert torch.equal(cold, draw(load(name), [2, 0, 2]))
    shutil.rmtree(cache)
    draw(load(name), [0])  # Fill in another order.
    assert torch.equal(cold, draw(load(name), [2, 0, 2]))


def test_the_label_reaches_the_model(save, load, draw):
    pipeline = dit(3)
    before = draw(load(save(pipeline) + "?images=1&steps=2"), [0, 1])
    pipeline.transformer.transformer_blocks[0].norm1.emb.class_embedder.embedding_table.weight.data[1] += 5
    after = draw(load(save(pipeline) + "?images=1&steps=2"), [0, 1])
    assert torch.equal(before[0], after[0]) and not torch.equal(before[1], after[1])


@pytest.mark.parametrize("channels", [1, 3])
def test_an_unconditional_pipeline_fills_one_bank_of_distinct_images(save, load, draw, channels):
    generator = load(save(ddpm(in_channels=channels, out_channels=channels)) + "?images=19&steps=2")
    assert generator.classes is None
    assert len(draw(generator, list(range(300))).unique(dim=0)) == 19


def test_the_cache_follows_weights_and_settings_but_not_the_path(save, load, draw, cache, tmp_path):
    def banks_after(name):
        draw(load(name), [0])
        return len(list(cache.rglob("*.safetensors")))

    name = save(ddpm())
    assert banks_after(f"{name}?images=1&steps=1") == 1
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    assert banks_after(f"diffusers:{tmp_path}/copy?steps=1&images=1") == 1
    assert banks_after(f"{name}?images=2&steps=1") == 2
    assert banks_after(f"{name}?images=1&steps=2") == 3
    assert banks_after(f"{save(ddpm())}?images=1&steps=1") == 4


def test_pickled_weights_are_refused(save, load):
    with pytest.raises(UserError, match="must be safetensors"):
        load(save(ddpm(), safe_serialization=False))


def test_damaged_weights_are_refused(save, load, tmp_path):
    name = save(ddpm())
    next(tmp_path.rglob("*.safetensors")).write_bytes(b"\xff" * 20)
    with pytest.raises(UserError, match="Cannot load"):
        load(name)


@pytest.mark.parametrize("folder", ["", "absent"])
def test_a_path_without_a_pipeline(load, tmp_path, folder):
    with pytest.raises(UserError, match=r"a folder with model_index\.json"):
        load(f"diffusers:{tmp_path / folder}")


def test_a_pipeline_that_needs_an_input_image(save, load):
    vq = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4)
    with pytest.raises(UserError, match="from noise and a class alone"):
        load(save(diffusers.LDMSuperResolutionPipeline(vq, unet(), diffusers.DDIMScheduler())))


def test_more_steps_than_the_model_has(save, load, draw):
    with pytest.raises(UserError, match="steps=5000"):
        draw(load(save(ddpm()) + "?steps=5000"), [0])


def test_a_caption_needs_a_pipeline_that_reads_text(save):
    with pytest.raises(UserError, match="reads no text"):
        load_generator(save(ddpm()), torch.device("cpu"), 8, ["cat"], "a {class}")
