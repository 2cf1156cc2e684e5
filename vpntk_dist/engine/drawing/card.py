"""A synthetic image set's `README.md`: a data set card for the Hugging Face hub, whose head tells `load_dataset` how to
read the set. It is made from the set's own files and the custodian's words.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from vpntk_dist.common.storage import Json, write_bytes
from vpntk_shards import class_columns, folder_name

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
_MARKDOWN = re.compile(r"[\\`*\[\]<>&|~#$]|(?<![^\W_])_|_(?![^\W_])")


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
    """For a finished set of tars, or of class folders. It may be written again."""
    classes = release["classes"]
    columns = class_columns(classes)
    layout, loading = _tars(classes) if is_packed else _folders(folder, classes)
    head = {
        "pretty_name": "Differentially private synthetic images",
        **_licence(custodian.licence),
        "task_categories": ["image-classification"],
        "tags": ["synthetic", "differential-privacy"],
        **layout,
    }
    if conditions := ", ".join(f"`{name}`" for name in columns if name != "label"):
        loading += f" Each class stands for one combination with {conditions}, which have columns of their own."
    if release.get("reading", {}).get("fit") == "pad":
        loading += " The real images were padded with black to a square, so pad yours too."
    text = f"""---
{yaml.safe_dump(head, sort_keys=False)}---

# Differentially private synthetic images

{custodian.introduction()}These {count:,} images of {release["size"]} px were made with vpntk from one noisy release of
private images, which are not here. The guarantee is ε = {release["epsilon"]:g} at δ = {release["delta"]:g} for each
{release["unit"]}. `PRIVACY.md` says what that means, and what it leaves out.

## Loading it

```python
from datasets import load_dataset

data = load_dataset("path/to/this/folder", split="train")
```

{loading}
Images of one class may follow each other, so shuffle them for training.

{LIMITS}
{custodian.terms()}"""
    write_bytes(folder / CARD, text.encode())


def _licence(text: str | None) -> Json:
    name = re.sub(r"[^a-z0-9.]+", "-", (text or "unknown").lower()).strip("-")
    if name in _LICENCES:
        return {"license": name}
    return {"license": "other", "license_name": name or "custom"}


def _tars(classes: Sequence[str]) -> tuple[Json, str]:
    """A column is named after its files' extension."""
    texts = [*tar_members(classes)[0], "__key__", "__url__"]
    features = [{"name": "png", "dtype": "image"}, _class_label("cls", classes), *map(_text, texts)]
    layout = {"configs": [_config("shard-*.tar")], "dataset_info": {"features": features}}
    return layout, 'The image is `png`, and its class is `cls`. `data.features["cls"].names` names the classes.'


def _folders(folder: Path, classes: Sequence[str]) -> tuple[Json, str]:
    """A table names each image's class, since a folder's name may be percent-encoded and holds no columns."""
    columns = {name + "_" * bool(_RESERVED.fullmatch(name)): row for name, row in class_columns(classes).items()}
    labels = columns.pop("label", list(classes))
    texts = columns | {"class": list(classes)} if columns else {}

    def lines() -> Iterator[bytes]:
        for number, name in enumerate(map(folder_name, classes)):
            row = {"label": labels[number]} | {column: values[number] for column, values in texts.items()}
            for file in sorted(os.listdir(folder / name)):  # noqa: PTH208
                yield json.dumps({"file_name": f"{name}/{file}", **row}).encode() + b"\n"

    write_bytes(folder / METADATA, lines())
    names = list(dict.fromkeys(labels))
    features = [{"name": "image", "dtype": "image"}, _class_label("label", names), *map(_text, texts)]
    layout = {"configs": [_config(["*/*.png", METADATA]) | {"features": features}]}
    return layout, (
        'The columns are `image` and `label`, and `data.features["label"].names` names the labels. '
        "torchvision's `ImageFolder` reads this folder too."
    )


def _config(files: str | list[str]) -> Json:
    return {"config_name": "default", "data_files": [{"split": "train", "path": files}]}


def _class_label(name: str, classes: Sequence[str]) -> Json:
    return {"name": name, "dtype": {"class_label": {"names": {str(n): text for n, text in enumerate(classes)}}}}


def _text(name: str) -> Json:
    return {"name": name, "dtype": "string"}
