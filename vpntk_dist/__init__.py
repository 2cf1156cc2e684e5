"""Differentially private synthetic images from one noisy class-wise embedding.

Each command is one function here. Its keywords are the fields of its settings class, and it returns
what `--json` prints, as a dict with typed attributes. A mistake in the input raises `UserError` or `ShardError`.
Functions are imported on first use, so importing this package does not load torch.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from vpntk_dist import methods as methods
from vpntk_dist.commands import COMMANDS
from vpntk_dist.common.errors import UserError as UserError

if TYPE_CHECKING:
    from vpntk_dist.commands.bench.bench import bench as bench
    from vpntk_dist.commands.checks.audit import audit as audit
    from vpntk_dist.commands.checks.doctor import doctor as doctor
    from vpntk_dist.commands.embed import embed as embed
    from vpntk_dist.commands.evaluate import evaluate as evaluate
    from vpntk_dist.commands.export import export as export
    from vpntk_dist.commands.fit import fit as fit
    from vpntk_dist.commands.grids.compare import compare as compare
    from vpntk_dist.commands.grids.sweep import sweep as sweep
    from vpntk_dist.commands.inspection import budget as budget
    from vpntk_dist.commands.inspection import inspect as inspect
    from vpntk_dist.commands.pack import index as index
    from vpntk_dist.commands.pack import pack as pack
    from vpntk_dist.commands.predict import predict as predict
    from vpntk_dist.commands.run.demo import demo as demo
    from vpntk_dist.commands.run.run import run as run
    from vpntk_dist.commands.sample import sample as sample
    from vpntk_dist.commands.sites import merge as merge
    from vpntk_dist.commands.sites import plan as plan
    from vpntk_shards import ShardError as ShardError
else:
    __all__ = ["ShardError", "UserError", *COMMANDS.names()]

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        place = "vpntk_shards:ShardError" if name == "ShardError" else COMMANDS.load(name).function
        return pkgutil.resolve_name(place)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
