"""A synthetic image set's `README.md`: a data set card for the Hugging Face hub, whose head tells `load_dataset` how to
read the set. It is made from the set's own files and the custodian's words.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import yaml

from vpntk_dist.common.storage import Json, read_json, write_bytes
from vpntk_shards import class_columns, folder_name, open_shards

CARD = "README.md"
FOLDERS = "folders.json"
METADATA = "metadata.jsonl"
NOT_ANATOMY = """\
**A picture that looks like a scan is not anatomy.** What seems to be an organ, a lesion, a face or a place was never
  observed. Do not read a diagnosis from these pictures, or teach people with them."""
LIMITS = f"""\
## What it is not fit for

- **Decisions about a patient or any other person.** Test whatever you train here on real data before you rely on it.
- {NOT_ANATOMY}
- **Rare findings and fine detail.** The noise hides what only a few images show, on purpose.
- **Counting.** The classes' proportions are noisy, and the number of samples says nothing of the number of real images.
- **Ground truth.** The samples are model-labelled, and none of them is a record of a real case.
"""
#: The hub's names for the licences that data sets mostly have. It takes any other under `other`.
_LICENCES = (
    *("cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nd-4.0", "cc-by-nc-4.0", "cc-by-nc-sa-4.0", "cc-by-nc-nd-4.0"),
    *("odbl", "odc-by", "pddl", "cdla-permissive-2.0", "cdla-sharing-1.0", "apache-2.0", "mit", "other", "unknown"),
)
#: In a folder's metadata, these names have a meaning of their own.
_RESERVED = re.compile(r"image|class|(.*_)?file_names?")
#: Signs that mean something anywhere, at the edge of a word, at the start of a line, or after a list's number.
_MARKDOWN = re.compile(r"[\\`*\[\]<>&|~#$]|(?<![^\W_])_|_(?![^\W_])|^[-=+:]|(?<=\d)[.)](?!\S)", re.MULTILINE)
#: How real images became squares, by `pack --fit`.
_SQUARES = {
    "crop": "The real images were cut to their central square, so cut yours too.",
    "pad": "The real images were padded with black to a square, so pad yours too.",
    "auto": "The real images were cut to their central square, or padded with black to a square where a cut would "
    "have dropped more than a fifth. Do the same with yours.",
}


class Custodian(NamedTuple):
    """What the custodian says of a set."""

    description: str | None = None
    licence: str | None = None
    contact: str | None = None

    def terms(self) -> str:
        licence = as_markdown(self.licence) if self.licence else "none was stated, so ask the custodian"
        contact = as_markdown(self.contact) if self.contact else "none was given"
        return f"## Terms\n\n- Licence: {licence}\n- Contact: {contact}\n"

    def introduction(self) -> str:
        return f"{as_markdown(self.description)}\n\n" if self.description else ""


def as_markdown(text: str) -> str:
    """A user's text, so that a Markdown page shows it as it is."""
    lines = (line.strip() for line in text.strip().splitlines())
    return _MARKDOWN.sub(r"\\\g<0>", "\n".join(lines))


def tar_members(classes: Sequence[str]) -> list[dict[str, bytes]]:
    """For each class, the files that a sample has in a tar besides its image and label: one for each column."""
    columns = class_columns(classes)
    return [{f"{name}.txt": values[n].encode() for name, values in columns.items()} for n in range(len(classes))]


def rows_in_folders(folder: Path, classes: Sequence[str]) -> list[tuple[str, int]]:
    """Each image's path within a set of class folders, and its class, in the order of the set's rows."""
    names = list(map(folder_name, classes))
    found = ((path.name, label) for label, name in enumerate(names) for path in (folder / name).glob("[!.]*.png"))
    return [(f"{names[label]}/{file}", label) for file, label in sorted(found)]


def write_card(folder: Path, release: Json, count: int, is_packed: bool, custodian: Custodian) -> None:
    make_card(folder, custodian)


def describe_set(folder: Path) -> Json:
    """An image set's `release`, `count` and `size`, and in newer sets its `proportions` and `class_counts`."""
    if (folder / FOLDERS).exists():
        about = read_json(folder / FOLDERS, "synthetic folders", ["release", "count"])
    else:
        manifest = open_shards(folder).manifest
        about = manifest.extra | {"count": manifest.count}
    return {"size": about["release"]["size"]} | about


def make_card(folder: Path, custodian: Custodian) -> None:
    """For a finished set of tars, or of class folders. It may be written again."""
    about = describe_set(folder)
    release = about["release"]
    classes = release["classes"]
    layout, loading = (_folders if (folder / FOLDERS).exists() else _tars)(folder, classes)
    head = {
        "pretty_name": "Differentially private synthetic images",
        **_licence(custodian.licence),
        "task_categories": ["image-classification"],
        "tags": ["synthetic", "differential-privacy"],
        **layout,
    }
    if conditions := ", ".join(f"`{name}`" for name in class_columns(classes) if name != "label"):
        loading += f" Each class stands for one combination with {conditions}, which have columns of their own."
    text = f"""---
{yaml.safe_dump(head, sort_keys=False)}---

# Differentially private synthetic images

{custodian.introduction()}These {about["count"]:,} images of {about["size"]} px were made with vpntk
from one noisy release of private images, which are not here. The guarantee is ε = {release["epsilon"]:g} at
δ = {release["delta"]:g} for each {release["unit"]}. `PRIVACY.md` says what that means, and what it leaves out.

## Loading it

```python
from datasets import load_dataset

data = load_dataset("path/to/this/folder", split="train")
```

{loading}
{_SQUARES[release.get("reading", {}).get("fit", "crop")]}

Give the folder itself, as above. With a loader's name and `data_dir`, `datasets` skips this card: it then takes other
files for samples, and a class such as `train` for a split.

{_class_table(about)}{LIMITS}
{custodian.terms()}"""
    write_bytes(folder / CARD, text.encode())


def _class_table(about: Json) -> str:
    if "class_counts" not in about:
        return ""
    rows = ""
    classes = about["release"]["classes"]
    for name, count, share in zip(classes, about["class_counts"], about["proportions"], strict=True):
        rows += f"| {as_markdown(' '.join(name.split()))} | {count:,} | {count / about['count']:.1%} | {share:.1%} |\n"
    return f"""## Classes

A rare class may have a larger share here than in the real data, so that it can be learnt. A model that is trained here
then takes it to be that common. The real proportions are estimates, from noisy counts.

| class | samples | share of this set | proportion in the real data |
|---|---|---|---|
{rows}
"""


def _licence(text: str | None) -> Json:
    name = re.sub(r"[^a-z0-9.]+", "-", (text or "unknown").lower()).strip("-")
    if name in _LICENCES:
        return {"license": name}
    return {"license": "other", "license_name": name or "custom"}


def _tars(folder: Path, classes: Sequence[str]) -> tuple[Json, str]:
    """A column is named after its files' extension."""
    texts = [*tar_members(classes)[0], "__key__", "__url__"]
    features = [{"name": "png", "dtype": "image"}, _class_label("cls", classes), *map(_text, texts)]
    config = _config("shard-*.tar", open_shards(folder).manifest.fingerprint)
    layout = {"configs": [config], "dataset_info": {"features": features}}
    return layout, 'The image is `png`, and its class is `cls`. `data.features["cls"].names` names the classes.'


def _folders(folder: Path, classes: Sequence[str]) -> tuple[Json, str]:
    """A table names each image's class, since a folder's name may be percent-encoded and holds no columns."""
    columns = {name + "_" * bool(_RESERVED.fullmatch(name)): row for name, row in class_columns(classes).items()}
    labels = columns.pop("label", list(classes))
    texts = columns | {"class": list(classes)} if columns else {}
    content = hashlib.sha256()

    def line(file: str, label: int) -> bytes:
        row = {"file_name": file, "label": labels[label]} | {name: values[label] for name, values in texts.items()}
        text = json.dumps(row).encode() + b"\n"
        content.update(text + (folder / file).read_bytes())
        return text

    write_bytes(folder / METADATA, starmap(line, rows_in_folders(folder, classes)))
    names = list(dict.fromkeys(labels))
    features = [{"name": "image", "dtype": "image"}, _class_label("label", names), *map(_text, texts)]
    layout = {"configs": [_config(["*/*.png", METADATA], content.hexdigest()) | {"features": features}]}
    return layout, (
        'The columns are `image` and `label`, and `data.features["label"].names` names the labels. '
        "torchvision's `ImageFolder` reads this folder too."
    )


def _config(files: str | list[str], checksum: str) -> Json:
    """`datasets` knows a cached set by its folder's name and this head, and never looks at its files again."""
    return {
        "config_name": "default",
        "description": f"The set with the checksum {checksum}",
        "data_files": [{"split": "train", "path": files}],
    }


def _class_label(name: str, classes: Sequence[str]) -> Json:
    return {"name": name, "dtype": {"class_label": {"names": {str(n): text for n, text in enumerate(classes)}}}}


def _text(name: str) -> Json:
    return {"name": name, "dtype": "string"}
