"""The images that a chain of steps is given: those to learn from, and those to test on."""

from dataclasses import dataclass
from pathlib import Path

from vpntk_dist.commands.pack_settings import PackOptions
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_shards import declares_classes, is_celeba, open_shards, options_for_test, source_state


@dataclass(frozen=True)
class Inputs:
    source: str | Path
    test: str | Path | None
    test_labels: str | Path | None
    #: The output folder, which is no part of a source that holds it.
    out: Path

    def check(self, steps: Steps) -> None:
        source = self.source
        test = self.test
        packing = steps.pack
        for path in (source, test):
            if path is not None and "://" not in str(path) and not Path(path).exists():
                raise UserError(f"{path} does not exist. Check the path.")
        if test is not None and packing.test_fraction is not None:
            raise UserError("Give either --test or --test-fraction, not both.")
        if self.test_labels is not None and (test is None or is_packed(test)):
            raise UserError("--test-labels is for a --test that is not packed yet. Leave it out.")
        if is_packed(source):
            for name, setting in packing.settings().items():
                if name != "ledger" and getattr(packing, name) != setting.default:
                    raise UserError(f"{source} is already packed, so {setting.flag} has no effect. Leave it out.")
        elif not (
            declares_classes(packing.keywords())
            or steps.embed.classes_are_public
            or (is_celeba(source) and packing.task is None)  # `pack` asks for the task.
        ):
            values = " and the values of each --by, as in --by site=A,B" if packing.by else ""
            raise UserError(
                f"A release publishes the class names. Declare them with --classes{values}, "
                "or confirm those in the data with --classes-are-public."
            )

    def private(self) -> list[str | Path]:
        return [path for path in (self.source, self.test) if path is not None and "://" not in str(path)]

    def state(self, images: str | Path, options: PackOptions) -> str:
        """A digest that changes when the images, their labels or their persons do."""
        made = [
            self.out / side
            for side in ("private", "public")
            if not Path(images).resolve().is_relative_to(self.out.resolve())
        ]
        return source_state(images, options.keywords(), ignore=made)

    def find_test(self, shards: str | Path, packing: PackOptions) -> tuple[str | Path, PackOptions] | None:
        """Where the test images are, if there are any, and how to pack them into the training set's classes."""
        source = self.source
        test = self.test
        images = source if test is None else test
        if is_packed(images):
            return None if test is None else (test, PackOptions())
        manifest = open_shards(shards).manifest
        given = packing.keywords() | vars(manifest.reading)
        found = options_for_test(source, test, self.test_labels, given, manifest.classes)
        return None if found is None else (images, PackOptions(**found))


def is_packed(source: str | Path) -> bool:
    return "://" in str(source) or (Path(source) / "manifest.json").is_file()


def absolute(path: str | Path) -> str:
    return str(path) if "://" in str(path) else str(Path(path).expanduser().resolve())
