import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

import vpntk_dist
from support import CLASSES, make_shards, pictures
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.evaluation import finetune, resnet
from vpntk_dist.evaluation.image_sets import pixel_rows, spooled
from vpntk_dist.evaluation.metrics import classification, intervals, wilson
from vpntk_dist.evaluation.report import write_report
from vpntk_dist.privacy.calibration import epsilon_for, sigma_for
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


def test_a_spool_and_a_choice_hold_the_same_images_as_a_tensor(shards):
    images = pixel_rows(open_shards(shards), 8).values
    with spooled(open_shards(shards), 8, Ranks.alone()) as spool:
        assert torch.equal(spool[torch.tensor([59, 0, 30])], images[[59, 0, 30]])
    assert torch.equal(pixel_rows(open_shards(shards), 8, torch.tensor([41, 3, 25])).values, images[[3, 25, 41]])


@pytest.mark.parametrize("judge", ["linear", "finetune"])
def test_a_pretrained_judge_is_also_trained_on_as_many_real_images(judge, shards, extractor, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "LEAST_STEPS", 30)
    monkeypatch.setattr(finetune, "LEAST_SIDE", 16)
    mislabelled = shards_of(tmp_path / "real", ((image, (label + 1) % 3) for image, label in pictures(90, seed=2)))
    options = {"classifier": judge, "extractor": extractor, "fidelity": 0, "judge_images": 40}
    found = vpntk_dist.evaluate(shards, test=make_shards(tmp_path / "test", 30, seed=1), train=mislabelled, **options)
    assert found.accuracy > 0.8 and found.as_many_real["accuracy"] < 0.2
    assert (found.train_images, found.as_many_real["train_images"], found.own_extractor) == (40, 40, False)


def test_the_releases_own_extractor_is_no_fair_judge(release_of, shards, extractor, tmp_path, caplog):
    vpntk_dist.fit(release_of("painter"), tmp_path / "model", steps=0, bank=2)
    vpntk_dist.sample(tmp_path / "model", tmp_path / "made", count=9)
    found = vpntk_dist.evaluate(tmp_path / "made", test=shards, classifier="linear", extractor=extractor, fidelity=0)
    assert found.own_extractor and "own extractor" in caplog.text and found.as_many_real is None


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
    assert (found.accuracy, without["accuracy"], without["test_images"]) == (0.75, 1, 12)
    assert (found.copies["images"], found.copies["most"]) == (2, 3)


def test_only_the_private_report_tells_of_overlap_and_copies(tmp_path):
    train = list(pictures(30))
    real, test = shards_of(tmp_path / "train", train + train[:1] * 5), shards_of(tmp_path / "test", pictures(39))
    release, model, made = (tmp_path / name for name in ("release", "model", "synthetic"))
    vpntk_dist.embed(real, release, epsilon=1, preset="dp-merf", size=8)
    vpntk_dist.fit(release, model, steps=1)
    vpntk_dist.sample(model, made, count=9)
    scores = {
        "synthetic": vpntk_dist.evaluate(made, test=test, train=real, **PIXELS),
        "real": vpntk_dist.evaluate(real, test=test, train=real, size=8, **PIXELS),
    }
    write_report(tmp_path / "private.html", model, made, scores)
    write_report(tmp_path / "public.html", model, made)
    private, public = ((tmp_path / f"{name}.html").read_text() for name in ("private", "public"))
    assert "repeat a training image: 30." in private and "on the other 9." in private
    assert f"ε = {epsilon_for(sigma_for(1, 1e-5) / 6, 1e-5):.3g}," in private
    assert "flatter" not in private and "is not anatomy" in public
    assert "repeat" not in public and str(tmp_path) not in public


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
