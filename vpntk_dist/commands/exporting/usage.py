"""Markdown that shows how to run an exported classifier without vpntk."""

from pathlib import Path

from vpntk_dist.common.storage import read_json
from vpntk_dist.release.recipe import BILINEAR

DESCRIPTION = "classifier.json"
#: The side of the square that an image is cut or padded to, by `--fit`.
_SIDE = {
    "auto": "min(image.size) if 5 * min(image.size) >= 4 * max(image.size) else max(image.size)",
    "crop": "min(image.size)",
    "pad": "max(image.size)",
}
#: By library: how the classifier is loaded, and how it is given a list of prepared images.
_LOADING = {
    "torch": """\
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

program = torch.export.load("{folder}/classifier.pt2").module()
classifier = torch.fx.GraphModule(program, program.graph).eval()  # An ordinary module: .to("cuda") works too.
class_names = json.loads(Path("{folder}/classifier.json").read_bytes())["classes"]


def logits(squares):
    return classifier(torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 255)""",
    "timm": """\
import timm
import torch
from PIL import Image, ImageOps

classifier = timm.create_model("local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(classifier))
class_names = classifier.pretrained_cfg["label_names"]


def logits(squares):
    return classifier(torch.stack([transform(square) for square in squares]))""",
    "transformers": """\
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

classifier = AutoModelForImageClassification.from_pretrained("{folder}")
processor = AutoImageProcessor.from_pretrained("{folder}")
class_names = classifier.config.id2label


def logits(squares):
    return classifier(**processor(squares, return_tensors="pt")).logits""",
}
_USAGE = """\
```python
{loading}


def prepared(image):
    image = ImageOps.exif_transpose(image).convert("{mode}")
    side = {side}  # A crop past the edge is black.
    left = int((image.width - side) / 2)
    top = int((image.height - side) / 2)
    square = image.crop((left, top, left + side, top + side))
    resampling = Image.Resampling.{enlarging} if side < {size} else Image.Resampling.BILINEAR
    return square.resize(({size}, {size}), resampling).convert("RGB")


def classify(images):
    with torch.no_grad():
        probabilities = logits([prepared(image) for image in images]).softmax(1)
    return [class_names[index] for index in probabilities.argmax(1).tolist()]


print(classify([Image.new("RGB", (80, 60), "grey")]))  # Put Image.open(…) of your own images here.
```

`prepared` shows it an image as the private ones were shown: as a square of {size} px.
{notes}
"""


def usage(export: Path, folder: str = ".") -> str:
    """`folder` is the way to `export` from where the code runs."""
    about = read_json(export / DESCRIPTION, "classifier", ["release", "size"])
    release = about["release"]
    reading = release.get("reading", {})
    notes = ["Deep images must first be brought to 8 bits."]
    if reading.get("range"):
        low, high = reading["range"]
        notes = [f"In deep images, map the values from {low:g} to {high:g} onto 8 bits first."]
    if reading.get("bands"):
        notes.append(f"Of multi-band images, it learnt the bands {', '.join(map(str, reading['bands']))}.")
    if about.get("balanced"):
        notes.append("It takes the classes to be equally common.")
    if release.get("extractor"):
        notes.append("It may hold the weights of the release's pretrained extractor, whose licence then applies.")
    return _USAGE.format(
        loading=_LOADING[about.get("library", "torch")].format(folder=folder),
        mode="L" if reading.get("grey") else "RGB",
        side=_SIDE[reading.get("fit", "crop")],
        size=about["size"],
        enlarging=(release.get("extractor") or {}).get("enlarging", BILINEAR).upper(),
        notes="\n".join(notes),
    )
