"""A user's own generator, named `module:factory`."""

import inspect
import pkgutil

import torch

from vpntk_dist.common.errors import UserError

from .base import Generator


def load_custom(name: str, device: torch.device, size: int) -> Generator:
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
