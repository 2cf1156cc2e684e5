"""Packages in which each module is one choice, so that a new view, preset or prompt is one new file."""

import importlib
import pkgutil
from typing import Any

from vpntk_dist.common.errors import require_choice


def choices(package: str) -> list[str]:
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [module.name.replace("_", "-") for module in modules if not module.name.startswith("_")]


def load(package: str, name: str, what: str) -> Any:
    """The `PLUGIN` of the module called `name`. Names come from files too, so nothing outside the package opens."""
    require_choice(what, name, choices(package))
    return importlib.import_module(f"{package}.{name.replace('-', '_')}").PLUGIN
