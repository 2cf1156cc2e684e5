"""The import paths and the `PLUGIN` files of earlier versions, which keep working."""

import importlib
import pkgutil
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from vpntk_dist.commands import COMMANDS
from vpntk_dist.common.registry import PRESETS, PROMPTS, RIVALS, SIGNALS, VIEWS

_PACKAGE = "vpntk_dist"

#: For each old module, those that now hold its names. Modules inside an old package follow the first that has them.
MOVED = {
    "api": "commands",
    "api._shared": "commands.options privacy.options",
    "api._steps": "commands.steps release.recipe",
    "api._utility": "commands.bench.settings",
    "appearance": "methods.images",
    "appearance.leaves": "methods.images.fields",
    "appearance.plan": "methods.images.rounds",
    "baselines": "methods.rivals.mechanism",
    "baselines._compare": "commands.compare.compare",
    "baselines._generator": "methods.rivals.generator",
    "baselines._mechanism": "methods.rivals.mechanism",
    "baselines._teachers": "methods.rivals.teachers",
    "benchmark": "commands.bench",
    "benchmark.stages": "commands.bench.private_pass",
    "benchmarks": "commands.bench",
    "checks": "commands.checks engine",
    "cli": "commands.cli",
    "cli.parser": "commands.cli",
    "cli.printing": "commands.cli",
    "cli.reference": "commands.reference",
    "common.plugins": "moved",
    "digits": "commands.run.demo",
    "embedding": "engine release privacy commands methods.images",
    "embedding.presets": "engine.presets",
    "embedding.signals": "engine.signals",
    "embedding.spectrum": "methods.images.spectrum engine.denoise",
    "embedding.views": "engine.views",
    "errors": "common.errors",
    "evaluation.evaluate": "commands.evaluate",
    "inspection": "commands.inspection",
    "local_names": "common.local_names",
    "packing": "commands.pack",
    "pipeline": "commands.run.run",
    "plugins": "moved",
    "privacy.audit": "commands.checks.audit",
    "privacy.neighbours": "commands.checks.neighbours",
    "ranks": "common.ranks",
    "run_folder": "commands.run_folder",
    "seeds": "common.seeds",
    "sites": "commands.sites",
    "sites.merging": "commands.sites",
    "sites.plan_file": "release.plan",
    "sites.planning": "commands.sites",
    "stages": "commands.run.chain",
    "storage": "common.storage",
    "sweeps": "commands.sweeps",
    "synthesis": "engine methods.images",
    "synthesis.autoencoder": "generators.autoencoder",
    "synthesis.bank": "generators.drawing",
    "synthesis.checkpoint": "engine.training",
    "synthesis.denoise": "engine.denoise methods.painter.prompt",
    "synthesis.draws": "common.seeds",
    "synthesis.engine": "engine.ddp_engine",
    "synthesis.fit": "commands.fit engine.feature_map engine.prompts",
    "synthesis.generators": "generators",
    "synthesis.prompts": "engine.prompts",
    "synthesis.sample": "commands.sample engine.sampling engine.set_formats",
    "synthesis.settings": "engine.prompts",
    "teacher": "methods.classifier",
    "teacher.exporting": "commands.export",
    "teacher.plan": "methods.classifier.rounds",
    "teacher.predicting": "commands.predict",
    "teacher.standardiser": "methods.classifier.rows",
    "tensors": "common.tensors",
    "workflows": "commands.run commands",
    "workflows.packing": "commands.pack",
}
_RENAMED = {
    "Teacher": "Classifier",
    "TeacherRows": "ClassifierRows",
    "has_teacher": "has_classifier",
    "teacher_rounds": "classifier_rounds",
    "source_names": "signal_names",
    "NOISE": "LEAF_NOISE",
    "STAGE": "LAYER",
}
#: Each file in one of these folders was a choice, by the `PLUGIN` that it set.
PLUGIN_FOLDERS = {
    "embedding.presets": PRESETS,
    "embedding.signals": SIGNALS,
    "embedding.views": VIEWS,
    "synthesis.prompts": PROMPTS,
    "baselines": RIVALS,
}
#: The keywords that two classes of `embedding.recipe` had in commit 5469099, and those that they have now.
_OLD_KEYWORDS = {"ViewSpec": ("source", "signal"), "Preset": ("views", "rounds")}


def install() -> None:
    """Make the old paths importable, and register the files that a user has put into the old folders."""
    sys.meta_path.insert(0, _Finder())
    for folder, table in PLUGIN_FOLDERS.items():
        for file in pkgutil.iter_modules([_place(folder)]):
            name = file.name.replace("_", "-")
            if not file.name.startswith("_") and name not in table.entries:
                table.add({name: partial(_plugin, folder, file.name)})


def choices(package: str) -> list[str]:
    """With `load`, what the module `plugins` offered."""
    return PLUGIN_FOLDERS[package.removeprefix(f"{_PACKAGE}.")].names()


def load(package: str, name: str, what: str) -> Any:
    return PLUGIN_FOLDERS[package.removeprefix(f"{_PACKAGE}.")].load(name)


class _Finder(MetaPathFinder, Loader):
    """An old module is an empty package that looks each name up where it now lives."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != _PACKAGE or not (homes := _homes(old)):
            return None
        spec = ModuleSpec(name, self, loader_state=homes)
        if old != "cli.reference":  # It is run with python -m, which takes no package.
            spec.submodule_search_locations = [_place(old)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        old = module.__name__.partition(".")[2]
        vars(module)["__getattr__"] = partial(_look_up, old, module.__spec__.loader_state)

    def get_code(self, name: str) -> CodeType:
        (home,) = _homes(name.partition(".")[2])
        return compile(f"import runpy; runpy.run_module('{_PACKAGE}.{home}', run_name='__main__')", name, "exec")


def _homes(old: str) -> list[str]:
    if old in MOVED:
        return MOVED[old].split()
    parent, _, last = old.rpartition(".")
    if parent in PLUGIN_FOLDERS:
        entry = PLUGIN_FOLDERS[parent].entries.get(last.replace("_", "-"))
        return [entry.partition(":")[0].removeprefix(f"{_PACKAGE}.")] if isinstance(entry, str) else []
    if parent == "api" and last in COMMANDS.entries:
        return [COMMANDS.entries[last].partition(":")[0].removeprefix(f"{_PACKAGE}.")]
    places = (f"{home}.{last}" for home in _homes(parent)) if parent else ()
    return list(filter(_exists, places))[:1]


def _exists(module: str) -> bool:
    return Path(f"{_place(module)}.py").exists() or Path(_place(module), "__init__.py").exists()


def _place(module: str) -> str:
    return str(Path(__file__).parent.joinpath(*module.split(".")))


def _look_up(old: str, homes: list[str], name: str) -> Any:
    parent, _, last = old.rpartition(".")
    if name == "PLUGIN" and parent in PLUGIN_FOLDERS:
        return PLUGIN_FOLDERS[parent].load(last.replace("_", "-"))
    modules = [importlib.import_module(f"{_PACKAGE}.{home}") for home in homes]
    if name == "__all__":
        return [name for module in modules for name in vars(module) if not name.startswith("_")]
    if old == "embedding.recipe" and name in _OLD_KEYWORDS:
        return _with_old_keyword(getattr(modules[0], name), *_OLD_KEYWORDS[name])
    if not name.startswith("__") and not _homes(f"{old}.{name}"):
        for module in modules:
            for spelling in (name, _RENAMED.get(name, name)):
                if hasattr(module, spelling):
                    return getattr(module, spelling)
    raise AttributeError(f"module '{_PACKAGE}.{old}' has no attribute {name!r}")


def _with_old_keyword(kind: type, old: str, new: str) -> type:
    """What builds a `kind`, also from a keyword's old name, and stands for it in `isinstance`."""

    class StandIn(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return kind(*arguments, **{new if name == old else name: value for name, value in keywords.items()})

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kind)

    return StandIn(kind.__name__, (kind,), {})


def _plugin(folder: str, file: str) -> Any:
    """A user's `PLUGIN`. Those of commit 5469099 call a signal a source, and their presets have no rounds."""
    from vpntk_dist.engine.feature_map import FeatureMap
    from vpntk_dist.release.recipe import Preset, ViewSpec

    FeatureMap.sources = FeatureMap.signals  # type: ignore[attr-defined]
    ViewSpec.source = property(lambda spec: spec.signal)  # type: ignore[attr-defined]
    plugin = importlib.import_module(f"{_PACKAGE}.{folder}.{file}").PLUGIN
    if isinstance(plugin, Preset):
        return replace(plugin, rounds=partial(_rounds, plugin.rounds))
    if folder == "synthesis.prompts" and hasattr(plugin, "sources"):
        plugin.signals = plugin.sources
    return plugin


def _rounds(listing: Any, setup: Any) -> Any:
    """A preset of commit 5469099 maps the size, and not a `Setup`, to one flat list of views."""
    from vpntk_dist.release.older import format_1_round
    from vpntk_dist.release.recipe import ViewSpec

    with suppress(TypeError):
        if not isinstance((rounds := listing(setup))[0], ViewSpec):
            return rounds
    views = listing(setup.size)
    return [[view for view in views if format_1_round(view.centre) == round] for round in (0, 1)]
