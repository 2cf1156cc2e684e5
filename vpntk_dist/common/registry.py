"""The tables through which the engine finds a method's parts by name. `vpntk_dist.methods` fills them.

A method from outside the package is a Python file that adds to them, and that `VPNTK_METHODS` names.
"""

import os
import pkgutil
import sys
from collections.abc import Mapping
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from vpntk_dist.common.errors import UserError, require_choice

#: The environment variable. Its files are separated as in `PATH`.
OUTSIDE = "VPNTK_METHODS"


class Registry:
    """An entry is an object, or its place as `module:name`, which is imported on first use.

    Names come from stored files too, so a name never chooses code that is not in the table.
    """

    def __init__(self, what: str, is_open: bool = True) -> None:
        """`what` is the subject of the message about an unknown name. Outside methods may add to an open table."""
        self.what = what
        self.is_open = is_open
        self.entries: dict[str, Any] = {}
        #: Entries that are no longer offered. They load, since stored files name them.
        self.withdrawn: dict[str, Any] = {}

    def add(self, entries: Mapping[str, Any]) -> None:
        """A name keeps its meaning, since stored files rely on it."""
        if taken := (self.entries | self.withdrawn).keys() & entries.keys():
            raise UserError(f"{self.what} {min(taken)!r} exists already. Give yours another name.")
        self.entries.update(entries)

    def names(self) -> list[str]:
        if self.is_open:
            _import_outside_methods()
        return list(self.entries)

    def load(self, name: str) -> Any:
        if name not in self.withdrawn:
            self.require_offered(name)
        entry = (self.entries | self.withdrawn)[name]
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry

    def require_offered(self, name: str) -> None:
        """For whatever would begin something new under that name."""
        if name in self.withdrawn:
            raise UserError(
                f"{self.what} {name} is no longer offered, though what was begun with it can be finished. "
                f"Choose from: {', '.join(self.names())}."
            )
        require_choice(self.what, name, self.names())


PRESETS = Registry("--preset")
SIGNALS = Registry("A signal's kind")
VIEWS = Registry("A view's kind")
PROMPTS = Registry("--prompt")
RIVALS = Registry("--methods")
#: Functions of a release. What each gives, if anything, stands under its name in `release.json`.
SUMMARIES = Registry("A summary")


def _import_outside_methods() -> None:
    for file in filter(None, os.environ.get(OUTSIDE, "").split(os.pathsep)):
        path = Path(file).expanduser()
        name = f"vpntk_method_{path.stem}"
        if name in sys.modules:
            continue
        spec = spec_from_file_location(name, path)
        if spec is None or spec.loader is None or not path.is_file():
            raise UserError(f"{OUTSIDE} names {file}, which is not a Python file. Correct it, or unset it.")
        module = sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
