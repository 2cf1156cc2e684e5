"""`export`: a release's classifier in a form that loads without vpntk."""

from importlib.metadata import version
from pathlib import Path

from vpntk_dist.classifier.linear import LinearClassifier, open_classifier
from vpntk_dist.commands import command
from vpntk_dist.commands.exporting.library import save_model
from vpntk_dist.commands.exporting.program import PROGRAM, save_program
from vpntk_dist.commands.exporting.usage import DESCRIPTION, usage
from vpntk_dist.commands.predict_settings import ExportResult, ExportSettings
from vpntk_dist.common.storage import new_folder, require_new, write_bytes, write_json
from vpntk_dist.engine.weights import find_weights
from vpntk_dist.privacy.statement import write_statement
from vpntk_dist.release.release import Release


@command(ExportSettings)
def export(settings: ExportSettings) -> ExportResult:
    """Write a release's classifier, with any extractor that it reads.

    A linear head makes a folder that timm or transformers loads by path. Any other makes a `torch.export` program.
    """
    out = Path(settings.out)
    require_new(out)
    release = Release.load(settings.release)
    classifier = open_classifier(release, settings.extractor, settings.balanced)
    classes = list(release.classes)
    size = classifier.shape.size
    description = release.describe()
    with new_folder(out) as folder:
        library = None
        if isinstance(classifier, LinearClassifier) and (spec := classifier.shape.extractor):
            weights = find_weights(settings.extractor or spec.name, spec.sha256)
            library = save_model(classifier, weights.folder, classes, folder)
        if library is None:
            save_program(classifier, folder)
        writer = library or "torch"
        about = {"library": writer, "classes": classes, "size": size, "balanced": settings.balanced}
        files = sorted(file.name for file in folder.iterdir())
        write_json(folder / DESCRIPTION, "classifier", about | {"release": description}, covers=files)
        readme = (
            f"# A differentially private classifier\n\n{usage(folder)}\n"
            f"It was written by {writer} {version(writer)}. `PRIVACY.md` states the guarantee.\n"
        )
        write_bytes(folder / "README.md", readme.encode())
        write_statement(folder, description, "model")
    return ExportResult(classifier=str(out if library else out / PROGRAM), classes=classes, size=size)
