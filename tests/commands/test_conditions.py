"""`--by` and `--fit pad`, from the flags to the release and on to `predict`."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from support import pictures
from vpntk_shards import class_columns, open_shards


def test_a_run_by_site_and_age_with_padding(vpntk, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    rows = ["file,site,age,split"]
    for number, (image, _) in enumerate(pictures(24)):
        wide = np.asarray(Image.fromarray(image).resize((16, 4)))
        Image.fromarray(wide).save(source / f"{number}.png")
        rows.append(f"{number}.png,{'NS'[number % 2]},{20 + 3 * number},{'test' if number % 3 == 0 else 'train'}")
    (source / "metadata.csv").write_text("\n".join(rows))
    out = tmp_path / "run"
    words = ["run", source, "--out", out, "--epsilon", 1000, "--size", 8, "--fit", "pad", "--unlabelled"]
    words += ["--preset", "images"]
    words += ["--extractor", "none", "--steps", 1, "--count", 8, "--fidelity", 0, "--by", "age:50"]
    assert "--by site=A,B" in vpntk(*words, "--by", "site", status=2)
    vpntk(*words, "--by", "site=N,S")

    release = json.loads((out / "public/release/release.json").read_text())
    assert class_columns(release["classes"]) == {"age": ["under 50"] * 2 + ["50 and over"] * 2, "site": [*"NSNS"]}
    assert release["reading"]["fit"] == "pad" and "black square" in release["preprocessing"]
    test = open_shards(out / "private/test").manifest
    assert (list(test.classes), test.count, test.reading.fit) == (release["classes"], 8, "pad")
    with Image.open(out / "private/shards/contact-sheet.png") as sheet:
        first_cell = np.asarray(sheet)[32:128, 4:100]
    assert np.array_equal(first_cell, first_cell[::12, ::12].repeat(12, 0).repeat(12, 1))

    new = tmp_path / "new"
    new.mkdir()
    Image.fromarray(wide).save(new / "wide.png")
    Image.fromarray(np.pad(wide, [(6, 6), (0, 0), (0, 0)])).save(new / "padded.png")
    Image.fromarray(wide[:, 6:10]).save(new / "cropped.png")
    vpntk("predict", out / "public/release", new, "--out", tmp_path / "new.csv")
    with (tmp_path / "new.csv").open(newline="") as table:
        _, *rows = csv.reader(table)
    chances = {file: np.array(rest, float) for file, _, *rest in rows}
    # A row's place in its batch can change the last printed digit.
    assert chances["wide.png"] == pytest.approx(chances["padded.png"], abs=1e-5)
    assert chances["wide.png"] != pytest.approx(chances["cropped.png"], abs=1e-5)
