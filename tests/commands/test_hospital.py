import json
import runpy
from pathlib import Path

import numpy as np

from support import pictures
from vpntk_shards import open_shards

EXAMPLE = Path(__file__).parents[2] / "experiments" / "pneumonia_as_dicom.py"


def test_from_dicom_and_a_spreadsheet_to_the_report(vpntk, tmp_path):
    images, labels = map(
        np.array, zip(*((image[..., 0], label) for image, label in pictures(90) if label < 2), strict=True)
    )
    parts = {"train": slice(40), "val": slice(40, 45), "test": slice(45, None)}
    arrays = {
        f"{split}_{kind}": of[part]
        for split, part in parts.items()
        for kind, of in (("images", images), ("labels", labels))
    }
    np.savez(tmp_path / "set.npz", **arrays)
    runpy.run_path(str(EXAMPLE))["export"](tmp_path / "set.npz", tmp_path / "export")
    out = tmp_path / "run"
    words = ["run", tmp_path / "export", "--out", out, "--labels", tmp_path / "export/cases.xlsx", "--grey"]
    words += ["--file-column", "Accession", "--label-column", "Diagnosis", "--split-column", "Set", "--range", "0,4095"]
    words += ["--classes", "normal,pneumonia", "--epsilon", 1000, "--preset", "two-rounds", "--extractor", "none"]
    words += ["--size", 8, "--steps", 2, "--count", 20, "--fidelity", 0]
    assert "--unit person" in vpntk(*words, status=2)
    assert Path(vpntk(*words, "--unit", "person")["report"]).is_file()
    assert [open_shards(out / "private" / side).manifest.persons for side in ("shards", "test")] == [40, 15]
    release = json.loads((out / "public/release/release.json").read_text())
    assert release["reading"] == {"range": [0, 4095], "bands": None, "grey": True, "fit": "auto"}
    assert open_shards(out / "public/synthetic").manifest.grey
    assert not any(b"MADE-UP" in file.read_bytes() for file in out.rglob("*.*") if file.is_file())
