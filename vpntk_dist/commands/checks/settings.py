"""The settings and the results of `audit` and `doctor`."""

from pathlib import Path
from typing import Any

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.embed_settings import ReleaseOptions
from vpntk_dist.commands.options import MAX_SIZE, Cached, Computing
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option

#: Which audit each setting is for. The rest are for that on made-up data.
_OF_A_RELEASE = ("release", "members", "others", "synthetic", "candidates", "out", "cache", "ledger")
_OF_BOTH = ("extractor", "backend", "precision")


class AuditSettings(Cached, Computing, ReleaseOptions, Command):
    """Attack a release with your own images, or else test the guarantee on made-up data sets."""

    function = "vpntk_dist.commands.checks.audit:audit"
    release: str | Path | None = option("RELEASE", "the release to attack (default: test the code)", default=None)
    members: str | Path | None = option("SHARDS", "the shards that the release was made from", default=None)
    others: str | Path | None = option("SHARDS", "unused images, split off from the same ones at random", default=None)
    ledger: str | Path | None = option("FILE", "the release's ledger, if embed ran on another machine", default=None)
    synthetic: str | Path | None = option("SET", "synthetic images, whose nearest real ones to find", default=None)
    candidates: int = option("N", "the most members, and others, to attack", default=1000, low=1, high=5000)
    out: str | Path | None = option("FILE", "a new, private HTML page (default: beside the members)", default=None)
    epsilon: float = option("E", "the guarantee to test", default=1.0)
    size: int = option("PX", "the images' side", default=32, low=1, high=MAX_SIZE)
    extractor: str | None = option(
        "NAME",
        "as for embed (default: the release's, or else an untrained ResNet-18, which needs no download)",
        default=None,
        may_be_path=True,
    )
    trials: int = option("N", "draws of noise for the lower bound on ε", default=100_000, low=100, high=10**7)
    confidence: float = option("P", "of that bound", default=0.95, low=0.5, high=1 - 1e-9)

    def check(self) -> None:
        super().check()
        given = {name: own.flag for name, own in self.settings().items() if getattr(self, name) != own.default}
        if self.release is None:
            if misplaced := [flag for name, flag in given.items() if name in _OF_A_RELEASE]:
                raise UserError(f"{misplaced[0]} is for the audit of a release. Name one with --release.")
        elif self.members is None or (self.others is None and self.synthetic is None):
            raise UserError(
                "--release needs --members, the shards that it was made from, and --others, images that were not "
                "used. pack --test-fraction splits such images off."
            )
        elif misplaced := [flag for name, flag in given.items() if name not in (*_OF_A_RELEASE, *_OF_BOTH)]:
            raise UserError(f"{misplaced[0]} is for the audit on made-up data. Leave it out, or leave --release out.")


class AuditResult(Result):
    #: None if a release was not attacked, for want of other images.
    passed: bool | None
    noise_std: float
    measured_noise_std: float
    #: On made-up data.
    checks: dict[str, bool]
    faulty_views: list[str]
    largest_contribution: float
    largest_change: float
    sensitivity: float
    epsilon_lower_bound: float
    #: Of a release. On its `sums` and its `classifier`: the `true_positive_rate`, its `interval`, and the `bound`.
    attacks: dict[str, dict[str, Any]]
    #: Distances to the nearest member, from `synthetic` images and from the `others`.
    nearest: dict[str, Any] | None
    notes: list[str]
    #: The private page, with the sheet of nearest images.
    report: str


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
