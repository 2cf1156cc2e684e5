"""The plan that several sites follow. It holds public settings only. This module does not import torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json
from vpntk_dist.release.recipe import ROLES

#: A site says for itself where its weights are and which code may run. The recipe shows whether they are the plan's.
_OWN = (*ROLES, "ntk_network")


@dataclass(frozen=True)
class Plan:
    #: The fields of `ReleaseOptions`.
    options: Json
    classes: tuple[str, ...]
    #: As a release describes it.
    recipe: Json

    def save(self, path: Path) -> None:
        write_json(path, "plan", msgspec.to_builtins(self))

    @staticmethod
    def load(path: str | Path) -> "Plan":
        try:
            return msgspec.convert(read_json(Path(path).expanduser(), "plan"), Plan)
        except msgspec.ValidationError as error:
            raise UserError(f"The plan {path} is damaged: {error}. Ask for it again.") from None

    def completed(self, given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """The keywords of a call, with the plan's value for each of the options `names`."""
        keywords = dict(given)
        for name in names:
            planned = self.options.get(name)
            own = given.get(name)
            flag = f"--{name.replace('_', '-')}"
            if name == "ntk_network" and planned and own is None:
                raise UserError(f"The plan uses the network {planned!r}. If you trust that code, name it with {flag}.")
            if name in ROLES and planned == "local" and own is None:
                raise UserError(f"The plan was made with an extractor in a folder. Give your copy of it with {flag}.")
            if own is None:
                keywords[name] = planned
            elif own != planned and name not in _OWN:
                raise UserError(f"The plan sets {flag} to {planned}, not {own}. Leave {flag} out, or change the plan.")
        return keywords


def differences(first: Json, second: Json) -> list[str]:
    """The keys at which two descriptions of a recipe differ. An extractor counts by its weights, not by its name."""

    def comparable(recipe: Json) -> Json:
        nameless = {key: recipe.get(key) and {**recipe[key], "name": None} for key in ROLES}
        return msgspec.json.decode(msgspec.json.encode({**recipe, **nameless, "reading": None}))

    first = comparable(first)
    second = comparable(second)
    return [key for key in first | second if first.get(key) != second.get(key)]
