"""Each command's settings, beside its work. No module of settings imports torch, so `--help` answers at once.

A settings class is the one source of the flags, the Python signature and `docs/reference/settings.md`.
"""

import functools
from collections.abc import Callable
from inspect import get_annotations, getdoc, signature
from typing import Any, ClassVar, ParamSpec, Self, TypeVar, get_type_hints

from vpntk_dist.common.launcher import world_size
from vpntk_dist.common.options import Options
from vpntk_dist.common.registry import Registry

P = ParamSpec("P")
S = TypeVar("S", bound="Command")
R = TypeVar("R", bound="Result")

#: Each command's settings class. The first seven are in the order in which a new user meets them.
COMMANDS = Registry("The command", is_open=False)
COMMANDS.add(
    {
        "demo": "vpntk_dist.commands.run.settings:DemoSettings",
        "run": "vpntk_dist.commands.run.settings:RunSettings",
        "pack": "vpntk_dist.commands.pack_settings:PackSettings",
        "embed": "vpntk_dist.commands.embed_settings:EmbedSettings",
        "fit": "vpntk_dist.commands.fit_settings:FitSettings",
        "sample": "vpntk_dist.commands.sample_settings:SampleSettings",
        "evaluate": "vpntk_dist.commands.evaluate_settings:EvaluateSettings",
        "audit": "vpntk_dist.commands.checks.settings:AuditSettings",
        "bench": "vpntk_dist.commands.bench.settings:BenchSettings",
        "budget": "vpntk_dist.commands.inspection_settings:BudgetSettings",
        "compare": "vpntk_dist.commands.grids.compare_settings:CompareSettings",
        "doctor": "vpntk_dist.commands.checks.settings:DoctorSettings",
        "export": "vpntk_dist.commands.predict_settings:ExportSettings",
        "index": "vpntk_dist.commands.pack_settings:IndexSettings",
        "inspect": "vpntk_dist.commands.inspection_settings:InspectSettings",
        "merge": "vpntk_dist.commands.sites_settings:MergeSettings",
        "plan": "vpntk_dist.commands.sites_settings:PlanSettings",
        "predict": "vpntk_dist.commands.predict_settings:PredictSettings",
        "sweep": "vpntk_dist.commands.grids.sweep_settings:SweepSettings",
    }
)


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

            if not kind.on_all_ranks or world_size() == 1:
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
