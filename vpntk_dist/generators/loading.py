"""From a generator's name to the generator."""

import inspect
import pkgutil
from collections.abc import Sequence
from pathlib import Path

import torch

from vpntk_dist.common.errors import UserError

from .base import Generator, split_options
from .diffusion import CAPTION_NEEDS_TEXT, load_diffusers
from .folder import FolderGenerator
from .icgan import load_icgan
from .procedural import ProceduralGenerator

_KINDS = ("folder", "icgan", "diffusers")
_CHOICES = "procedural, folder:PATH, icgan:PATH, diffusers:NAME_OR_PATH, or module:factory for your own"


def load_generator(
    name: str, device: torch.device, size: int, classes: Sequence[str] = (), caption: str | None = None
) -> Generator:
    """Load the frozen generator called `name` onto `device`.

    `name` is `procedural`, `folder:PATH` (or just an existing folder), `icgan:PATH`, `diffusers:NAME_OR_PATH` or
    `module:factory`. `size` is the side to which the caller will resize; a generator may return another side.
    A text-to-image pipeline is asked for `caption`, with `{class}` replaced by each of the names in `classes`.
    """
    kind, _, target = name.partition(":")
    if caption is not None and kind != "diffusers":
        raise UserError(CAPTION_NEEDS_TEXT)
    if name == "procedural":
        return ProceduralGenerator(device, size)
    if kind == "folder" and target:
        return FolderGenerator(Path(target).expanduser(), device, size)
    if kind == "icgan" and target:
        return load_icgan(target, device)
    if kind == "diffusers" and target:
        return load_diffusers(target, device, size, classes, caption)
    if name and Path(name).expanduser().is_dir():
        return FolderGenerator(Path(name).expanduser(), device, size)
    if kind in _KINDS:
        raise UserError(f"The generator {name!r} needs a path or a name after '{kind}:'. Use {_CHOICES}.")
    if all(part.isidentifier() for part in [*kind.split("."), *target.split(".")]):
        return _load_custom(name, device, size)
    raise UserError(f"Unknown generator {name!r}, and there is no such folder. Use {_CHOICES}.")


def _load_custom(name: str, device: torch.device, size: int) -> Generator:
    """Import the factory and call it as `factory(device, size)`. Errors raised inside it keep their traceback."""
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"Cannot import the generator {name!r} as module:factory: {error}. Check the spelling, and install the "
            "module or put its folder on PYTHONPATH. The built-in prefixes are folder:, icgan: and diffusers:."
        ) from error
    try:
        inspect.signature(factory).bind(device, size)
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot call {name}: {error}. Name a function or class that takes (device, size).") from error
    generator = factory(device, size)
    if not isinstance(generator, Generator):
        raise UserError(
            f"{name} returned {type(generator).__name__}, not a generator. "
            "Return an instance of a subclass of vpntk_dist.generators.Generator."
        )
    return generator


def paths_read(name: str) -> list[Path]:
    """The local folders and files that the generator called `name` reads, as far as its name tells.

    A `module:factory` may read anything, and a model on the Hub was trained on images that cannot be known here.
    """
    kind, _, target = name.partition(":")
    if name in ("", "procedural"):
        return []
    if kind == "icgan" and target:
        path, options = split_options(target, {"instances": ""})
        named = [path, options["instances"]]
    elif kind == "diffusers" and target:
        named = [target.partition("?")[0]]
    else:
        named = [target if kind == "folder" and target else name]
    return [Path(path).expanduser().resolve() for path in named if path and Path(path).expanduser().exists()]


def images_shown(name: str) -> list[Path]:
    """Those of `paths_read` that are no weights: a folder of images, or a file of images' features."""
    kind, _, target = name.partition(":")
    if kind == "icgan" and target:
        instances = split_options(target, {"instances": ""})[1]["instances"]
        return [Path(instances).expanduser().resolve()] if instances else []
    return [] if kind == "diffusers" else [path for path in paths_read(name) if path.is_dir()]


def own_weights(name: str) -> list[str]:
    """The weights or the code that the generator called `name` takes from this machine, and not from the Hub."""
    kind, _, target = name.partition(":")
    if target and kind not in _KINDS and not paths_read(name):
        return [name]  # module:factory
    return [str(path) for path in paths_read(name) if path not in images_shown(name)]
