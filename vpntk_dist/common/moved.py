"""The import paths of version 0.1, each of which still gives the module that it named."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "vpntk_dist.benchmark.stages": "vpntk_dist.commands.bench.private_pass",
    "vpntk_dist.benchmark": "vpntk_dist.commands.bench",
    "vpntk_dist.digits": "vpntk_dist.commands.run.demo",
    "vpntk_dist.errors": "vpntk_dist.common.errors",
    "vpntk_dist.inspection": "vpntk_dist.commands.inspection",
    "vpntk_dist.local_names": "vpntk_dist.common.local_names",
    "vpntk_dist.packing": "vpntk_dist.commands.pack",
    "vpntk_dist.pipeline": "vpntk_dist.commands.run.run",
    "vpntk_dist.cli": "vpntk_dist.commands.cli",
    "vpntk_dist.privacy.audit": "vpntk_dist.commands.checks.audit",
    "vpntk_dist.privacy.neighbours": "vpntk_dist.commands.checks.neighbours",
    "vpntk_dist.ranks": "vpntk_dist.common.ranks",
    "vpntk_dist.run_folder": "vpntk_dist.commands.run.run_folder",
    "vpntk_dist.seeds": "vpntk_dist.common.seeds",
    "vpntk_dist.stages": "vpntk_dist.commands.run.chain",
    "vpntk_dist.storage": "vpntk_dist.common.storage",
    "vpntk_dist.tensors": "vpntk_dist.common.tensors",
}


class Redirect(MetaPathFinder, Loader):
    """Gives the very same module under both names, so that classes and patches are shared."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if name == old or name.startswith(f"{old}."):
                return ModuleSpec(name, self, loader_state=new + name.removeprefix(old))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)
