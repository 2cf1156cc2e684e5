"""The settings and the result of `embed`."""

from pathlib import Path
from typing import Any, Self

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import MAX_SIZE, NEW_FOLDER, Cached, Computing, Profiled, Seeded, Watched
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option
from vpntk_dist.privacy.calibration import SENSITIVITY, UNITS, Guarantee
from vpntk_dist.privacy.options import Budgeted
from vpntk_dist.release.plan import Plan
from vpntk_dist.release.recipe import ROLES


class ReleaseOptions(Seeded):
    """What is released, and on which terms."""

    epsilon: float = option("E", "the privacy cost of this release")
    delta: float = option("D", "the chance that the bound of ε may fail", default=1e-5)
    preset: str = option("NAME", "what is released: vpntk, images, features or paper", default="vpntk")
    size: int | None = option(
        "PX",
        "the images' side (default: 256 for vpntk and paper, 224 for features, otherwise 64)",
        default=None,
        low=1,
        high=MAX_SIZE,
    )
    extractor: str | None = option(
        "NAME", "a timm or Hugging Face vision model, by name or folder, or none", default=None, may_be_path=True
    )
    extractor_size: int | None = option(
        "PX",
        "the side at which the classifier's extractor reads (default: the one it was trained for, 224 for DINOv2). "
        "98 is DINOv2's other good side: three times as fast, and less accurate for good",
        default=None,
        low=8,
        high=MAX_SIZE,
    )
    second_extractor: str | None = option(
        "NAME",
        "for --preset vpntk: the model that detail is read from, or none (default: ResNet-18, beside DINOv2-small)",
        default=None,
        may_be_path=True,
    )
    ntk_network: str | None = option(
        "MODULE:FACTORY", "your own network, in place of the random one whose NTK is taken", default=None
    )
    unit: str | None = option("", "what is protected; required if the shards know persons", default=None, choices=UNITS)
    adjacency: str = option("", "how neighbouring data sets differ", default="replace", choices=tuple(SENSITIVITY))

    def check(self) -> None:
        self.guarantee()

    def extractor_facts(self) -> dict[str, Any]:
        """What a recipe needs to know of the extractors, besides the first one's name."""
        return {name: getattr(self, name) for name in ("extractor_size", *ROLES[1:])}

    def guarantee(self) -> Guarantee:
        return Guarantee(self.epsilon, self.delta, self.unit or "image", self.adjacency)


class EmbedOptions(Cached, Computing, Budgeted, ReleaseOptions, Watched):
    classes_are_public: bool = option(
        "", "confirm that undeclared class names may be published", default=False, free=True
    )
    batch_size: int | None = option(
        "N", "images that a rank embeds at once", default=None, low=1, high=2**16, free=True
    )
    compile: bool = option(
        "", "compile the extractor on a GPU; worth it from about 500,000 images a rank", default=False, free=True
    )
    workers: int | None = option("N", "decoding processes for each rank", default=None, low=0, high=1024, free=True)


class EmbedSettings(Profiled, EmbedOptions, Command):
    """Read the shards once, and write one differentially private release."""

    function = "vpntk_dist.commands.embed:embed"
    on_all_ranks = True
    shards: str | Path = option("SHARDS", "a folder or fsspec URL", kw_only=False, form="argument")
    out: str | Path | None = option("RELEASE", f"{NEW_FOLDER}; not needed with --dry-run", default=None, kw_only=False)
    dry_run: bool = option("", "forecast the result, the time and the budget, and spend nothing", default=False)
    epsilon: float = option("E", "the privacy cost of this release; not needed with --plan", default=None)
    plan: str | Path | None = option("FILE", "follow what vpntk plan wrote, to merge with other sites", default=None)

    @classmethod
    def from_call(cls, *arguments: Any, **keywords: Any) -> Self:
        if keywords.get("plan") is not None:
            # The plan has published the class names, and the shards must have the same.
            keywords = Plan.load(keywords["plan"]).completed(keywords, ReleaseOptions.settings())
            keywords["classes_are_public"] = True
        return cls(*arguments, **keywords)

    def check(self) -> None:
        if self.epsilon is None:
            raise UserError("Say what the release may cost with --epsilon, such as 1, or give a --plan.")
        super().check()
        if self.out is None and not self.dry_run:
            raise UserError("Say where the release goes with --out, or ask for a forecast with --dry-run.")


class EmbedResult(Result):
    """A private summary. A dry run has no `release`, and has its forecast under `classes`."""

    release: str | None
    #: The release's name in the ledger.
    id: str | None
    epsilon: float
    delta: float
    unit: str
    adjacency: str
    noise_std: float
    ledger: str
    #: The ledger's total, which holds at `ledger_delta`.
    epsilon_spent: float
    #: The same, with the charges of other ledgers that hold some of these pictures or persons.
    epsilon_overall: float
    ledger_delta: float
    budget: float | None
    epsilon_left: float | None
    classes: dict[str, dict[str, Any]] | None
    #: With --profile: rank 0's time by phase, and where its trace lies. Both are private.
    seconds: dict[str, float] | None
    trace: str | None
