"""The README of a public folder, for whoever receives it. It is written from that folder's files alone."""

from pathlib import Path

from vpntk_dist.common.storage import Json, read_json, write_bytes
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
_LIMITS = """\
## What it is not fit for

- **Decisions about a patient or any other person.** Test whatever you train here on real data before you rely on it.
- **Looking.** A picture that looks like a scan is not anatomy. What seems to be an organ or a lesion was never
  observed, so do not read a diagnosis from it, or teach people with it.
- **Rare findings and fine detail.** The noise hides what only a few images show, on purpose.
- **Counting.** The classes' proportions are noisy, and the number of samples says nothing of the number of real images.
- **Ground truth.** The samples are model-labelled, and none of them is a record of a real case.
"""


def write_run_readme(public: Path) -> None:
    guarantee = _guarantee(public / "release")
    loading = next(text for file, text in _LOADING.items() if (public / "synthetic" / file).exists())
    text = f"""# Differentially private synthetic data

This was made with vpntk from private labelled images, which are not here. The guarantee is ε = {guarantee.epsilon:g} at
δ = {guarantee.delta:g} for each {guarantee.unit}. `release/PRIVACY.md` says what that means, and what it leaves out.

| | |
|---|---|
| `synthetic/` | the samples to train on |
| `report.html` | a look at them |
| `model/` | draws more: `vpntk sample model --out more --count 50000` |
| `release/` | the noisy sums that all the rest was made from; `vpntk fit` and `vpntk predict` take it |

Nothing that you do with these files weakens the guarantee.

## Loading it

{loading}

{_LIMITS}"""
    write_bytes(public / "README.md", text.encode())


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

{_LIMITS}"""
    write_bytes(public / "README.md", text.encode())
    return total


def total_of(guarantees: list[Guarantee]) -> Json:
    """The ε of several Gaussian releases together, at the least δ among them."""
    delta = min((guarantee.delta for guarantee in guarantees), default=Guarantee.delta)
    precision = sum(guarantee.sigma**-2 for guarantee in guarantees)
    return {"epsilon": epsilon_for(precision**-0.5, delta) if guarantees else 0.0, "delta": delta}


def _guarantee(release: Path) -> Guarantee:
    return stated_guarantee(read_json(release / "release.json", "release"), release)
