"""Each rival learns, and each fails here if its noise or its clipping is taken away."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from vpntk_dist.common.registry import RIVALS
from vpntk_dist.methods.rivals import mechanism as mechanisms
from vpntk_dist.methods.rivals.mechanism import Mechanism, PrivateRows, calibrate_spends
from vpntk_dist.privacy.accountant import Spend
from vpntk_dist.privacy.calibration import Guarantee

CPU = torch.device("cpu")
#: Fewer steps than the defaults, with the rates raised to match.
BRIEF = {"ndpdc": (0.1, 40), "dp-sinkhorn": (0.01, 1000), "g-pate": (1, 200), "datalens": (1, 100), "dp-sgd": (0.2, 30)}
#: Under replace, the sensitivity of a step on 8 px grey images, worked out apart from the code.
SENSITIVITY = {"ndpdc": 2, "dp-sinkhorn": 4, "g-pate": (20 + 10 / 9) ** 0.5, "datalens": 8, "dp-sgd": 0.5}


def rows_for(name, pixels, labels, classes, units=None):
    values = pixels if RIVALS.load(name).side else torch.nn.functional.normalize(pixels.flatten(1).float())
    return PrivateRows(values, labels, np.arange(len(labels)) if units is None else units, classes)


def noise_images(count):
    pixels = torch.randint(256, (count, 1, 8, 8), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return pixels, torch.arange(count) % 2


def spends_for(name, sigma, rate, steps):
    return [Spend(1e-3)] * (1 if RIVALS.load(name).side else 2) + [Spend(sigma, rate, steps)]


@pytest.mark.parametrize("name", RIVALS.names())
def test_it_learns_the_digits_at_epsilon_10(name):
    digits, rival = load_digits(), RIVALS.load(name)
    pixels, labels = torch.tensor(digits.images * 255 / 16).byte()[:, None], torch.tensor(digits.target)
    train, test = (rows_for(name, pixels[part], labels[part], 10) for part in (slice(1500), slice(1500, None)))
    torch.manual_seed(0)
    trained = rival.train(
        Mechanism(train, calibrate_spends(Guarantee(10), *BRIEF[name], not rival.side), "replace", CPU)
    )
    with torch.no_grad():
        if rival.side:
            made = torch.arange(10).repeat(50)
            judge = LogisticRegression(C=0.1).fit(trained(made).flatten(1), made)
            guesses = judge.predict(test.values.flatten(1) / 127.5 - 1)
        else:
            guesses = trained(test.values).argmax(1).numpy()
    assert (guesses == test.labels.numpy()).mean() > 0.25


def test_dp_sinkhorn_settles_on_the_data_where_it_smooths_its_gradient():
    pixels, labels = torch.full((40, 1, 16, 16), 64, dtype=torch.uint8), torch.arange(40) % 2
    pixels[labels == 1] = 191
    torch.manual_seed(0)
    mechanism = Mechanism(
        rows_for("dp-sinkhorn", pixels, labels, 2), [Spend(1e-3), Spend(1e-3, 1, 300)], "replace", CPU
    )
    made = RIVALS.load("dp-sinkhorn").train(mechanism)(labels)
    assert (made - (pixels / 127.5 - 1)).square().mean() < 0.05


@pytest.mark.parametrize("name", RIVALS.names())
def test_every_step_has_the_noise_that_was_charged_and_no_seed_repeats_it(name, monkeypatch):
    added, add_noise = [], mechanisms.add_noise

    def spy(exact, noise_std):
        noisy = add_noise(exact, noise_std)
        added.append((noisy - exact).ravel())
        return noisy

    monkeypatch.setattr(mechanisms, "add_noise", spy)
    rival, results = RIVALS.load(name), []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0)
        mechanism = Mechanism(rows_for(name, *noise_images(40), 2), spends_for(name, 3, rival.rate, 8), "replace", CPU)
        added.clear()
        trained = rival.train(mechanism)
        results.append(trained(torch.arange(2)) if rival.side else trained.linear.weight)
    assert len(added) == 8 + (not rival.side)
    assert np.concatenate(added[-8:]).std() == pytest.approx(3 * SENSITIVITY[name], rel=0.16)
    assert not torch.equal(*results)


@pytest.mark.parametrize("name", RIVALS.names())
def test_one_unit_moves_no_step_past_its_sensitivity(name, monkeypatch):
    """All runs get the same secret draws and the first run's answers, so that only the unit differs."""
    pixels, labels = noise_images(24)
    labels[:] = 0
    units = np.minimum(np.arange(24), 16)  # The last person has eight images.
    exact, rival = [], RIVALS.load(name)

    def answer(value, noise_std):
        exact[-1].append(value.copy())
        return exact[0][len(exact[-1]) - 1].copy()

    monkeypatch.setattr(mechanisms, "add_noise", answer)
    monkeypatch.setattr(mechanisms, "secret_generator", lambda: np.random.default_rng(0))
    for parity, label in (0, 1), (1, 1), (0, 0):
        pixels[16:], labels[16:] = 255 * (pixels[0] % 2 == parity), label
        exact.append([])
        torch.manual_seed(0)
        rival.train(Mechanism(rows_for(name, pixels, labels, 2, units), spends_for(name, 1, 1, 8), "replace", CPU))
    moves = [max(np.linalg.norm(first - other) for other in others) for first, *others in zip(*exact, strict=True)]
    assert max(moves[:-8]) <= 2 and 0 < max(moves[-8:]) <= SENSITIVITY[name]
    if name == "dp-sinkhorn":  # Its bound rests on the whole vector's norm.
        assert max(np.linalg.norm(value) for value in exact[0][-8:]) <= 1


def test_samples_and_partitions_take_whole_units_whatever_their_size():
    units = np.concatenate([np.arange(200), np.repeat(np.arange(200, 400), 5)])
    rows = PrivateRows(torch.tensor(units), torch.zeros(1200).long(), units, 2)
    mechanism = Mechanism(rows, [Spend(1e-3), Spend(1, 0.25, 1)], "replace", CPU)
    samples = [mechanism.sample()[0] for _ in range(100)]
    assert all(len(sample.unique()) == len(sample) for sample in samples) and len({*map(len, samples)}) > 5
    assert (torch.cat(samples) // 200).bincount().tolist() == pytest.approx([5000, 5000], abs=400)
    assert (mechanism.partition(50)[200:].view(200, 5).diff() == 0).all()
    assert mechanism.counts.tolist() == pytest.approx([400, 1], abs=0.1)


def test_the_mechanism_gives_no_more_than_was_paid_for():
    rows = rows_for("ndpdc", *noise_images(4), 2)
    mechanism = Mechanism(rows, [Spend(50), Spend(1, 0.5, 1)], "replace", CPU)
    assert mechanism.counts.min() >= 100
    for misuse in (lambda: mechanism.release(torch.zeros(1)), lambda: mechanism.release_votes(torch.zeros(1), 1)):
        with pytest.raises(RuntimeError, match="sampl"):
            misuse()
    mechanism.sample(), mechanism.release(torch.zeros(1)), mechanism.sample()
    with pytest.raises(RuntimeError, match="paid for"):
        mechanism.release(torch.zeros(1))
    voting = Mechanism(rows, [Spend(1), Spend(2, 1, 100)], "replace", CPU)
    voting.respace(25)
    assert voting.spend == Spend(1, 1, 25)
