"""The settings and the results of `audit` and `doctor`."""

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.embed_settings import ReleaseOptions
from vpntk_dist.commands.options import MAX_SIZE, Computing
from vpntk_dist.common.options import option


class AuditSettings(Computing, ReleaseOptions, Command):
    """Test the guarantee on neighbouring made-up data sets."""

    function = "vpntk_dist.commands.checks.audit:audit"
    epsilon: float = option("E", "the guarantee to test", default=1.0)
    size: int = option("PX", "the images' side", default=32, low=1, high=MAX_SIZE)
    extractor: str | None = option(
        "NAME",
        "as for embed (default: an untrained ResNet-18, which needs no download)",
        default=None,
        may_be_path=True,
    )
    trials: int = option("N", "draws of noise for the lower bound on ε", default=100_000, low=100, high=10**7)
    confidence: float = option("P", "of that bound", default=0.95, low=0.5, high=1 - 1e-9)


class AuditResult(Result):
    passed: bool
    checks: dict[str, bool]
    largest_contribution: float
    largest_change: float
    sensitivity: float
    measured_noise_std: float
    noise_std: float
    epsilon_lower_bound: float


class DoctorSettings(Computing, Command):
    """Check that this machine computes rightly."""

    function = "vpntk_dist.commands.checks.doctor:doctor"
    on_all_ranks = True
    extractor: str | None = option(
        "NAME",
        "whose precision to check (default: the presets' own that are already downloaded, or else an untrained one)",
        default=None,
        may_be_path=True,
    )


class DoctorResult(Result):
    passed: bool
    #: Each rank's.
    devices: list[str]
    versions: dict[str, str]
    #: Each has a `verdict` ("ok" or "FAILED"), the `check` and a `detail`.
    checks: list[dict[str, str]]
    seconds: float
