"""No slip puts a private image, a private path or a false promise into a public folder."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from PIL import Image

from support import CLASSES, charges, pictures
from vpntk_dist.common import locks
from vpntk_dist.engine.drawing import sampling
from vpntk_dist.engine.drawing.features_file import FeatureSet
from vpntk_dist.engine.views import unit
from vpntk_dist.evaluation.image_sets import feature_rows
from vpntk_dist.release.release import Release
from vpntk_shards import image_files, open_shards, write_folders

PAINTER = ("--preset", "two-rounds", "--size", 8, "--extractor", "none", "--classes", ",".join(CLASSES))
RUN = ("--epsilon", 1, *PAINTER, "--steps", 1, "--count", 9, "--bank", 4)


@pytest.fixture
def scans(tmp_path):
    return write(tmp_path / "secret-scans")


def write(folder, count=30, seed=0):
    folder.mkdir(parents=True)
    write_folders(pictures(count, seed=seed), folder, CLASSES)
    return folder


def test_private_images_cannot_be_the_generator(vpntk, scans, tmp_path):
    mixed, out = write(tmp_path / "mixed", seed=1), tmp_path / "run"
    Image.open(image_files(scans)[0]).save(mixed / "red/renamed.bmp")
    (link := tmp_path / "link").symlink_to(scans / "red")
    for generator in (f"folder:{scans}", scans / "red", f"folder:{tmp_path}", link, mixed):
        words = ("--generator", generator, "--generator-is-public")
        assert "private" in vpntk("run", scans, "--out", out, *RUN, *words, status=2)
    assert not (out / "public").exists() and not charges(out / "private/shards")
    vpntk("run", scans, "--out", out, *RUN)
    for generator in (mixed, scans):  # `fit` has only the release, and then not even the shards.
        words = ("--out", tmp_path / "model", "--generator", generator, "--generator-is-public")
        assert "also private images" in vpntk("fit", out / "public/release", *words, status=2)
        shutil.rmtree(out / "private/shards", ignore_errors=True)


def test_a_public_folder_is_confirmed_and_named_in_the_statement(vpntk, scans, tmp_path):
    words = ("--out", tmp_path / "run", *RUN, "--generator", f"folder:{write(tmp_path / 'open', seed=1)}")
    assert "--generator-is-public" in vpntk("run", scans, *words, status=2)
    vpntk("run", scans, *words, "--generator-is-public")
    for made, holds in [("release", False), ("model", True), ("synthetic", True)]:
        assert ("declared public" in (tmp_path / "run/public" / made / "PRIVACY.md").read_text()) == holds


@pytest.mark.parametrize("change", ["image", "label", "persons"])
def test_a_rerun_notices_that_the_source_has_changed(change, vpntk, scans, tmp_path):
    files, persons = image_files(scans), tmp_path / "persons.csv"
    persons.write_text("file,person\n" + "".join(f"{file.name},p{n}\n" for n, file in enumerate(files)))
    words = ("run", scans, "--out", tmp_path / "run", *RUN, "--persons", persons, "--unit", "person")
    vpntk(*words)
    if change == "persons":
        persons.write_text("file,person\n" + "".join(f"{file.name},p{n // 5}\n" for n, file in enumerate(files)))
    elif change == "label":
        files[0].rename(scans / "red" / files[0].name)
    else:
        Image.new("RGB", (16, 16)).save(files[0])
    assert "changed" in vpntk(*words, status=2) and len(charges(tmp_path / "run/private/shards")) == 1


def test_one_run_at_a_time_and_never_beside_another_release(vpntk, scans, tmp_path, monkeypatch):
    out = tmp_path / "run"
    vpntk("run", scans, "--out", out, *RUN, "--epsilon", 10)
    monkeypatch.setattr(locks, "GRACE_SECONDS", 0)
    with FileLock(out / "private/lock"):
        assert "another command" in vpntk("run", scans, "--out", out, *RUN, "--epsilon", 10, status=2)
    record = out / "private/run.json"
    record.write_text(record.read_text().replace('"epsilon": 10.0', '"epsilon": 1.0'))  # As two runs once left it.
    assert "epsilon (10.0)" in vpntk("run", scans, "--out", out, *RUN, status=2)


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_nothing_public_depends_on_a_private_path(command, vpntk, tmp_path, monkeypatch):
    monkeypatch.setattr("vpntk_dist.engine.releasing.job.add_noise", lambda sums, std: sums)
    monkeypatch.setattr("vpntk_dist.engine.releasing.job.secrets.token_hex", lambda size: "0" * 2 * size)
    grid = tmp_path / "grid.toml"
    grid.write_text(
        '[grid]\nepsilon = 1\npreset = "dp-merf"\nsize = 4\nsteps = 1\ncount = 9\nfidelity = 0\n'
        "classes_are_public = true"
    )
    found = []
    for name in ("ward-7", "another/place"):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name / "state"))
        scans, out = write(tmp_path / name / "scans"), tmp_path / name / "out"
        vpntk(
            command, *((scans, *RUN) if command == "run" else (grid, "--source", scans, "--test", scans)), "--out", out
        )
        found.append({file.relative_to(out): file.read_bytes() for file in (out / "public").rglob("*.*")})
    assert len(found[0]) > 5 and found[0] == found[1]


@pytest.mark.parametrize(
    ("kind", "file", "old", "new"),
    [
        ("release", "release.json", b'"epsilon": 1000.0', b'"epsilon": 1.0'),
        ("release", "release.json", b'"red"', b'"rad"'),
        ("release", "release.json", b'"checksums"', b'"other"'),
        ("release", "release.safetensors", None, None),
        ("model", "model.json", b'"epsilon": 1000.0', b'"epsilon": 1.0'),
        ("model", "model.safetensors", None, None),
    ],
)
def test_damage_and_edits_are_noticed(kind, file, old, new, vpntk, release_of, tmp_path):
    shutil.copytree(release_of("dp-merf"), tmp_path / "release")
    vpntk("fit", tmp_path / "release", "--out", tmp_path / "model", "--steps", 0)
    data = (tmp_path / kind / file).read_bytes()
    (tmp_path / kind / file).write_bytes(
        data.replace(old, new) if old else data[:-5] + bytes([data[-5] ^ 1]) + data[-4:]
    )
    use = ("fit",) if kind == "release" else ("sample", "--count", 1)
    for words in ((*use, "--out", tmp_path / "next"), ("inspect",)):
        assert f"{file} is missing, damaged or edited" in vpntk(*words, tmp_path / kind, status=2)


def test_the_custodian_is_told_that_an_image_is_not_a_person(vpntk, shards, caplog):
    vpntk("embed", shards, "--epsilon", 1, "--preset", "dp-merf", "--size", 2, "--dry-run")
    assert "not each person" in caplog.text


@pytest.mark.parametrize("format", ["shards", "folders"])
def test_the_statement_can_be_signed_and_the_readme_works(format, vpntk, scans, tmp_path, monkeypatch):
    vpntk("run", scans, "--out", tmp_path / "run", *RUN, "--format", format)
    monkeypatch.chdir(public := tmp_path / "run/public")
    (charge,) = charges(tmp_path / "run/private/shards")
    for made in ("release", "model", "synthetic"):
        page = (public / made / "PRIVACY.md").read_text()
        facts = [charge["id"], charge["time"][:10], "ε = 1 at δ = 1e-05, for this release alone", "55.4% of the time"]
        assert all(fact in page for fact in facts) and "not recorded" not in page and "holds no image" not in page
    space = {}
    exec(code_in(public / "README.md"), space)
    assert len(space["samples"]) == 9 and {label for _, label in space["samples"]} == set(CLASSES)


def code_in(page):
    return re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_published_recipe_gives_our_features_without_vpntk(library, vpntk, scans, tmp_path, extractor):
    if library == "transformers":
        from transformers import Dinov2Config, Dinov2Model

        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
        Dinov2Model(Dinov2Config(**sizes)).save_pretrained(extractor := tmp_path / "dino")
    words = ("--preset", "features", "--size", 12, "--extractor", extractor, "--epsilon", 1000, "--steps", 0)
    vpntk("run", scans, "--out", tmp_path / "run", "--classes-are-public", *words, "--count", 3)
    folder, files = tmp_path / "run/public/synthetic", [str(file) for file in image_files(scans)]
    call = f"print(features_of({files}, weights={str(extractor)!r}).tolist())"
    script = f"import sys\nsys.modules['vpntk_dist'] = None\n{code_in(folder / 'README.md')}\n{call}"
    theirs = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True)
    recipe = Release.load(folder.with_name("release")).recipe
    pooled = feature_rows(open_shards(tmp_path / "run/private/shards"), 12, recipe.extractor, str(extractor)).values
    ours = unit(pooled - torch.tensor(json.loads((folder / "features.json").read_text())["centre"]))
    assert (ours * torch.tensor(json.loads(theirs.stdout))).sum(1).min() > 0.999


def test_a_long_set_is_written_a_stretch_at_a_time(vpntk, release_of, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "STRETCH", 100)
    spread, counts = sampling.spread_labels, []
    monkeypatch.setattr(
        sampling, "spread_labels", lambda p, count, *key: counts.append(count) or spread(p, count, *key)
    )
    vpntk("fit", release_of("features"), "--out", tmp_path / "model", "--steps", 0)
    vpntk("sample", tmp_path / "model", "--out", tmp_path / "set", "--count", 250)
    made = FeatureSet.load(tmp_path / "set")
    assert set(counts) == {100, 50}
    assert len(made.features.unique(dim=0)) == 250 and made.labels.bincount().min() > 75
