"""The README of a public folder, for whoever receives it. It tells nothing that is not in that folder."""

import inspect
from pathlib import Path

from vpntk_dist.commands.evaluate_settings import EvaluateOptions
from vpntk_dist.commands.exporting.usage import usage
from vpntk_dist.common.storage import Json, read_json, write_bytes
from vpntk_dist.engine.drawing.card import LIMITS, Custodian
from vpntk_dist.engine.weights import LOCAL
from vpntk_dist.evaluation import finetune
from vpntk_dist.evaluation.pretrained import find_judge
from vpntk_dist.evaluation.report import SCORED, TEST_COUNTS, read_test_counts
from vpntk_dist.privacy.statement import stated_guarantee
from vpntk_dist.release.release import parse_description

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

paths = sorted(Path("synthetic").glob("*/*.png"), key=lambda path: path.name)
samples = [(Image.open(path).copy(), unquote(path.parent.name)) for path in paths]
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
SCRIPT = "finetune.py"
_TRAINING = f"""\
## Training on it

`{SCRIPT}` fine-tunes a pretrained network on the set, and needs only `pip install timm`.

```sh
python {SCRIPT} synthetic --out tuned --test REAL
```

`REAL` has a folder of your own real images for each class, and may be left out. `--model` takes any timm model.
"""


def write_run_readme(public: Path, custodian: Custodian, judging: EvaluateOptions) -> None:
    """`judging` are the options of the run's `finetune` judge, which become the defaults of the script."""
    release = read_json(public / "release" / "release.json", "release")
    guarantee = stated_guarantee(release, public / "release")
    kind = next(file for file in _LOADING if (public / "synthetic" / file).exists())
    sections = [f"## Loading it\n\n{_LOADING[kind]}\n"]
    files = {"synthetic/": "the samples to train on", "report.html": "a look at them"}
    if kind != "features.json":
        sections.append(_WITH_DATASETS)
    if kind != "features.json" and len(release["classes"]) > 1:
        _write_script(public, release, judging)
        files[SCRIPT] = "trains a network on them"
        sections.append(_TRAINING)
    if (public / "classifier").exists():
        files["classifier/"] = "a finished classifier, which often beats one that is trained on the samples"
        sections.append(f"## Running the classifier\n\n{usage(public / 'classifier', 'classifier')}")
    files["model/"] = "draws more samples"
    files["release/"] = "the noisy sums that all the rest was made from; `vpntk fit` and `vpntk predict` take it"
    if (public / TEST_COUNTS).exists():
        files[TEST_COUNTS] = "noisy counts of right and wrong labels on real test images"
    sections += [_drawing_more(release), _fitness(public), LIMITS, custodian.terms()]
    rows = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in files.items())
    body = "\n".join(sections)
    text = f"""# Differentially private synthetic data

{custodian.introduction()}This was made with vpntk from private labelled images, which are not here. The guarantee is
ε = {guarantee.epsilon:g} at δ = {guarantee.delta:g} for each {guarantee.unit}.
`release/PRIVACY.md` says what that means, and what it leaves out.

| | |
|---|---|
{rows}
Nothing that you do with these files weakens the guarantee. The code below runs in this folder.
Only drawing more samples needs vpntk.

{body}"""
    write_bytes(public / "README.md", text.encode())


def _write_script(public: Path, release: Json, judging: EvaluateOptions) -> None:
    """A local model's folder is not named, since the recipient lacks it."""
    seen = parse_description(release, public)[0].extractors
    weights = find_judge(judging.extractor, seen) if judging.extractor or seen else None
    model = weights.name if weights and weights.name != LOCAL else finetune.MODEL
    script = inspect.getsource(finetune)
    script = script.replace(f'MODEL = "{finetune.MODEL}"', f'MODEL = "{model}"', 1)
    script = script.replace(f"SEED = {finetune.SEED}", f"SEED = {judging.seed}", 1)
    write_bytes(public / SCRIPT, script.encode())


def _drawing_more(release: Json) -> str:
    return f"""## Drawing more

```sh
vpntk sample model --out more --count 1000 --seed {release["seed"] + 1}
```

Each seed gives other samples. `--balanced` gives every class as many, and `--classes A,B` draws only those classes.
"""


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
"""
