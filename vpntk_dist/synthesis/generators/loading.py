"""From a generator's name to the generator."""

from pathlib import Path

import torch

from vpntk_dist.common.errors import UserError

from .base import Generator
from .custom import load_custom
from .diffusion import load_diffusers
from .folder import FolderGenerator
from .icgan import load_icgan
from .procedural import ProceduralGenerator

_KINDS = ("folder", "icgan", "diffusers")
_CHOICES = "procedural, folder:PATH, icgan:PATH, diffusers:NAME_OR_PATH, or module:factory for your own"


def load_generator(name: str, device: torch.device, size: int) -> Generator:
    """Load the frozen generator called `name` onto `device`.

    `name` is `procedural`, `folder:PATH` (or just an existing folder), `icgan:PATH`, `diffusers:NAME_OR_PATH` or
    `module:factory`. `size` is the side to which the caller will resize; a generator may return another side.
    """
    kind, _, target = name.partition(":")
    if name == "procedural":
        return ProceduralGenerator(device, size)
    if kind == "folder" and target:
        return FolderGenerator(Path(target).expanduser(), device, size)
    if kind == "icgan" and target:
        return load_icgan(target, device)
    if kind == "diffusers" and target:
        return load_diffusers(target, device)
    if name and Path(name).expanduser().is_dir():
        return FolderGenerator(Path(name).expanduser(), device, size)
    if kind in _KINDS:
        raise UserError(f"The generator {name!r} needs a path or a name after '{kind}:'. Use {_CHOICES}.")
    if all(part.isidentifier() for part in [*kind.split("."), *target.split(".")]):
        return load_custom(name, device, size)
    raise UserError(f"Unknown generator {name!r}, and there is no such folder. Use {_CHOICES}.")
