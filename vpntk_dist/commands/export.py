"""`export`: the classifier as a `torch.export` program, which needs PyTorch alone."""

import warnings
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.commands import command
from vpntk_dist.commands.predict_settings import ExportResult, ExportSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, new_folder, require_new, write_bytes, write_json
from vpntk_dist.privacy.statement import write_statement
from vpntk_dist.release.release import Release

PROGRAM = "classifier.pt2"
DESCRIPTION = "classifier.json"
#: The side of the square that an image is cut or padded to, by `--fit`.
_SIDE = {
    "auto": "min(image.size) if 5 * min(image.size) >= 4 * max(image.size) else max(image.size)",
    "crop": "min(image.size)  # The central square.",
    "pad": "max(image.size)  # Padded with black.",
}
_USAGE = """\
```python
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

program = torch.export.load("{folder}{program}").module()
classifier = torch.fx.GraphModule(program, program.graph).eval()  # An ordinary module: .to("cuda") works too.
class_names = json.loads(Path("{folder}{description}").read_bytes())["classes"]


def prepared(image):
    image = ImageOps.exif_transpose(image).convert("RGB")
    side = {side}
    left = int((image.width - side) / 2)
    top = int((image.height - side) / 2)
    square = image.crop((left, top, left + side, top + side)).resize(({size}, {size}), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(square)).permute(2, 0, 1) / 255


def classify(images):
    with torch.no_grad():
        probabilities = classifier(torch.stack([prepared(image) for image in images])).softmax(1)
    return [class_names[index] for index in probabilities.argmax(1)]


print(classify([Image.new("RGB", (80, 60), "grey")]))  # Put Image.open(…) of your own images here.
```

It takes float32 images `[n, 3, {size}, {size}]`, RGB in [0, 1], and gives logits. {notes}
"""


class _Standalone(nn.Module):
    """A classifier whose extractor is part of its weights."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.extractor = classifier.extractor if classifier.shape.extractor else None
        for tensor in chain(self.parameters(), self.buffers()):  # The archive expects whole tensors in the usual order.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(images)


@command(ExportSettings)
def export(settings: ExportSettings) -> ExportResult:
    """Write a release's classifier, with any extractor that it reads, as a program from images to logits."""
    out = Path(settings.out)
    require_new(out)
    release = Release.load(settings.release)
    classifier = Classifier.from_release(release, settings.extractor, settings.balanced)
    size = release.recipe.size
    program = _traced(_Standalone(classifier).eval(), size)
    description = release.describe()
    about = {"classes": list(release.classes), "size": size, "balanced": settings.balanced, "release": description}
    readme = (
        f"# A differentially private classifier\n\n{usage(description)}\n"
        f"It was written by PyTorch {torch.__version__}. `PRIVACY.md` states the guarantee.\n"
    )
    with new_folder(out) as folder:
        torch.export.save(program, folder / PROGRAM)
        write_json(folder / DESCRIPTION, "classifier", about, covers=[PROGRAM])
        write_bytes(folder / "README.md", readme.encode())
        write_statement(folder, description, "model")
    return ExportResult(classifier=str(out / PROGRAM), classes=list(release.classes), size=size)


def usage(release: Json, folder: str = "") -> str:
    """Markdown that shows how to run this release's export. `folder` leads to it, and ends with a slash."""
    reading = release.get("reading", {})
    notes = ["Deep images must first be brought to 8 bits."]
    if reading.get("range"):
        low, high = reading["range"]
        notes = [f"In deep images, map the values from {low:g} to {high:g} onto 8 bits first."]
    if reading.get("bands"):
        notes.append(f"Of multi-band images, it learnt the bands {', '.join(map(str, reading['bands']))}.")
    if release.get("extractor"):
        notes.append("The file may hold the weights of the release's pretrained extractor, whose licence then applies.")
    side = _SIDE[reading.get("fit", "crop")]
    return _USAGE.format(
        folder=folder, program=PROGRAM, description=DESCRIPTION, size=release["size"], side=side, notes="\n".join(notes)
    )


def _traced(module: nn.Module, size: int) -> torch.export.ExportedProgram:
    example = torch.zeros(2, 3, size, size)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"PyTorch cannot export this classifier ({cause}). Use vpntk predict.") from None
    _free_of_device(program.graph)
    program.graph_module.recompile()
    program.example_inputs = None  # They would be stored as a pickle.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's files.
    return program


def _free_of_device(graph: fx.Graph) -> None:
    """Tracing writes the CPU into the graph. Drop its assertions, and move what is made there to the images' device."""
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    images = graph.find_nodes(op="placeholder")[-1]
    for node in list(graph.nodes):
        if not any(isinstance(value, torch.device) for value in (*node.args, *node.kwargs.values())):
            continue
        made = node.meta["val"]
        with graph.inserting_before(node.next):
            like = graph.call_function(aten.new_empty.default, (images, [0]), {"dtype": made.dtype})
            moved = graph.call_function(aten.type_as.default, (node, like))
        like.meta = node.meta | {"val": made.new_empty(0)}
        moved.meta = dict(node.meta)
        for user in set(node.users) - {moved}:
            user.replace_input_with(node, moved)
