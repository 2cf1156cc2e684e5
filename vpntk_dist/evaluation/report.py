"""One self-contained HTML page about a run."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from vpntk_dist.common.storage import Json, read_json, write_bytes
from vpntk_dist.engine.drawing import features_file
from vpntk_dist.engine.drawing.set_formats import FOLDERS, PREVIEW_CLASSES, sheet
from vpntk_dist.engine.fitting.model import read_description
from vpntk_dist.evaluation.evidence import evidence_html
from vpntk_dist.privacy.calibration import SENSITIVITY, WEAK_EPSILON, epsilon_for
from vpntk_shards import decode_square, folder_name, open_shards

_ROWS = 2
#: Images up to this side are shown without loss, and twice as many to a row.
_SMALL = 64
_COLUMNS = 6
_JPEG_QUALITY = 92
#: The loss's plot, in inches and in dots to the inch.
_PLOT_SIZE = (8, 2.6)
_PLOT_DPI = 160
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
    path: Path, model: Path, synthetic: Path, scores: Json | None = None, counts: Json | None = None
) -> None:
    """Without `scores`, the page is made from public files alone. With `synthetic` and `real` ones, it is private.

    `counts` are published scores, as `read_test_counts` gives them.
    """
    description = read_description(model)
    release = description["release"]
    is_images = not (synthetic / features_file.DESCRIPTION).exists()
    columns = [(title, scores[key]) for key, title in SCORED.items() if scores and key in scores]
    parts = [one for one in (scores or {}).values() if isinstance(one, dict)]
    pages = Environment(loader=PackageLoader("vpntk_dist.evaluation", ""), autoescape=True, undefined=StrictUndefined)
    page = pages.get_template("report.html").render(
        release=release,
        model=description,
        is_images=is_images,
        sheets=_sheets(synthetic, release["classes"][:PREVIEW_CLASSES], release["size"]) if is_images else {},
        curve=_curve(description["losses"]),
        counts=counts,
        published=[(SCORED[name], one) for name, one in counts["scores"].items()] if counts else [],
        scores=scores,
        columns=columns,
        columns_without_overlap=[(title, (one.get("overlap") or {}).get("without") or {}) for title, one in columns],
        pretrained=[one for one in parts if "as_many_real" in one],
        evidence=evidence_html(scores["evidence"]) if scores and "evidence" in scores else "",
        overlap=_about_training(scores, "overlap"),
        copies=_worst_case(_about_training(scores, "copies"), release),
        weak=release["epsilon"] > WEAK_EPSILON,
    )
    write_bytes(path, page.encode())


def read_test_counts(path: Path) -> Json:
    return read_json(path, TEST_COUNTS_KIND, ["scores", "judge", "epsilon", "delta", "unit"])


def _about_training(scores: Json | None, key: str) -> Json | None:
    return scores["synthetic"].get(key) if scores else None


def _worst_case(copies: Json | None, release: Json) -> Json | None:
    """With the ε of the picture whose copies weigh most. Together they move the sums as far as that many units."""
    if copies is None:
        return None
    units = copies["person_weight" if release["unit"] == "person" else "most"]
    sigma = release["noise_std"] / SENSITIVITY[release["adjacency"]]
    return copies | {
        "epsilon": epsilon_for(sigma / units, release["delta"]) if units > 1 + 1e-9 else release["epsilon"]
    }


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
        buffer = io.BytesIO()
        format = "png" if size <= _SMALL else "jpeg"
        rows = [images[start : start + columns] for start in range(0, len(images), columns)]
        sheet(rows, size).save(buffer, format, quality=_JPEG_QUALITY)
        return _data_url(buffer, format)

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
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_PLOT_DPI, metadata={"Software": None})
    return _data_url(buffer, "png")


def _data_url(picture: io.BytesIO, format: str) -> str:
    return f"data:image/{format};base64,{base64.b64encode(picture.getvalue()).decode()}"
