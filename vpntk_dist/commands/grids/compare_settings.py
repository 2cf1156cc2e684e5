"""The settings and the result of `compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.evaluate_settings import FROM_SCRATCH
from vpntk_dist.commands.options import MAX_SIZE, Cached, Seeded
from vpntk_dist.commands.pack_settings import SOURCE, PackOptions
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option
from vpntk_dist.privacy.calibration import SENSITIVITY, UNITS
from vpntk_dist.privacy.options import Budgeted

MAX_COUNT = 200_000
MAX_STEPS = 100_000
_OWN = ("source", "out", "methods", "test", "test_labels", "dry_run")


class CompareSettings(PackOptions, Budgeted, Cached, Seeded, Command):
    """Run several methods on the same terms, and tabulate them; each one spends ε."""

    function = "vpntk_dist.commands.grids.compare:compare"
    source: str | Path = option("SOURCE", f"{SOURCE}; or shards", kw_only=False, form="argument")
    out: str | Path = option("DIR", "a new folder, or that of an earlier comparison", kw_only=False)
    epsilon: float = option("E", "the privacy cost of each method; their costs add up, so several need a --budget")
    methods: Sequence[str] = option(
        "A,B,…",
        "our presets, and the rivals dp-ntk, dp-merf, dp-hp, pearl, ndpdc, dp-sinkhorn, g-pate, datalens and dp-sgd",
        default=("images", "ndpdc", "dp-sinkhorn", "g-pate", "datalens"),
    )
    test: str | Path | None = option("SOURCE", "real test images (default: the source's test split)", default=None)
    test_labels: str | Path | None = option("FILE", "the table that labels --test, if it needs one", default=None)
    delta: float = option("D", "each method's δ", default=1e-5)
    unit: str | None = option("", "what is protected; required if persons are known", default=None, choices=UNITS)
    adjacency: str = option("", "every method is accounted under it", default="replace", choices=tuple(SENSITIVITY))
    classes_are_public: bool = option("", "confirm that undeclared class names may be published", default=False)
    size: int | None = option(
        "PX", "the images' side (default: 64, or a feature preset's own)", default=None, low=1, high=MAX_SIZE
    )
    extractor: str | None = option(
        "NAME", "a vision model for the presets and dp-sgd, or none", default=None, may_be_path=True
    )
    steps: int | None = option(
        "N", "every method's training steps or queries (default: its own)", default=None, low=1, high=MAX_STEPS
    )
    count: int | None = option(
        "N", "samples from each method (default: 20,000, and fewer from vpntk)", default=None, low=1, high=MAX_COUNT
    )
    classifier: str = option("", "the judge of every set of images", default="cnn", choices=FROM_SCRATCH)
    dry_run: bool = option("", "pack, check and state the total, and spend nothing", default=False)

    def check(self) -> None:
        super().check()
        if not self.methods or len(set(self.methods)) < len(self.methods):
            raise UserError("Name at least one method in --methods, and none twice.")
        self.of_steps()

    def of_steps(self, **more: Any) -> Steps:
        options = {name: getattr(self, name) for name in self.settings() if name not in _OWN}
        return Steps.of(options | {"fidelity": 0} | more)


class CompareResult(Result):
    """Private: the scores, times and memory were measured on real data. A dry run has none of them."""

    #: By name: `accuracy`, `seconds`, `peak_memory_mb` and more.
    methods: dict[str, dict[str, Any]]
    #: What all methods in the folder cost together, at `delta`.
    epsilon_total: float
    delta: float
    ledger: str
    #: The ledger's total at `ledger_delta`, now and once every method is paid for.
    epsilon_spent: float
    epsilon_after: float
    ledger_delta: float
    public: str | None
    report: str | None
