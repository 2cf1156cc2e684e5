import importlib.util
import logging
from dataclasses import replace

import pytest
from filelock import FileLock
from PIL import Image

from support import charges, make_shards, pictures
from vpntk_dist import UserError, compare, inspect
from vpntk_dist.commands.grids import rival
from vpntk_dist.commands.grids.compare_folder import KIND, RECORD, MethodFolder
from vpntk_dist.common import locks
from vpntk_dist.common.storage import write_json
from vpntk_dist.methods.rivals import g_pate
from vpntk_shards import open_shards

QUICK = {"epsilon": 2, "size": 8, "steps": 4, "count": 30, "extractor": "none", "budget": 10}


@pytest.fixture(autouse=True)
def brief_judge(monkeypatch):
    monkeypatch.setattr("vpntk_dist.evaluation.cnn.STEPS", 4)


@pytest.fixture
def run(shards, tmp_path):
    test = make_shards(tmp_path / "test", 12, seed=1)
    return lambda *methods, **more: compare(shards, tmp_path / "out", methods=methods, **{"test": test} | QUICK | more)


def test_a_comparison_states_its_total_first_and_pays_for_each_method_once(run, shards, tmp_path, caplog):
    methods = ["images", "ndpdc", "datalens", "dp-sinkhorn"]
    with caplog.at_level(logging.INFO, "vpntk"):
        result = run(*methods)
    assert caplog.text.index(f"to {result.epsilon_total:.4g}") < caplog.text.index("Running")
    assert list(result.methods) == methods and len(charges(shards)) == 4
    assert 2.9 < result.epsilon_total == pytest.approx(inspect(shards / "ledger.json")["epsilon_spent"])
    assert all(row["seconds"] > 0 and row["peak_memory_mb"] > 100 for row in result.methods.values())
    assert 0 <= result.methods["images"]["predict_accuracy"] <= 1
    public, private = tmp_path / "out/public", tmp_path / "out/private"
    assert private.stat().st_mode & 0o777 == 0o700
    assert f"ε = {result.epsilon_total:.4g}" in (public / "README.md").read_text()
    assert (private / "report.html").read_text().count("<img") == 4
    assert open_shards(public / "datalens/synthetic").manifest.count == 30
    for file in filter(lambda path: path.is_file(), public.rglob("*")):
        assert str(tmp_path).encode() not in file.read_bytes() and b"accuracy" not in file.read_bytes()

    assert run(*methods).methods == result.methods and len(charges(shards)) == 4
    assert list(run("g-pate").methods) == [*methods, "g-pate"] and len(charges(shards)) == 5
    with pytest.raises(UserError, match="another --epsilon"):
        run("g-pate", epsilon=3)


def test_classifiers_and_feature_sets_are_scored_as_such(run, extractor):
    rows = run("features", "dp-sgd", extractor=extractor, epsilon=50, budget=200, size=16, steps=20).methods
    assert (rows["features"]["classifier"], rows["dp-sgd"]["classifier"]) == ("linear", "itself")
    assert 0 <= rows["features"]["predict_accuracy"] <= 1 and "predict_accuracy" not in rows["dp-sgd"]


def test_an_interrupted_training_is_paid_first_and_not_again(run, shards, monkeypatch):
    def interrupted(mechanism):
        if len(mechanism.rows.labels) == 60:
            assert [charge["draws"] for charge in charges(shards)] == [1]
            raise KeyboardInterrupt
        return g_pate.train(mechanism)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(g_pate, "RIVAL", replace(g_pate.RIVAL, train=interrupted))
        run("g-pate", budget=None)
    assert run("g-pate", budget=None).epsilon_spent == pytest.approx(2)


def test_a_result_that_has_left_is_never_drawn_again_for_free(run, shards, tmp_path):
    run("g-pate")
    (tmp_path / "out/public/g-pate/synthetic").rename(tmp_path / "first")
    run("g-pate")
    assert len(charges(shards)) == 1
    first, again = (
        next(folder.glob("*.tar")).read_bytes()
        for folder in (tmp_path / "first", tmp_path / "out/public/g-pate/synthetic")
    )
    assert first == again
    (tmp_path / "out/public/g-pate/synthetic").rename(tmp_path / "second")
    (tmp_path / "out/private/g-pate/result.safetensors").unlink()
    run("g-pate")
    assert len(charges(shards)) == 2
    assert next((tmp_path / "out/public/g-pate/synthetic").glob("*.tar")).read_bytes() != first


@pytest.mark.parametrize(
    ("methods", "options", "message"),
    [
        (["g-pate", "gan"], {}, "--methods"),
        (["g-pate", "g-pate"], {}, "twice"),
        (["g-pate", "datalens"], {"budget": 2.5}, "past its budget"),
        (["g-pate", "datalens"], {"budget": None}, "--budget 2.9"),
        (["painter"], {}, "no longer offered"),
        (["g-pate", "ndpdc"], {"epsilon": 1e-3}, "--epsilon from"),
        (["g-pate", "paper"], {}, "needs an extractor"),
        (["g-pate"], {"unit": "person"}, "--persons"),
        (["g-pate"], {"test": None}, "needs test images"),
    ],
)
def test_a_mistake_in_any_method_costs_nothing(run, shards, methods, options, message):
    with pytest.raises(UserError, match=message):
        run(*methods, **options)
    assert charges(shards) == []


def test_a_missing_extra_a_dry_run_and_a_busy_folder_cost_nothing(run, shards, tmp_path, monkeypatch):
    assert run("g-pate", "datalens", dry_run=True).epsilon_after > 2
    monkeypatch.setattr(locks, "GRACE_SECONDS", 0)
    with FileLock(tmp_path / "out/private/lock"), pytest.raises(UserError, match="another command"):
        run("g-pate")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"vpntk\[opacus\]"):
        run("g-pate", "dp-sgd")
    assert not (shards / "ledger.json").exists()


def test_grey_images_of_persons_with_one_unreadable(tmp_path, monkeypatch):
    source, table = tmp_path / "scans", ["file,label,person"]
    source.mkdir()
    for number, (image, label) in enumerate(pictures(40, 2)):
        Image.fromarray(image[..., 0]).save(source / f"{number}.png")
        table.append(f"{number}.png,{['<b>ill', 'well'][label]},{number // 4}")
    (source / "0.png").write_bytes((source / "0.png").read_bytes()[:60])
    (tmp_path / "labels.csv").write_text("\n".join(table))
    seen, make = [], rival.Mechanism
    monkeypatch.setattr(rival, "Mechanism", lambda rows, *rest: seen.append(rows) or make(rows, *rest))
    options = {
        "labels": tmp_path / "labels.csv",
        "test_fraction": 0.3,
        "grey": True,
        "classes_are_public": True,
        **QUICK,
    }
    result = compare(source, tmp_path / "out", methods=["datalens"], unit="person", adjacency="add-remove", **options)
    manifest = open_shards(tmp_path / "out/private/shards").manifest
    assert len(set(seen[-1].units.tolist())) == manifest.persons and seen[-1].values.shape[1] == 1
    assert open_shards(tmp_path / "out/public/datalens/synthetic").manifest.grey
    assert "<b>" not in (tmp_path / "out/public/samples.html").read_text()
    assert (inspect(result.ledger)["unit"], inspect(result.ledger)["adjacency"]) == ("person", "add-remove")


def test_an_option_that_is_newer_than_a_folder_had_its_default_there(tmp_path):
    folder = MethodFolder(tmp_path, "images")
    folder.private.mkdir()
    write_json(folder.private / RECORD, KIND, {"made": {"private/shards": {"shard_size": 5}, "methods": ["images"]}})
    folder.place("shards").mkdir()
    assert not folder.is_due("shards", {"shard_size": 5, "grey": False})
    with pytest.raises(UserError, match="another --grey"):
        folder.is_due("shards", {"shard_size": 5, "grey": True})


def test_under_torchrun_rank_0_compares_alone(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("vpntk_dist.common.ranks._start_group", lambda: pytest.fail("It waited for another rank."))
    assert list(run("dp-merf").methods) == ["dp-merf"]
