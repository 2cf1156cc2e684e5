"""Differentially private synthetic images from one noisy class-wise embedding.

Each command is one function here. Its keywords are the fields of its settings class in `vpntk_dist.api`, and it returns
what `--json` prints, as a dict with typed attributes. A mistake in the input raises `UserError` or `ShardError`.
Functions are imported on first use, so importing this package does not load torch.
"""

import pkgutil
import sys
from typing import TYPE_CHECKING, Any

from vpntk_dist.common import plugins
from vpntk_dist.common.errors import UserError as UserError
from vpntk_dist.common.moved import Redirect

sys.meta_path.insert(0, Redirect())
_API = "vpntk_dist.api"

if TYPE_CHECKING:
    from vpntk_dist.baselines._compare import compare as compare
    from vpntk_dist.benchmarks.bench import bench as bench
    from vpntk_dist.checks.audit import audit as audit
    from vpntk_dist.checks.doctor import doctor as doctor
    from vpntk_dist.embedding.embed import embed as embed
    from vpntk_dist.evaluation.evaluate import evaluate as evaluate
    from vpntk_dist.sites.merging import merge as merge
    from vpntk_dist.sites.planning import plan as plan
    from vpntk_dist.sweeps.sweep import sweep as sweep
    from vpntk_dist.synthesis.fit import fit as fit
    from vpntk_dist.synthesis.sample import sample as sample
    from vpntk_dist.teacher.exporting import export as export
    from vpntk_dist.teacher.predicting import predict as predict
    from vpntk_dist.workflows.demo import demo as demo
    from vpntk_dist.workflows.inspection import budget as budget
    from vpntk_dist.workflows.inspection import inspect as inspect
    from vpntk_dist.workflows.packing import index as index
    from vpntk_dist.workflows.packing import pack as pack
    from vpntk_dist.workflows.run import run as run
    from vpntk_shards import ShardError as ShardError
else:
    __all__ = ["ShardError", "UserError", *plugins.choices(_API)]

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        place = "vpntk_shards:ShardError" if name == "ShardError" else plugins.load(_API, name, "The command").function
        return pkgutil.resolve_name(place)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
