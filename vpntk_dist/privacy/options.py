"""The options that say which ledger is charged, how far, and what the custodian declares public."""

from pathlib import Path

from vpntk_dist.common.options import Options, option
from vpntk_dist.privacy.calibration import MAX_EPSILON, MIN_EPSILON


class Ledgered(Options):
    ledger: str | Path | None = option(
        "FILE", "the ledger to charge (default: the one that these images have, or SHARDS/ledger.json)", default=None
    )


class PublicWeights(Options):
    weights_are_public: bool = option(
        "",
        "confirm that an extractor in a folder, or an --ntk-network, was not trained on private images",
        default=False,
        free=True,
    )


class Budgeted(Ledgered, PublicWeights):
    budget: float | None = option(
        "EPSILON",
        "set or lower the most that all releases of these images may total (default: the first one's ε)",
        default=None,
        low=MIN_EPSILON,
        high=MAX_EPSILON,
        free=True,
    )
    fresh_ledger: str | None = option(
        "REASON",
        "count from zero, apart from the ledger that these images have had; the reason is recorded",
        default=None,
        free=True,
    )
