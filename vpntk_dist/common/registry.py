"""The tables through which the engine finds a method's parts by name. `vpntk_dist.methods` fills them."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from vpntk_dist.common.errors import require_choice


class Registry:
    """An entry is an object, or its place as `module:name`, which is imported on first use.

    Names come from files too, so a name never chooses a module that is not in the table.
    """

    def __init__(self, what: str) -> None:
        """`what` is the subject of the message about an unknown name."""
        self.what = what
        self.entries: dict[str, Any] = {}

    def add(self, entries: Mapping[str, Any]) -> None:
        self.entries.update(entries)

    def names(self) -> list[str]:
        return list(self.entries)

    def load(self, name: str) -> Any:
        require_choice(self.what, name, self.names())
        entry = self.entries[name]
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry


PRESETS = Registry("--preset")
SIGNALS = Registry("A signal's kind")
VIEWS = Registry("A view's kind")
PROMPTS = Registry("--prompt")
RIVALS = Registry("--methods")
#: Functions of a release. What each gives, if anything, stands under its name in `release.json`.
SUMMARIES = Registry("A summary")
