import itertools
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.stats import binomtest

import vpntk_dist
from support import CLASSES, make_shards, pictures
from vpntk_dist.commands.evaluate import judge_seconds
from vpntk_dist.commands.evaluate_settings import EvaluateOptions
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.evaluation import finetune, pretrained, resnet
from vpntk_dist.evaluation.image_sets import Spool, pixel_batches, pixel_rows
from vpntk_dist.evaluation.metrics import classification, intervals, wilson
from vpntk_shards import open_shards, write_folders, write_shards

PIXELS = {"classifier": "linear", "extractor": "none", "fidelity": 0}


def shards_of(out, pairs):
    out.mkdir()
    write_shards(pairs, out, CLASSES)
    return out


def test_the_resnet_learns_and_repeats(vpntk, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(resnet, "STEPS", 15)
    test = make_shards(tmp_path / "test", 30, seed=1)
    words = ("evaluate", shards, "--test", test, "--classifier", "resnet", "--fidelity", 0, "--size", 8)
    found = vpntk(*words)
    assert (found["classifier"], found["trained"], found["accuracy"]) == ("resnet", "from scratch", 1)
    assert found["intervals"]["recall"]["red"] == pytest.approx([0.722, 1], abs=1e-3)
    assert vpntk(*words) == found


def test_no_extractor_gives_the_linear_classifier_pixels(shards, tmp_path):
    found = vpntk_dist.evaluate(shards, test=make_shards(tmp_path / "test", 30, seed=1), **PIXELS)
    assert (found.accuracy, found["extractor"], found["trained"]) == (1, None, "from scratch")


def test_a_spool_and_a_choice_hold_the_same_images_as_a_tensor(shards, tmp_path):
    shards = open_shards(shards)
    images = pixel_rows(shards, 8).values
    with (tmp_path / "spool").open("w+b") as file:
        spool = Spool(shards, pixel_batches(shards, 8), 8, None, file, Ranks.alone())
        assert torch.equal(spool[torch.tensor([59, 0, 30])], images[[59, 0, 30]])
    assert torch.equal(pixel_rows(shards, 8, torch.tensor([41, 3, 25])).values, images[[3, 25, 41]])


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_model_takes_whole_images_as_its_own_library_does(library, small_model, tmp_path, monkeypatch):
    arrays = [pixels[: 45 + 5 * number] for number, (pixels, _) in enumerate(pictures(3, size=50))]
    images = list(map(Image.fromarray, arrays))
    if library == "timm":
        folder = small_model
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        expected = model(torch.stack(list(map(transform, images))))
    else:
        from transformers import ViTConfig, ViTImageProcessor, ViTModel

        folder = tmp_path / "vit"
        model = ViTModel(ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)).eval()
        processor = ViTImageProcessor(size={"height": 32, "width": 32})
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        expected = model(**processor(images, return_tensors="pt")).last_hidden_state[:, 0]
    shards = open_shards(shards_of(tmp_path / "set", zip(arrays, range(3), strict=True)))

    def opened():
        return pretrained.Pretrained(find_weights(str(folder)), Ranks.alone(), tmp_path / "cache")

    assert opened().features(shards, torch.tensor([1])).places.tolist() == [1]
    torch.testing.assert_close(opened().features(shards).values, expected, atol=1e-4, rtol=1e-3)
    monkeypatch.delattr(pretrained.Pretrained, "pooled")
    torch.testing.assert_close(opened().features(shards).values, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("judge", ["linear", "finetune"])
def test_a_pretrained_judge_is_also_trained_on_as_many_real_images(judge, shards, small_model, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "LEAST_STEPS", 30)
    mislabelled = shards_of(tmp_path / "real", ((image, (label + 1) % 3) for image, label in pictures(90, seed=2)))
    options = {"classifier": judge, "extractor": small_model, "fidelity": 0, "judge_images": 40}
    found = vpntk_dist.evaluate(shards, test=make_shards(tmp_path / "test", 30, seed=1), train=mislabelled, **options)
    assert found.accuracy > 0.8 and found.as_many_real["accuracy"] < 0.2
    assert (found.train_images, found.as_many_real["train_images"], found.own_extractor) == (40, 40, False)


@pytest.fixture
def made(release_of, tmp_path):
    vpntk_dist.fit(release_of("two-rounds"), tmp_path / "model", steps=0, bank=2)
    vpntk_dist.sample(tmp_path / "model", tmp_path / "made", count=9, format="folders")
    return tmp_path / "made"


def test_the_default_judge_is_one_that_the_release_never_saw(made, extractor, small_model, tmp_path, monkeypatch):
    renamed = shutil.copytree(extractor, tmp_path / "renamed")
    monkeypatch.setattr(pretrained, "USUAL_MODELS", ("not/there", str(renamed), small_model))
    test = make_shards(tmp_path / "test", 9)
    found = vpntk_dist.evaluate(made, test=test)
    assert (found.classifier, found.size, found.own_extractor, found.fidelity["images"]) == ("linear", 32, False, 9)
    assert (found.from_scratch["classifier"], found.from_scratch["size"]) == ("cnn", 8)
    own = vpntk_dist.evaluate(made, test=test, classifier="linear", extractor=renamed, fidelity=0)
    assert own.own_extractor and own.from_scratch is None


def test_without_a_pretrained_model_the_cnn_judges_alone(vpntk, made, shards, small_model, monkeypatch):
    monkeypatch.setattr(pretrained, "USUAL_MODELS", (small_model,))
    assert vpntk("evaluate", made, "--test", shards, "--extractor", "none", "--fidelity", 0)["classifier"] == "cnn"
    monkeypatch.setattr(pretrained, "USUAL_MODELS", ("not/there",))
    found = vpntk("evaluate", made, "--test", shards)
    assert (found["classifier"], found["trained"], found["fidelity"]) == ("cnn", "from scratch", None)
    assert "--classifier cnn" in vpntk("evaluate", made, "--test", shards, "--classifier", "linear", status=2)


@pytest.mark.parametrize("judge", [None, "linear", "finetune", "resnet"])
def test_each_judge_has_an_estimate(judge, small_model):
    options = EvaluateOptions(classifier=judge, extractor=small_model)
    assert 0 < judge_seconds(options, [], 8, 100, 100, torch.device("cpu")) < torch.inf


def test_finetune_needs_a_timm_model(vpntk, shards, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes(b"")
    words = ("evaluate", shards, "--test", shards, "--classifier", "finetune", "--extractor")
    assert "timm" in vpntk(*words, tmp_path, status=2) and "pretrained" in vpntk(*words, "none", status=2)


@pytest.mark.parametrize(("right", "count"), [(0, 5), (3, 10), (468, 468)])
def test_wilson_agrees_with_scipy(right, count):
    assert wilson(right / count, count) == pytest.approx(binomtest(right, count).proportion_ci(method="wilson"))


def test_intervals_cover_the_truth_on_uneven_classes():
    rng = torch.Generator().manual_seed(0)

    def draw(times):
        labels = torch.repeat_interleave(torch.tensor([15, 40, 100]) * times)
        return (torch.randn(len(labels), 3, generator=rng) + 1.5 * torch.eye(3)[labels]).softmax(1), labels

    truth, trials = classification(*draw(400), "abc"), [intervals(*draw(1), "abc") for _ in range(400)]
    for key in ("accuracy", "balanced_accuracy", "auroc"):
        assert 0.91 < np.mean([trial[key][0] <= truth[key] <= trial[key][1] for trial in trials]) < 0.985, key


def test_overlap_is_counted_and_left_out(tmp_path):
    train = list(pictures(30))
    mislabelled = [(image, (label + 1) % 3) for image, label in train[:4]]
    test = shards_of(tmp_path / "test", itertools.chain(pictures(6, seed=1), mislabelled, pictures(6, seed=2)))
    real = shards_of(tmp_path / "train", train + train[:1] * 2)
    found = vpntk_dist.evaluate(real, test=test, train=real, **PIXELS)
    without = found.overlap.pop("without")
    assert found.overlap == {"content": 4, "person": None, "images": 4}
    assert (found.accuracy, without["accuracy"], without["test_images"]) == (1, 1, 12)
    assert (found.copies["images"], found.copies["most"]) == (2, 3)


def test_a_person_on_both_sides_is_overlap(tmp_path):
    for split, seed, persons in (("train", 0, "aabbcc"), ("test", 1, "cdefgh")):
        (tmp_path / split).mkdir()
        rows = ["file,label,person"]
        for number, (image, label) in enumerate(pictures(6, seed=seed)):
            Image.fromarray(image).save(tmp_path / split / f"{number}.png")
            rows.append(f"{number}.png,{CLASSES[label]},{persons[number]}")
        (tmp_path / f"{split}.csv").write_text("\n".join(rows))
        vpntk_dist.pack(tmp_path / split, tmp_path / f"{split}-shards", labels=tmp_path / f"{split}.csv")
    train = tmp_path / "train-shards"
    found = vpntk_dist.evaluate(train, test=tmp_path / "test-shards", train=train, **PIXELS)
    assert found.overlap.pop("without")["test_images"] == 5
    assert found.overlap == {"content": 0, "person": 1, "images": 1}
    assert found.copies == {"images": 0, "most": 1, "person_weight": 0.5}


def test_a_folder_of_splits_is_scored_on_its_test_split_and_read_like_the_training_set(tmp_path, caplog):
    for split, count in (("train", 30), ("test", 9)):
        (tmp_path / "source" / split).mkdir(parents=True)
        write_folders(pictures(count, seed=count), tmp_path / "source" / split, CLASSES)
    vpntk_dist.pack(tmp_path / "source", tmp_path / "grey", grey=True)
    found = vpntk_dist.evaluate(tmp_path / "grey", test=tmp_path / "source", **PIXELS)
    assert found.test_images == 9 and "--grey" not in caplog.text
    vpntk_dist.evaluate(tmp_path / "grey", test=make_shards(tmp_path / "colour"), **PIXELS)
    assert "another --grey" in caplog.text
