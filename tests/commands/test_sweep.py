import csv
import json
from pathlib import Path

import pytest

from support import charges, make_shards
from vpntk_dist import sweep
from vpntk_dist.commands.grids import sweep_folder, tables
from vpntk_dist.commands.run.inputs import Inputs
from vpntk_dist.engine.releasing.job import Job

GRID = """title = "<b>|"
source = "folders"
repeats = 2
[options]
preset = "images"
size = 8
extractor = "none"
classifier = "cnn"
count = 30
fidelity = 0
classes-are-public = true
test_fraction = 0.3
[grid]
epsilon = [100, 1000]
steps = [0, 1]
published = [1, 2, 3, 4]
"""


def test_a_sweep_shares_releases_and_resumes(vpntk, folders, tmp_path):
    file, out = tmp_path / "grid.toml", tmp_path / "out"
    file.write_text(GRID, "utf-8-sig")
    assert vpntk("sweep", file, "--out", out, "--dry-run")["new_releases"] == 4 and not out.exists()
    first = vpntk("sweep", file, "--out", out, "--only", "epsilon=1000", "--budget", 3000)
    assert [row["runs"] for row in first["rows"]] == [0, 0, 2, 2] and len(charges(out / "private")) == 2
    page = (out / "private/grid.md").read_text()
    assert page.count("not run") == 2 and page.startswith(r"# \<b\>\|")
    rest = vpntk("sweep", file, "--out", out)
    assert rest["rows"][2:] == first["rows"][2:] and rest["rows"][3]["accuracy"] > 0.9
    with (out / "private/grid.csv").open() as stream:
        assert [row["published"] for row in csv.DictReader(stream)] == ["0.01", "0.02", "0.03", "0.04"]
    (tmp_path / "other.toml").write_text(GRID.replace("[100, 1000]", "[1e2, 1e3]").replace("[0, 1]", "[1, 2]"))
    assert vpntk("sweep", tmp_path / "other.toml", "--out", out, "--only", "steps=1")["new_releases"] == 0
    assert len(charges(out / "private")) == 4 and (out / "private/other.png").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[grid]", "[grid", "not a valid sweep"),
        ("steps =", "stepz =", "stepz"),
        ("[0, 1]", '[0, "many"]', "many"),
        ("[0, 1]", "[0, -1]", "--steps"),
        ("[1, 2, 3, 4]", "[1]", "published"),
        ("epsilon =", "seed =", "epsilon"),
        ('source = "folders"', "", "--source"),
    ],
)
def test_a_mistake_in_any_cell_is_found_before_the_first_runs(old, new, cause, vpntk, folders, tmp_path):
    (tmp_path / "grid.toml").write_text(GRID.replace(old, new))
    assert cause in vpntk("sweep", tmp_path / "grid.toml", "--out", tmp_path / "out", status=2)
    assert not (tmp_path / "out").exists()


def test_only_what_changes_a_release_makes_a_new_one(vpntk, shards, tmp_path):
    file, out = tmp_path / "grid.toml", tmp_path / "out"
    words = ("sweep", file, "--source", shards, "--test", make_shards(tmp_path / "test", 9, seed=1), "--out", out)
    words += ("--budget", 2)
    shared = '[options]\nepsilon = 1\npreset = "dp-merf"\nsize = 4\nsteps = 1\ncount = 9\nfidelity = 0\n'
    file.write_text(shared + "[grid]\nseed = [0, 1]\nbatch_size = [12, 24]\n")
    assert vpntk(*words)["new_releases"] == len(charges(shards)) == 1
    fitted = [vpntk("inspect", model)["settings"] for model in out.glob("public/model-*")]
    assert sorted((fit["seed"], fit["batch_size"]) for fit in fitted) == [(0, 12), (0, 24), (1, 12), (1, 24)]
    assert len(list(out.glob("private/scores/*"))) == 4
    spelt = 'delta = 1e-5\nunit = "image"\nextractor = "none"\nadjacency = "replace"\nprompt = "convnet"\n'
    file.write_text(shared + spelt + "[grid]\nembed.seed = [0, 1]\n")
    result = vpntk(*words)
    assert result["new_releases"] == 1 and result["total"]["epsilon"] == pytest.approx(1.46517)
    assert "ε = 1.465 at δ = 1e-05" in (out / "public/README.md").read_text()


@pytest.fixture
def repeated(shards, tmp_path):
    """The words of a sweep with three releases at ε = 1, which total 1.835."""
    file = tmp_path / "grid.toml"
    file.write_text(
        'repeats = 3\n[grid]\nepsilon = 1\npreset = "two-rounds"\nsize = 8\nextractor = "none"\nsteps = 0\ncount = 9\n'
    )
    return (
        "sweep",
        file,
        "--source",
        shards,
        "--test",
        make_shards(tmp_path / "test", 9, seed=1),
        "--out",
        tmp_path / "out",
    )


def test_several_releases_need_a_budget_that_covers_them_all(vpntk, repeated, shards):
    assert "--budget 1.84" in vpntk(*repeated, status=2)
    assert "budget" in vpntk(*repeated, "--budget", 1.5, status=2) and not charges(shards)


def test_an_interrupted_release_is_not_counted_twice(vpntk, repeated, shards, monkeypatch):
    draw = Job.release_round

    def interrupted(job, round, sums):
        if round == 1 and len(charges(shards)) == 2:
            raise KeyboardInterrupt
        draw(job, round, sums)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "release_round", interrupted)
        vpntk(*repeated, "--budget", 1.84, status=130)
    assert vpntk(*repeated)["rows"][0]["runs"] == len(charges(shards)) == 3


def test_an_older_sweep_keeps_its_default_preset(vpntk, folders, tmp_path):
    file, record = tmp_path / "grid.toml", tmp_path / "sweep/private/sweep.json"
    words = ("sweep", file, "--out", tmp_path / "sweep", "--only", "epsilon=100,steps=0")
    grid = GRID.replace("repeats = 2", "")
    file.write_text(grid)
    first = vpntk(*words)
    record.write_text(json.dumps({key: v for key, v in json.loads(record.read_text()).items() if key != "defaults"}))
    file.write_text(grid.replace('preset = "images"', "").replace('classifier = "cnn"', ""))
    again = vpntk(*words)
    assert again["rows"] == first["rows"] and again["new_releases"] == 0 and len(charges(record.parent)) == 1


def test_the_papers_six_tables_share_their_releases(tmp_path):
    files = {file.stem: file for file in (Path(__file__).parents[2] / "experiments").glob("*.toml")}
    for name, cells, releases in [
        ("gender", 12, 36),
        ("hair", 12, 36),
        ("kappa", 10, 6),
        ("lr", 12, 6),
        ("alpha", 8, 6),
        ("loss", 6, 6),
    ]:
        plan = sweep(files[name], tmp_path / "out", source=tmp_path, dry_run=True)
        assert (plan["cells"], plan["new_releases"]) == (cells, releases)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    row = {"task": "=1+1", "lr": -1.0, "trained": "not run", "runs": 0, "published": None}
    tables.write_plot(tmp_path / "table.png", "$\\broken{$", ["task", "lr"], [row | {"published": 0.5}])
    tables.write_csv(tmp_path / "table.csv", [row])
    assert (tmp_path / "table.csv").read_text().splitlines()[1].startswith("'=1+1,-1.0,")


@pytest.mark.parametrize(
    ("options", "release", "scores", "of_format_1"),
    [
        ({}, "fcc910c39d61fe4f", "c48e154e25e2b065", "a9321b6b5d25dab0"),
        ({"preset": "vpntk"}, "603825d74fae6e96", None, None),
        ({"preset": "features"}, "7ed3318509b0ba19", "e1404a48068329be", "890e81da8d35effb"),
        ({"preset": "paper"}, "04388db0adc462b4", "cf26f3bed2deaed8", "c5cc5fda5686f34d"),
        ({"preset": "painter"}, "3d921cd70e75d900", "5ffa40a1e99ef4b4", None),
    ],
)
def test_outputs_keep_the_names_that_released_versions_gave_them(options, release, scores, of_format_1, tmp_path):
    """Each name covers those before it. Another one would make, and charge for, a new release."""
    steps = sweep_folder.with_older_defaults({"epsilon": 1, "task": "hair", **options})
    folder = sweep_folder.SweepFolder(Inputs("/images", None, None, tmp_path), steps, 0)
    assert folder.keys["release"] == release and scores in (folder.keys["scores"], None)
    if of_format_1:
        (tmp_path / f"public/release-{of_format_1}").mkdir(parents=True)
        assert folder.place("release").name == f"release-{of_format_1}"
