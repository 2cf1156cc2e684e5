"""The settings and the results of `run` and `demo`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from vpntk_dist.commands import Command
from vpntk_dist.commands.embed_settings import EmbedOptions, ReleaseOptions
from vpntk_dist.commands.evaluate_settings import FROM_PRETRAINED, EvaluateOptions, EvaluateResult
from vpntk_dist.commands.fit_settings import FitOptions
from vpntk_dist.commands.options import NEW_FOLDER
from vpntk_dist.commands.pack_settings import SOURCE, PackOptions
from vpntk_dist.commands.sample_settings import MAX_COUNT, SampleOptions
from vpntk_dist.commands.steps import STEPS, Steps, beside, find_setting, flattened, read_toml
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import Options, option
from vpntk_dist.privacy.calibration import MAX_EPSILON, MIN_EPSILON, Guarantee


class RunSettings(PackOptions, EmbedOptions, FitOptions, SampleOptions, EvaluateOptions, Command):
    """Pack, embed, fit, sample and evaluate; a rerun goes on where it stopped."""

    function = "vpntk_dist.commands.run.run:run"
    on_all_ranks = True
    # --config may give these three, so the parser cannot insist on them.
    source: str | Path = option("SOURCE", f"{SOURCE}; or shards", default=None, kw_only=False, form="argument")
    out: str | Path = option("DIR", "a new folder, or that of an earlier run", default=None, kw_only=False)
    epsilon: float = option("E", "the privacy cost of the one release", default=None)
    dry_run: bool = option("", "pack, and forecast each class, the time, the disk and the budget", default=False)
    preset: str = option("NAME", ReleaseOptions.settings()["preset"].option.text, default=None)
    test: str | Path | None = option(
        "SOURCE", "real test images (default: the source's test split, if it has one)", default=None
    )
    test_labels: str | Path | None = option(
        "FILE", "the table that labels --test, if it is not class folders", default=None
    )
    count: int = option(
        "N",
        "how many synthetic samples (default: what suits the preset and the device)",
        default=None,
        low=1,
        high=MAX_COUNT,
    )
    fit_batch_size: int | None = option("N", "fit's --batch-size", default=None, low=1, high=2**24)
    publish_scores: float | None = option(
        "EPSILON",
        "publish noisy scores on the test images, at this cost to the test images' own ledger",
        default=None,
        low=MIN_EPSILON,
        high=MAX_EPSILON,
    )
    also_judge: Sequence[str] | None = option(
        "NAME,…",
        "further judges for the report (default: finetune, for images from a release that has an extractor)",
        default=None,
        choices=(*FROM_PRETRAINED, "none"),
    )
    judge_extractor: str | None = option(
        "NAME",
        "the pretrained model of linear and finetune (default: one that the release never saw)",
        default=None,
        may_be_path=True,
    )
    config: str | Path | None = option(
        "FILE.toml", "any of these settings, with a table for what one step alone gets; flags win", default=None
    )
    by_step: Mapping[str, Options | Mapping[str, Any]] | None = option(
        "", 'what one step alone gets, such as {"fit": FitOptions(seed=1)}', default=None, form="python"
    )

    @classmethod
    def from_call(cls, *arguments: Any, **keywords: Any) -> Self:
        given = dict(zip(("source", "out"), arguments, strict=False)) | keywords
        given = {name: value for name, value in given.items() if value is not None}
        for name in set(given) - set(cls.settings()):
            find_setting(name)
        if "config" not in given:
            return cls(*arguments, **keywords)
        file = Path(given["config"]).expanduser()
        saved: dict[str, Any] = {}
        for key, value in flattened(read_toml(file)).items():
            setting = cls.settings().get(key) or find_setting(key)
            if setting.name not in given or key == "fit.batch_size":
                is_file = setting.is_path and isinstance(value, str) and _is_file(setting.name, beside(file, value))
                saved[key] = beside(file, value) if is_file else value
        by_step = {key: value for key, value in saved.items() if "." in key} | flattened(given.get("by_step", {}))
        shared: dict[str, Any] = {key: value for key, value in saved.items() if "." not in key} | given
        shared["by_step"] = by_step
        return cls(**shared)

    def check(self) -> None:
        if self.source is None or self.out is None:
            raise UserError("Say which images to read and where to write: vpntk run SOURCE --out DIR --epsilon E.")
        self.of_steps()

    @property
    def names_a_count(self) -> bool:
        return self.count is not None or "sample.count" in flattened(self.by_step or {})

    def guarantee_of_scores(self) -> Guarantee | None:
        """It has the release's δ, unit and adjacency."""
        if self.publish_scores is None:
            return None
        return replace(self.of_steps().embed.guarantee(), epsilon=self.publish_scores)

    def of_steps(self) -> Steps:
        names = {name for kind in STEPS.values() for name in kind.settings()}
        options = {name: getattr(self, name) for name in names} | flattened(self.by_step or {})
        options["cache"] = self.cache or Path(self.out) / "private" / "cache"
        of_one_step = {"fit.batch_size": self.fit_batch_size, "evaluate.extractor": self.judge_extractor}
        return Steps.of(options | {key: value for key, value in of_one_step.items() if value})


def _is_file(name: str, path: str) -> bool:
    """`labels` and `persons` may name a Parquet column instead."""
    return name not in ("labels", "persons") or Path(path).exists()


class RunResult(EvaluateResult):
    """Private. Without test images there are no scores, and a dry run has the keys of `embed`'s in their place."""

    #: `good`, `weak`, `failed` or `not measured`; and by topic, each line of the report's first page.
    verdict: str | None
    verdicts: dict[str, dict[str, str]] | None
    #: What a terminal shows.
    summary: list[str]
    public: str
    report: str
    real_accuracy: float | None
    #: That of the release's own classifier, if it has one.
    classifier_accuracy: float | None


class DemoSettings(Command):
    """Run every step on scikit-learn's digits."""

    function = "vpntk_dist.commands.run.demo:demo"
    on_all_ranks = True
    out: str | Path = option("DIR", NEW_FOLDER, kw_only=False)
    preset: str = option("", "images is quicker, and downloads nothing", default="vpntk", choices=("vpntk", "images"))
