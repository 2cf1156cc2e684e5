"""Differentially private synthetic images from one noisy class-wise embedding.

Each command is one function here, and returns what `--json` prints. A mistake in the input raises `UserError` or
`ShardError`. Functions are imported on first use, so importing this package does not load torch.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from vpntk_dist.common.moved import Redirect

if TYPE_CHECKING:
    from vpntk_dist.benchmarks.bench import bench as bench
    from vpntk_dist.checks.audit import audit as audit
    from vpntk_dist.common.errors import UserError as UserError
    from vpntk_dist.embedding.embed import embed as embed
    from vpntk_dist.evaluation.evaluate import evaluate as evaluate
    from vpntk_dist.sweeps.sweep import sweep as sweep
    from vpntk_dist.synthesis.fit import fit as fit
    from vpntk_dist.synthesis.sample import sample as sample
    from vpntk_dist.workflows.demo import demo as demo
    from vpntk_dist.workflows.inspection import budget as budget
    from vpntk_dist.workflows.inspection import inspect as inspect
    from vpntk_dist.workflows.packing import index as index
    from vpntk_dist.workflows.packing import pack as pack
    from vpntk_dist.workflows.run import run as run
    from vpntk_shards import ShardError as ShardError

_MODULES = {
    "ShardError": "vpntk_shards",
    "UserError": "vpntk_dist.common.errors",
    "audit": "vpntk_dist.checks.audit",
    "bench": "vpntk_dist.benchmarks.bench",
    "budget": "vpntk_dist.workflows.inspection",
    "demo": "vpntk_dist.workflows.demo",
    "embed": "vpntk_dist.embedding.embed",
    "evaluate": "vpntk_dist.evaluation.evaluate",
    "fit": "vpntk_dist.synthesis.fit",
    "index": "vpntk_dist.workflows.packing",
    "inspect": "vpntk_dist.workflows.inspection",
    "pack": "vpntk_dist.workflows.packing",
    "run": "vpntk_dist.workflows.run",
    "sample": "vpntk_dist.synthesis.sample",
    "sweep": "vpntk_dist.sweeps.sweep",
}
__all__ = list(_MODULES)
sys.meta_path.insert(0, Redirect())


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
