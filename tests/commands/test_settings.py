import dataclasses
import inspect
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import vpntk_dist
from support import charges
from vpntk_dist import UserError
from vpntk_dist.commands import COMMANDS, Result
from vpntk_dist.commands.fit_settings import FitOptions
from vpntk_dist.commands.run.settings import RunSettings

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", COMMANDS.names())
def test_each_command_is_one_typed_function_of_its_settings(name):
    settings = COMMANDS.load(name)
    function = getattr(vpntk_dist, name)
    assert name in dir(vpntk_dist) and f" import {name} as {name}\n" in Path(vpntk_dist.__file__).read_text()
    assert set(inspect.signature(function).parameters) == set(settings.settings())
    assert issubclass(inspect.signature(function).return_annotation, Result)
    assert all(f"    {field}: " in function.__doc__ for field in settings.settings())


def test_the_page_of_settings_and_the_measured_tables_are_current():
    pages = runpy.run_path(ROOT / "docs/write.py")["pages"]()
    assert [file.name for file, text in pages.items() if file.read_text() != text] == [], "Run python docs/write.py."


def test_settings_are_frozen_checked_and_spelt_one_way():
    assert FitOptions(lr=1, steps=np.int64(3), seed=None) == FitOptions(lr=1.0, steps=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        FitOptions().steps = 1
    for wrong in ({"steps": "many"}, {"steps": 1.5}, {"micro_batch": 0}, {"lr": float("nan")}, {"loss": "best"}):
        with pytest.raises(UserError, match="--" + next(iter(wrong)).replace("_", "-")):
            FitOptions(**wrong)


def test_a_result_is_a_dict_with_attributes(shards):
    result = vpntk_dist.embed(shards, epsilon=1, dry_run=True, preset="dp-merf", size=2)
    assert result.epsilon == result["epsilon"] == json.loads(json.dumps(result))["epsilon"] == 1
    assert result.release is None and not hasattr(result, "nonsense")


def test_a_config_file_gives_each_step_its_settings_and_flags_win(tmp_path):
    file = tmp_path / "study.toml"
    file.write_text(
        'source = "scans"\nout = "study"\nseed = 3\nbatch-size = 8\nclasses = ["a", "b"]\n'
        "[embed]\nepsilon = 2\n[fit]\nbatch_size = 64\nseed = 4\nsteps = 9\n"
    )
    settings = RunSettings.from_call(config=file, steps=5)
    steps = settings.of_steps()
    assert (settings.source, steps.pack.classes, steps.embed.epsilon) == (str(tmp_path / "scans"), ("a", "b"), 2)
    assert (steps.embed.batch_size, steps.fit.batch_size, steps.fit.steps) == (8, 64, 5)
    assert (steps.embed.seed, steps.fit.seed, steps.sample.seed) == (3, 4, 3)
    assert RunSettings.from_call(config=file, epsilon=1).of_steps().embed.epsilon == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [("stepz = 1", "stepz"), ("[fit]\nepsilon = 1", "fit.epsilon"), ("[fit]\nlr = 0", "--lr"), ("[", "TOML")],
)
def test_a_mistake_in_a_config_file_costs_nothing(text, cause, vpntk, shards, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    words = ("--out", tmp_path / "run", "--epsilon", 1, "--config", tmp_path / "bad.toml")
    assert cause in vpntk("run", shards, *words, status=2) and not charges(shards)


def test_run_sets_the_fits_batch_size(vpntk, shards, tmp_path):
    words = ("--epsilon", 1, "--preset", "dp-merf", "--size", 4, "--steps", 1, "--count", 3, "--fit-batch-size", 18)
    vpntk("run", shards, "--out", tmp_path / "run", *words, "--batch-size", 7)
    assert vpntk("inspect", tmp_path / "run/public/model")["settings"]["batch_size"] == 18
