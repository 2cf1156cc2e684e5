"""One module for each command: its settings and its result. None imports torch, so `--help` answers at once.

A module's `PLUGIN` is its settings class, the one source of the flags, the Python signature and `docs/settings.md`.
"""

import functools
import os
from collections.abc import Callable
from inspect import get_annotations, getdoc, signature
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, get_type_hints

from vpntk_dist.common import plugins
from vpntk_dist.common.options import Options

P = ParamSpec("P")
S = TypeVar("S", bound="Command")
R = TypeVar("R", bound="Result")


class Command(Options):
    """All that one command is given. The first line of a subclass's docstring is its summary in `--help`."""

    #: What carries it out, as `module:name`.
    function: ClassVar[str]
    #: Under torchrun, whether every rank runs it. Otherwise rank 0 does so alone.
    on_all_ranks: ClassVar[bool] = False

    @classmethod
    def from_call(cls, *arguments: Any, **keywords: Any) -> Self:
        return cls(*arguments, **keywords)


class Result(dict[str, Any]):
    """What `--json` prints. Each key that a subclass annotates is also an attribute, and is None where it is absent."""

    def __getattr__(self, name: str) -> Any:
        if name in self or any(name in get_annotations(kind) for kind in type(self).__mro__):
            return self.get(name)
        raise AttributeError(f"{type(self).__name__} has no {name!r}")


def command(settings: Callable[P, S]) -> Callable[[Callable[[S], R]], Callable[P, R]]:
    """Turn a function of one settings object into a function of that class's fields."""
    kind: Any = settings

    def decorate(function: Callable[[S], R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            def build() -> S:
                return kind.from_call(*arguments, **keywords)

            if not kind.on_all_ranks or int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return function(build())
            from vpntk_dist.common.ranks import Ranks

            return function(Ranks.join().each(build))  # One rank's mistake must not leave the others waiting.

        result = get_type_hints(function)["return"]
        lines = "".join(f"\n    {name}: {setting.option.text}" for name, setting in kind.settings().items())
        call.__doc__ = f"{getdoc(function)}\n\nArgs:{lines}"
        call.__annotations__ = {name: setting.hint for name, setting in kind.settings().items()} | {"return": result}
        call.__signature__ = signature(kind).replace(return_annotation=result)  # type: ignore[attr-defined]
        return call

    return decorate


def commands() -> dict[str, type[Command]]:
    return {name: plugins.load(__name__, name, "The command") for name in plugins.choices(__name__)}
