import json

import pytest

from support import SMALL, charges
from vpntk_dist import UserError, budget, embed, inspect
from vpntk_dist.common.storage import FORMAT_VERSION
from vpntk_dist.privacy.accountant import Spend, calibrate
from vpntk_dist.privacy.calibration import Guarantee, epsilon_for
from vpntk_dist.privacy.ledger import Ledger


def test_releases_compose_exactly(tmp_path):
    ledger, terms = Ledger(tmp_path / "ledger.json"), [Guarantee(1), Guarantee(2, 1e-7), Guarantee(0.5)]
    ledger.limit(terms[0], 9)
    for number, guarantee in enumerate(terms):
        ledger.draw(str(number), 0, guarantee)
    expected = epsilon_for(sum(guarantee.sigma**-2 for guarantee in terms) ** -0.5, 1e-5)
    assert inspect(ledger.path)["epsilon_spent"] == pytest.approx(expected)


def test_no_round_is_drawn_twice_or_out_of_turn(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json")
    ledger.draw("a", 0, Guarantee(1))
    for charge, round in [("a", 0), ("a", 2), ("b", 1)]:
        with pytest.raises(UserError, match="does not permit"):
            ledger.draw(charge, round, Guarantee(1))
    ledger.draw("a", 1, Guarantee(1))
    assert ledger.totals()["epsilon_spent"] == pytest.approx(1)


def test_a_budget_stays_and_rises_only_on_the_record(shards, tmp_path):
    left = embed(shards, tmp_path / "a", epsilon=1, budget=1.2, **SMALL)["epsilon_left"]
    with pytest.raises(UserError, match="past its budget"):
        embed(shards, tmp_path / "b", epsilon=left * 1.01, **SMALL)
    with pytest.raises(UserError, match="only lower"):
        embed(shards, tmp_path / "b", epsilon=1, budget=5, **SMALL)
    assert embed(shards, tmp_path / "b", epsilon=left, **SMALL)["epsilon_spent"] == pytest.approx(1.2)
    changes = budget(shards / "ledger.json", raise_to=5, reason="a second study")["budget_changes"]
    assert [(change["to"], change["reason"]) for change in changes] == [(1.2, "embed --budget"), (5, "a second study")]
    embed(shards, tmp_path / "c", epsilon=1, **SMALL)
    assert len(charges(shards)) == 3


def test_a_ledger_fixes_its_terms(shards, tmp_path):
    embed(shards, tmp_path / "a", epsilon=1, **SMALL)
    with pytest.raises(UserError, match="--adjacency replace"):
        embed(shards, tmp_path / "b", epsilon=1, adjacency="add-remove", **SMALL)


@pytest.mark.parametrize("text", ["", "{", "[]", json.dumps({"kind": "ledger", "format_version": 99})])
def test_a_damaged_or_newer_ledger_is_never_started_afresh(shards, tmp_path, text):
    (shards / "ledger.json").write_text(text)
    with pytest.raises(UserError, match=r"ledger\.json"):
        embed(shards, tmp_path / "release", epsilon=1, **SMALL)
    assert (shards / "ledger.json").read_text() == text and not (tmp_path / "release").exists()


def test_the_total_is_stated_at_the_ledgers_delta(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json")
    ledger.limit(Guarantee(1, 1e-3), 9)
    for round in range(50):
        ledger.draw("a", round, Guarantee(1, 1e-2))
    for totals in ledger.totals(), ledger.preview(Guarantee(1, 1e-2), None):
        assert (totals["ledger_delta"], totals["releases"]) == (1e-3, 1)
        assert totals["epsilon_spent"] == pytest.approx(epsilon_for(Guarantee(1, 1e-2).sigma, 1e-3))


def test_creating_a_ledger_again_keeps_its_charges_and_events(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ledger = Ledger("~/books/ledger.json")
    ledger.create(Guarantee(1))
    ledger.record("fresh start", "other patients")
    ledger.draw("a", 0, Guarantee(1))
    ledger.create(Guarantee(2))
    summary = Ledger(tmp_path / "books/ledger.json").summary()
    assert summary["releases"] == 1 and [event["reason"] for event in summary["events"]] == ["other patients"]


def test_a_version_1_ledger_takes_sampled_charges_up_to_its_budget(tmp_path):
    old = {"id": "a", "time": "", "epsilon": 1, "delta": 1e-5, "sigma": Guarantee(1).sigma, "draws": 1}
    terms = {"unit": "image", "adjacency": "replace", "delta": 1e-5, "budget": 1.6, "budget_changes": []}
    ledger = Ledger(tmp_path / "ledger.json")
    ledger.path.write_text(json.dumps({"kind": "ledger", "format_version": 1, **terms, "charges": [old]}))
    spends = [calibrate(Guarantee(1), 0.1, 20)]
    ledger.draw("b", 0, Guarantee(1), spends)
    summary = ledger.summary()
    assert summary["format_version"] == FORMAT_VERSION and summary["charges"][0] == old
    assert summary["epsilon_spent"] == pytest.approx(epsilon_for(Guarantee(1).sigma / 2**0.5, 1e-5), rel=0.02)
    ledger.admit(Guarantee(summary["epsilon_left"]))
    for more in spends, [Spend(Guarantee(1.05 * summary["epsilon_left"]).sigma)]:
        with pytest.raises(UserError, match="past its budget"):
            ledger.draw("c", 0, Guarantee(1), more)
    assert ledger.summary() == summary
