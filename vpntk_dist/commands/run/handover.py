"""The README of a public folder, for whoever receives it. It is written from that folder's files alone."""

from pathlib import Path

from vpntk_dist.commands.export import usage
from vpntk_dist.common.storage import Json, read_json, write_bytes
from vpntk_dist.engine.drawing.card import LIMITS, Custodian
from vpntk_dist.evaluation.report import SCORED, TEST_COUNTS, read_test_counts
from vpntk_dist.privacy.calibration import Guarantee, epsilon_for
from vpntk_dist.privacy.statement import stated_guarantee

_LOADING = {
    "manifest.json": """\
`synthetic/` holds tars of `KEY.png` and `KEY.cls`, in the WebDataset convention. `manifest.json` names the classes.

```python
import io, json, tarfile
from pathlib import Path
from PIL import Image

classes = json.loads(Path("synthetic/manifest.json").read_bytes())["classes"]
samples = []
for path in sorted(Path("synthetic").glob("*.tar")):
    with tarfile.open(path) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    for key in sorted(name[:-4] for name in files if name.endswith(".png")):
        samples.append((Image.open(io.BytesIO(files[key + ".png"])), classes[int(files[key + ".cls"])]))
```""",
    "folders.json": """\
`synthetic/` holds a folder of PNGs for each class. Characters that a path cannot hold are percent-encoded.

```python
from pathlib import Path
from urllib.parse import unquote
from PIL import Image

samples = [(Image.open(path).copy(), unquote(path.parent.name)) for path in sorted(Path("synthetic").glob("*/*.png"))]
```""",
    "features.json": """\
`synthetic/` holds feature vectors. Its own README shows how to take a real image into their space.

```python
from safetensors.numpy import load_file

tensors = load_file("synthetic/features.safetensors")
samples = list(zip(tensors["features"], tensors["labels"]))
```""",
}
_WITH_DATASETS = """\
Hugging Face's `datasets` reads it too. `synthetic/README.md` names the columns.

```python
from datasets import load_dataset

data = load_dataset("synthetic", split="train")
```
"""
_TRAINING = """\
A few lines to start from. A pretrained network, fine-tuned, usually does better.

```python
import numpy as np
import torch
from torch import nn

names = sorted({name for _, name in samples})
pixels = torch.from_numpy(np.stack([image.convert("RGB").resize((32, 32)) for image, _ in samples]))
inputs = pixels.permute(0, 3, 1, 2) / 255
targets = torch.tensor([names.index(name) for _, name in samples])
network = nn.Sequential(
    *(nn.Conv2d(3, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
    *(nn.Conv2d(32, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(64 * 7 * 7, len(names))),
)
optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3)
for rows in torch.randint(len(inputs), (150, min(64, len(inputs)))):
    optimizer.zero_grad()
    nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
    optimizer.step()
network.eval()
```
"""


def write_run_readme(public: Path, custodian: Custodian) -> None:
    release = read_json(public / "release" / "release.json", "release")
    guarantee = stated_guarantee(release, public / "release")
    kind = next(file for file in _LOADING if (public / "synthetic" / file).exists())
    sections = [f"## Loading it\n\n{_LOADING[kind]}\n"]
    if kind != "features.json":
        sections.append(_WITH_DATASETS)
    if kind != "features.json" and len(release["classes"]) > 1:
        sections.append(f"## Training on it\n\n{_TRAINING}")
    files = {"synthetic/": "the samples to train on", "report.html": "a look at them"}
    if (public / "classifier").exists():
        files["classifier/"] = "a finished classifier, which often beats one that is trained on the samples"
        sections.append(f"## Running the classifier\n\n{usage(release, 'classifier/')}")
    files["model/"] = "draws more: `vpntk sample model --out more --count 1000`"
    files["release/"] = "the noisy sums that all the rest was made from; `vpntk fit` and `vpntk predict` take it"
    if (public / TEST_COUNTS).exists():
        files[TEST_COUNTS] = "noisy counts of right and wrong labels on real test images"
    sections += [_fitness(public), LIMITS, custodian.terms()]
    rows = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in files.items())
    body = "\n".join(sections)
    text = f"""# Differentially private synthetic data

{custodian.introduction()}This was made with vpntk from private labelled images, which are not here. The guarantee is
ε = {guarantee.epsilon:g} at δ = {guarantee.delta:g} for each {guarantee.unit}.
`release/PRIVACY.md` says what that means, and what it leaves out.

| | |
|---|---|
{rows}
Nothing that you do with these files weakens the guarantee. The code below runs in this folder, and needs no vpntk.

{body}"""
    write_bytes(public / "README.md", text.encode())


def _fitness(public: Path) -> str:
    if not (public / TEST_COUNTS).exists():
        return (
            "## How good it is\n\nNo score on real test images was published. Any recall in `report.html` is from the "
            "training images, and may be\nmuch higher than on new ones.\n"
        )
    counts = read_test_counts(public / TEST_COUNTS)
    rows = ""
    for name, found in counts["scores"].items():
        low, high = found["intervals"]["accuracy"]
        rows += f"| {SCORED[name]} | {found['accuracy']:.0%} | {low:.0%} to {high:.0%} |\n"
    return f"""## How good it is

| on real test images | accuracy | 95% interval |
|---|---|---|
{rows}
`report.html` has each class's recall. These figures come from noisy counts, with a guarantee of their own:
ε = {counts["epsilon"]:g} at δ = {counts["delta"]:g} for each {counts["unit"]} of the test set.
Whoever is in both sets bears both costs.
"""


def write_sweep_readme(public: Path) -> Json:
    """State what all the releases in a folder cost together, and return it."""
    guarantees = {folder.name: _guarantee(folder) for folder in sorted(public.glob("release-*"))}
    total = total_of(list(guarantees.values()))
    rows = "".join(
        f"| `{name}` | {g.epsilon:g} | {g.delta:g} | {g.unit} | {g.adjacency} |\n" for name, g in guarantees.items()
    )
    text = f"""# Differentially private releases from a sweep

These releases may all come from the same private images, so their costs add up.
**Together, the {len(guarantees)} here amount to ε = {total["epsilon"]:.4g} at δ = {total["delta"]:g}.**
Each one's `PRIVACY.md` states its own part.

| release | ε | δ | unit | adjacency |
|---|---|---|---|---|
{rows}
The models were fitted to these releases, and cost nothing more.
`vpntk sample MODEL --out DIR --count N` draws from one.

{LIMITS}"""
    write_bytes(public / "README.md", text.encode())
    return total


def total_of(guarantees: list[Guarantee]) -> Json:
    """The ε of several Gaussian releases together, at the least δ among them."""
    delta = min((guarantee.delta for guarantee in guarantees), default=Guarantee.delta)
    precision = sum(guarantee.sigma**-2 for guarantee in guarantees)
    return {"epsilon": epsilon_for(precision**-0.5, delta) if guarantees else 0.0, "delta": delta}


def _guarantee(release: Path) -> Guarantee:
    return stated_guarantee(read_json(release / "release.json", "release"), release)
