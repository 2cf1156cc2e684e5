"""A synthetic set of feature vectors, and how to take a real image into their space."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, sync, write_bytes, write_json
from vpntk_dist.common.tensors import read_tensors
from vpntk_dist.engine.extractors import Extractor, TimmExtractor
from vpntk_dist.release.release import parse_description

DESCRIPTION = "features.json"
TENSORS = "features.safetensors"
LABEL_BYTES = 8
NUMBER_BYTES = 4
#: A safetensors file starts with the length of its header, which is padded to a multiple of this too.
_LENGTH_BYTES = 8
MAPPING = (
    "preprocess as the release says, resize likewise to extractor.side, subtract extractor.mean and divide by "
    "extractor.std, take the extractor's pooled features, normalise, subtract centre, normalise"
)
_README = """# Synthetic feature vectors

`features.safetensors` holds `features` and `labels`. A classifier that is trained on them applies to real images that
were taken into the same space. This function does that, and needs no vpntk. If `features.json` names the extractor as
`local`, pass the folder of its weights, whose SHA-256 is given there.

```python
import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps


def features_of(paths, description="features.json", weights=None):
    with open(description, encoding="utf-8") as file:
        about = json.load(file)
    release, extractor = about["release"], about["extractor"]

    def resized(x, side):
        mode = release["extractor"].get("enlarging", "bilinear") if x.shape[-1] < side else "bilinear"
        return F.interpolate(x, (side, side), mode=mode, antialias=True).clamp(0, 1)

    def pixels(path):
        image = ImageOps.exif_transpose(Image.open(path))
        fit = release.get("reading", {}).get("fit", "crop")
        is_padded = fit == "pad" or (fit == "auto" and 5 * min(image.size) < 4 * max(image.size))
        side = max(image.size) if is_padded else min(image.size)
        left, top = int((image.width - side) / 2), int((image.height - side) / 2)
        image = image.convert("RGB").crop((left, top, left + side, top + side))
        if side > release["size"]:
            image = image.resize((release["size"],) * 2, Image.Resampling.BILINEAR)
        x = resized(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255, release["size"])
        return x.mean(1, keepdim=True).expand(-1, 3, -1, -1) if release.get("channels") == 1 else x

    x = resized(torch.cat([pixels(path) for path in paths]), extractor["side"])
    x = (x - torch.tensor(extractor["mean"]).view(-1, 1, 1)) / torch.tensor(extractor["std"]).view(-1, 1, 1)
    with torch.no_grad():
{pooling}
    return F.normalize(F.normalize(pooled, dim=1) - torch.tensor(about["centre"]), dim=1)
```
"""
_POOLING = {
    "timm": """\
        import timm

        name = f"local-dir:{weights}" if weights else f"hf-hub:{extractor['name']}"
        pooled = timm.create_model(name, pretrained=True, num_classes=0).eval()(x)""",
    "transformers": """\
        import inspect

        import transformers

        model = transformers.AutoModel.from_pretrained(weights or extractor["name"], dtype=torch.float32).eval()
        model.config.mask_ratio = 0.0
        model = getattr(model, "vision_model", model)
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        last = model(pixel_values=x, **{"interpolate_pos_encoding": True} if resizes else {}).last_hidden_state
        if last.ndim == 4:
            pooled = last.mean((2, 3))
        else:  # The class token, or the mean where all tokens lie on the grid.
            pooled = last.mean(1) if int(last.shape[1] ** 0.5) ** 2 == last.shape[1] else last[:, 0]""",
}


@dataclass(frozen=True)
class FeatureSet:
    features: Tensor
    labels: Tensor
    centre: Tensor
    #: The release's description, which names the classes, the size and the extractor.
    release: Json

    @staticmethod
    def load(folder: Path) -> "FeatureSet":
        description = read_json(folder / DESCRIPTION, "feature set", ("release", "centre", "count"))
        _, _, classes = parse_description(description["release"], folder)
        tensors = read_tensors(folder / TENSORS)
        centre = torch.tensor(description["centre"])
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        expected = {"features": (description["count"], len(centre)), "labels": (description["count"],)}
        if shapes != expected or not torch.isin(tensors["labels"], torch.arange(len(classes))).all():
            raise UserError(f"The tensors in {folder} do not match its description. Restore it from a copy.")
        return FeatureSet(tensors["features"], tensors["labels"], centre, description["release"])


def describe_extractor(extractor: Extractor, release: Json) -> Json:
    """All that a recipient needs in order to feed it."""
    mean, std = ([round(value, 6) for value in t.flatten().tolist()] for t in (extractor.mean, extractor.std))
    library = "timm" if isinstance(extractor, TimmExtractor) else "transformers"
    return release["extractor"] | {"library": library, "side": extractor.side, "mean": mean, "std": std}


def write_rows(
    folder: Path, count: int, first: int, vectors: Sequence[bytes], labels: Sequence[int]
) -> list[tuple[int, int]]:
    """Put some of a set's `count` rows in their place, and return the start and length of each part that was written.

    The safetensors library would want them all in memory.
    """
    row_bytes = len(vectors[0])
    labels_end = count * LABEL_BYTES
    features_end = labels_end + count * row_bytes
    shape = [count, row_bytes // NUMBER_BYTES]
    layout = {
        "labels": {"dtype": "I64", "shape": [count], "data_offsets": [0, labels_end]},
        "features": {"dtype": "F32", "shape": shape, "data_offsets": [labels_end, features_end]},
    }
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    start = _LENGTH_BYTES + len(header)
    parts = {
        0: len(header).to_bytes(_LENGTH_BYTES, "little") + header,
        start + first * LABEL_BYTES: np.array(labels, "<i8").tobytes(),
        start + labels_end + first * row_bytes: b"".join(vectors),
    }
    path = folder / TENSORS
    path.touch()
    with path.open("r+b") as file:
        for place, data in parts.items():
            file.seek(place)
            file.write(data)
    sync(path)
    return [(place, len(data)) for place, data in parts.items()]


def write_description(folder: Path, count: int, centre: Tensor, origin: Json, extractor: Json | None) -> None:
    """`origin` holds the `release`'s description."""
    description = {"classes": origin["release"]["classes"], "count": count, "mapping": MAPPING, "extractor": extractor}
    write_json(folder / DESCRIPTION, "feature set", description | origin | {"centre": centre.tolist()}, [TENSORS])
    if extractor is not None:
        write_bytes(folder / "README.md", _README.replace("{pooling}", _POOLING[extractor["library"]]).encode())
