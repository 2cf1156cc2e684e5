"""`export`: the classifier as a `torch.export` program, which needs PyTorch alone."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from vpntk_dist.commands import command
from vpntk_dist.commands.predict_settings import ExportResult, ExportSettings
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import new_folder, require_new, write_bytes, write_json
from vpntk_dist.methods.classifier.model import Classifier
from vpntk_dist.privacy.statement import write_statement
from vpntk_dist.release.release import Release

PROGRAM, DESCRIPTION = "classifier.pt2", "classifier.json"
_README = """# A differentially private classifier

```python
import json
import torch

classifier = torch.export.load("{program}").module()
classes = json.load(open("{description}", encoding="utf-8"))["classes"]
images = torch.rand(4, 3, {size}, {size})  # Put your own here.
probabilities = classifier(images).softmax(1)
print([classes[index] for index in probabilities.argmax(1)])
```

Images are float32 `[n, 3, {size}, {size}]`, RGB in [0, 1]: the central square, resized with a bilinear filter that is
antialiased when it reduces. For grey images, repeat the channel. It was written by PyTorch {version}.
`PRIVACY.md` states the guarantee.
"""


class _Standalone(nn.Module):
    """A classifier whose extractor is part of its weights."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.teacher, self.extractor = classifier, classifier.extractor if classifier.shape.extractor else None
        for weight in self.parameters():  # The archive expects the usual memory order.
            weight.data = weight.data.contiguous()

    def forward(self, images: Tensor) -> Tensor:
        return self.teacher(images)


@command(ExportSettings)
def export(settings: ExportSettings) -> ExportResult:
    """Write a release's classifier, with any extractor that it reads, as a program from images to logits."""
    out = Path(settings.out)
    require_new(out)
    release = Release.load(settings.release)
    classifier, size = Classifier.from_release(release, settings.extractor, settings.balanced), release.recipe.size
    program = _traced(_Standalone(classifier).eval(), size)
    with new_folder(out) as folder:
        torch.export.save(program, folder / PROGRAM)
        about = {"classes": list(release.classes), "size": size, "balanced": settings.balanced}
        write_json(folder / DESCRIPTION, "classifier", about | {"release": release.describe()}, covers=[PROGRAM])
        readme = _README.format(program=PROGRAM, description=DESCRIPTION, size=size, version=torch.__version__)
        write_bytes(folder / "README.md", readme.encode())
        write_statement(folder, release.describe(), "model")
    return ExportResult(classifier=str(out / PROGRAM), classes=list(release.classes), size=size)


def _traced(module: nn.Module, size: int) -> torch.export.ExportedProgram:
    example = torch.zeros(2, 3, size, size)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"PyTorch cannot export this classifier ({cause}). Use vpntk predict.") from None
    program.example_inputs = None  # They would be stored as a pickle.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's files.
    return program
