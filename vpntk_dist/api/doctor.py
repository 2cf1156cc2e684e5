from vpntk_dist.api import Command, Result
from vpntk_dist.api._shared import Computing
from vpntk_dist.common.options import option


class DoctorSettings(Computing, Command):
    """Check that this machine computes rightly."""

    function = "vpntk_dist.checks.doctor:doctor"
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


PLUGIN = DoctorSettings
