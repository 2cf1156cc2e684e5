"""The verdicts of the private report, from scores that are written down here."""

import numpy as np
import pytest
import torch
from PIL import Image

import vpntk_dist
from support import CLASSES, make_shards, pictures
from vpntk_dist.evaluation.evidence import _independent_trials
from vpntk_dist.evaluation.metrics import score, wilson
from vpntk_dist.evaluation.report import _by_column, write_report
from vpntk_dist.evaluation.verdicts import verdict_on
from vpntk_dist.privacy.calibration import Guarantee
from vpntk_shards import open_shards, pack

TOTALS = {"epsilon_spent": 1, "epsilon_overall": 1, "ledger_delta": 1e-5, "releases": 1, "budget": 1}
ATTACK = {"true_positive_rate": 0.01, "interval": [0, 0.03], "false_positive_rate": 0.01, "bound": 0.02}
NEAREST = {"synthetic": {"least": 0.1, "images": 9}, "others": {"least": 0.1}, "interval": [0.7, 0.9], "by_chance": 0.8}
EVIDENCE = {"passed": True, "attacks": {"sums": ATTACK}, "nearest": NEAREST}
RIGHT = [[600, 20, 3], [10, 280, 10], [2, 5, 70]]


def scored(table, classes=CLASSES):
    """From counts [true class, label given]."""
    cells = torch.repeat_interleave(torch.tensor(table).flatten())
    return score(torch.eye(len(classes))[cells % len(classes)], cells // len(classes), classes)


def judged(shards, table=RIGHT, guarantee=None, totals=TOTALS, balanced=False, **more):
    scores = {"synthetic": scored(table), "real": scored(RIGHT), "classifier": scored(RIGHT), "evidence": EVIDENCE}
    return verdict_on(guarantee or Guarantee(1), open_shards(shards), totals, scores | more, balanced)


def faults(verdict):
    return {topic: line.verdict for topic, line in verdict.lines.items() if line.verdict != "good"}


def test_a_useless_study_does_not_end_like_a_good_one(shards):
    good = judged(shards)
    assert good.overall == "good" and not faults(good) and len(good.summary()) == 8
    useless = judged(shards, [[600, 23, 0], [280, 20, 0], [70, 7, 0]])
    assert faults(useless) == {"synthetic data": "failed", "classes": "failed"} and "not fit" in useless.headline
    assert "62.0%" in useless.lines["synthetic data"].finding and "62.3%" in useless.lines["synthetic data"].finding
    assert "“blue” is found in 0%" in useless.lines["classes"].finding
    assert faults(judged(shards, [[600, 20, 3], [100, 190, 10], [20, 22, 35]])) == dict.fromkeys(
        ("synthetic data", "classes"), "weak"
    )


def test_a_balanced_set_need_not_beat_the_commonest_class(shards):
    even = [[300, 200, 123], [10, 280, 10], [20, 20, 37]]
    verdicts = [judged(shards, even, balanced=balanced).lines["synthetic data"].verdict for balanced in (False, True)]
    assert verdicts == ["failed", "weak"]


@pytest.mark.parametrize(
    ("change", "topic", "verdict"),
    [
        ({"guarantee": Guarantee(15)}, "protection", "weak"),
        ({"guarantee": Guarantee(21)}, "protection", "failed"),
        ({"guarantee": Guarantee(1, delta=0.1)}, "protection", "failed"),
        ({"totals": TOTALS | {"epsilon_overall": 1.5}}, "total spent", "failed"),
        ({"evidence": EVIDENCE | {"passed": False}}, "attacks", "failed"),
        ({"evidence": EVIDENCE | {"passed": None}}, "attacks", "not measured"),
        ({"evidence": EVIDENCE | {"attacks": {"sums": ATTACK | {"interval": [0.015, 0.1]}}}}, "attacks", "weak"),
        ({"evidence": EVIDENCE | {"nearest": NEAREST | {"interval": [0.85, 0.9]}}}, "copies", "weak"),
        ({"evidence": EVIDENCE | {"nearest": NEAREST | {"synthetic": {"least": 0, "images": 9}}}}, "copies", "failed"),
    ],
)
def test_each_rule_of_privacy(change, topic, verdict, shards):
    found = judged(shards, **change)
    assert faults(found) == {topic: verdict} and ("Do not hand" in found.headline) == (verdict == "failed")


def test_the_person_with_most_images_sets_the_protection(tmp_path):
    (tmp_path / "scans").mkdir()
    rows = ["file,label,person"]
    for number, (image, label) in enumerate(pictures(60)):
        Image.fromarray(image).save(tmp_path / f"scans/{number}.png")
        rows.append(f"{number}.png,{CLASSES[label]},P{max(number, 19)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    pack(tmp_path / "scans", tmp_path / "shards", labels=tmp_path / "labels.csv", classes=CLASSES)
    by_image = judged(tmp_path / "shards").lines["protection"]
    assert by_image.verdict == "failed" and "One person has only ε = 36.5" in by_image.finding
    assert not faults(judged(tmp_path / "shards", guarantee=Guarantee(1, unit="person")))


def test_test_images_that_overlap_do_not_count(shards):
    flattered = scored(RIGHT) | {"overlap": {"images": 900, "without": scored([[50, 0, 0], [30, 0, 0], [20, 0, 0]])}}
    assert judged(shards, synthetic=flattered).overall == "failed"
    assert judged(shards, synthetic=scored(RIGHT) | {"overlap": {"images": 1000, "without": None}}).overall == (
        "not measured"
    )


def test_with_further_columns_the_label_is_judged_and_each_value_is_scored(tmp_path):
    classes = ["ill; site=A", "ill; site=B", "well; site=A", "well; site=B"]
    found = scored([[50, 0, 0, 0], [30, 0, 20, 0], [0, 0, 50, 0], [0, 0, 50, 0]], classes)
    scores = {"synthetic": found, "real": found, "evidence": EVIDENCE}
    train = open_shards(make_shards(tmp_path / "shards", classes=classes))
    assert verdict_on(Guarantee(1), train, TOTALS, scores).overall == "good"
    sites = _by_column({"judge": found["confusion"]}, classes)["site"]
    assert {site: one["judge"]["accuracy"] for site, one in sites.items()} == {"A": 1, "B": 0.8}


def test_the_copy_checks_interval_allows_for_samples_with_one_nearest_image():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(200):
        nearest = torch.from_numpy(rng.zipf(1.5, 1000).clip(max=2000) + rng.integers(0, 8, 1000))
        is_member = torch.from_numpy(rng.random(2010) < 0.8)[nearest]
        trials = _independent_trials(nearest[is_member], nearest[~is_member])
        covered.append([wilson(float(is_member.double().mean()), count)[0] <= 0.8 for count in (trials, 1000)])
    allowing, naive = np.mean(covered, 0)
    assert allowing > 0.95 and naive < 0.7


def test_only_the_private_page_has_verdicts_and_confusions(release_of, shards, tmp_path):
    model, made = tmp_path / "model", tmp_path / "synthetic"
    vpntk_dist.fit(release_of("dp-merf"), model, steps=1)
    vpntk_dist.sample(model, made, count=9)
    judge = {"classifier": "cnn", "trained": "from scratch", "extractor": None, "size": 8, "train_images": 9}
    evidence = {"attacks": {}, "notes": [], "nearest": None, "passed": None}
    scores = {"synthetic": scored(RIGHT) | judge, "real": scored(RIGHT), "evidence": evidence}
    write_report(tmp_path / "private.html", model, made, scores=scores, verdict=judged(shards))
    write_report(tmp_path / "public.html", model, made)
    private, public = ((tmp_path / f"{name}.html").read_text() for name in ("private", "public"))
    assert private.index("passed every check") < private.index("Confusion") < private.index(">280</td>")
    assert "Confusion" not in public and "passed" not in public and str(tmp_path) not in public
    assert "is not anatomy" in public
