"""One self-contained HTML page about a run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vpntk_dist.common.storage import Json, read_json, write_bytes
from vpntk_dist.engine.drawing import features_file
from vpntk_dist.engine.drawing.set_formats import FOLDERS, PREVIEW_CLASSES, sheet
from vpntk_dist.engine.fitting.model import read_description
from vpntk_dist.evaluation.metrics import of_labels
from vpntk_dist.evaluation.overlap import apart
from vpntk_dist.evaluation.pages import data_url, render
from vpntk_dist.evaluation.verdicts import PRIVACY_RULES, WORTH_RULES, Verdict
from vpntk_dist.privacy.calibration import WEAK_EPSILON
from vpntk_dist.privacy.statement import stated_ceiling, stated_guarantee
from vpntk_shards import class_columns, decode_square, folder_name, open_shards

_ROWS = 2
#: Images up to this side are shown without loss, and twice as many to a row.
_SMALL = 64
_COLUMNS = 6
_JPEG_QUALITY = 92
#: The loss's plot, in inches and in dots to the inch.
_PLOT_SIZE = (8, 2.6)
_PLOT_DPI = 160
#: With more classes, a row of the confusion matrix lists this many of its commonest labels.
_MATRIX_COLUMNS = 12
#: The headings of what is scored.
SCORED = {
    "synthetic": "trained on synthetic data",
    "real": "trained on real data",
    "classifier": "the release's classifier",
}
#: Beside a run's public model, if `--publish-scores` was given.
TEST_COUNTS = "test-counts.json"
TEST_COUNTS_KIND = "test counts"


def write_report(
    path: Path,
    model: Path,
    synthetic: Path,
    counts: Json | None = None,
    scores: Json | None = None,
    verdict: Verdict | None = None,
) -> None:
    """With `scores` and their `verdict`, the page is private. Without them, it is made from public files alone.

    `counts` are published scores, as `read_test_counts` gives them.
    """
    description = read_description(model)
    release = description["release"]
    classes = release["classes"]
    is_images = not (synthetic / features_file.DESCRIPTION).exists()
    judged = {name: apart(one) for name, one in (scores or {}).items() if isinstance(one, dict) and len(classes) > 1}
    columns = [(title, judged[name]) for name, title in SCORED.items() if name in judged]
    confusions = {title: one["confusion"] for title, one in columns if "confusion" in one}
    further = [judged.get("synthetic", {}).get("from_scratch"), judged.get("linear"), judged.get("finetune")]
    page = render(
        "report.html",
        release=release,
        model=description,
        is_images=is_images,
        sheets=_sheets(synthetic, classes[:PREVIEW_CLASSES], release["size"]) if is_images else {},
        curve=description["losses"] and _curve(description["losses"]),
        counts=counts,
        published=[(SCORED[name], one) for name, one in counts["scores"].items()] if counts else [],
        weak=release["epsilon"] > WEAK_EPSILON,
        ceiling=stated_ceiling(release.get("record", {})),
        verdict=verdict,
        parts={"Who is protected, and how well": PRIVACY_RULES, "What it is worth": WORTH_RULES},
        best_guess=NormalDist().cdf(0.5 / stated_guarantee(release, model).sigma),
        scores=scores,
        columns=columns,
        by_column=_by_column(confusions, classes) if confusions else {},
        matrices={title: _matrix(rows, classes) for title, rows in confusions.items() if title != SCORED["real"]},
        most_columns=_MATRIX_COLUMNS,
        further=[apart(one) for one in further if one],
    )
    write_bytes(path, page.encode())


def read_test_counts(path: Path) -> Json:
    return read_json(path, TEST_COUNTS_KIND, ["scores", "judge", "epsilon", "delta", "unit"])


def _matrix(confusion: list[list[Any]], classes: Sequence[str]) -> dict[str, Counter[str]]:
    rows: dict[str, Counter[str]] = {name: Counter() for name in classes}
    for truth, given, count in confusion:
        rows[truth][given] = count
    return rows


def _by_column(confusions: Json, classes: Sequence[str]) -> Json:
    """By column of `--by`, value and judge: how often the label is right, or without labels the value itself."""
    columns = {name: dict(zip(classes, values, strict=True)) for name, values in class_columns(classes).items()}
    labels = columns.pop("label", None)
    tables: Json = {name: {} for name in columns}
    for name, values in columns.items():
        for value in dict.fromkeys(values.values()):
            for title, confusion in confusions.items():
                if rows := [row for row in confusion if values[row[0]] == value]:
                    tables[name].setdefault(value, {})[title] = of_labels(rows, labels or values)
    return tables


def _sheets(synthetic: Path, classes: Sequence[str], size: int) -> dict[str, str]:
    """The first samples of each class, as one picture."""
    columns = 2 * _COLUMNS if size <= _SMALL else _COLUMNS
    shown: list[list[np.ndarray]] = [[] for _ in classes]
    for data, label in _files(synthetic, classes, _ROWS * columns):
        wanted = label < len(shown) and len(shown[label]) < _ROWS * columns
        if wanted and (image := decode_square(data, size)) is not None:
            shown[label].append(image)
            if all(len(images) == _ROWS * columns for images in shown):
                break

    def picture(images: list[np.ndarray]) -> str:
        format = "png" if size <= _SMALL else "jpeg"
        rows = [images[start : start + columns] for start in range(0, len(images), columns)]
        return data_url(sheet(rows, size).save, format, quality=_JPEG_QUALITY)

    return {name: picture(images) for name, images in zip(classes, shown, strict=True) if images}


def _files(synthetic: Path, classes: Sequence[str], each: int) -> Iterator[tuple[bytes, int]]:
    if (synthetic / FOLDERS).exists():
        for label, name in enumerate(classes):
            yield from ((file.read_bytes(), label) for file in sorted((synthetic / folder_name(name)).iterdir())[:each])
    else:
        shards = open_shards(synthetic)
        for block in range(len(shards.blocks)):
            yield from ((sample.data, sample.label) for sample in shards.read(block))


def _curve(losses: list[float]) -> str:
    figure = Figure(_PLOT_SIZE, layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    axes.plot(range(1, len(losses) + 1), losses, color="#1f5fa8", linewidth=1.2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    return data_url(figure.savefig, dpi=_PLOT_DPI, metadata={"Software": None})
