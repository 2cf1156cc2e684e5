"""The settings and the result of `fit`."""

from pathlib import Path

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import NEW_FOLDER, Cached, Generating, Profiled, Reopening, Seeded, Watched
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import option
from vpntk_dist.common.registry import PROMPTS


class FitOptions(Cached, Reopening, Generating, Seeded, Watched):
    """A setting that is None takes the prompt's own default."""

    steps: int | None = option(
        "N", "training steps; like the next five, its default depends on the prompt", default=None, low=0, high=10**9
    )
    kappa: float | None = option("K", "the scale of a shift prompt", default=None, positive=True)
    lr: float | None = option("LR", "the learning rate", default=None, positive=True)
    alpha: float | None = option("A", "the weight of the penalty on the prompts' norm", default=None, low=0)
    loss: str | None = option("", "the distance from the release", default=None, choices=("mmd", "cosine", "mixed"))
    optimizer: str | None = option("", "what takes the steps", default=None, choices=("adam", "sgd"))
    generator_is_public: bool = option(
        "",
        "confirm that a generator's folder or instances are public, as the model may keep them",
        default=False,
        free=True,
    )
    caption: str | None = option(
        "TEXT", "what a text-to-image generator is asked for (default: 'a photo of {class}')", default=None
    )
    prompt: str | None = option("NAME", f"{', '.join(PROMPTS.entries)} (default: the preset's own)", default=None)
    bank: int | None = option("N", "images drawn from the generator for each class", default=None, low=2, high=2**20)
    batch_size: int | None = option("N", "synthetic samples in a step, over all ranks", default=None, low=1, high=2**24)
    micro_batch: int | None = option("N", "the most samples that a rank holds at once", default=None, low=1, free=True)
    engine: str = option("", "what shares the training", default="ddp", choices=("ddp", "deepspeed"), free=True)
    deepspeed_config: str | Path | None = option(
        "FILE", "DeepSpeed's JSON (default: ZeRO 1 in fp32)", default=None, free=True
    )
    checkpoint_every: int = option("STEPS", "steps between checkpoints", default=50, low=1, free=True)
    extractor: str | None = option(
        "DIR", "the release's extractor, where it cannot be found by name", default=None, may_be_path=True
    )

    def check(self) -> None:
        if self.caption is not None and not (self.generator or "").startswith("diffusers:"):
            raise UserError("--caption needs a text-to-image pipeline. Give --generator diffusers:NAME.")
        if self.deepspeed_config is not None and self.engine != "deepspeed":
            raise UserError("--deepspeed-config needs --engine deepspeed.")


class FitSettings(FitOptions, Profiled, Command):
    """Train a prompt on a release."""

    function = "vpntk_dist.commands.fit:fit"
    on_all_ranks = True
    release: str | Path = option("RELEASE", "what embed wrote", kw_only=False, form="argument")
    out: str | Path = option("MODEL", NEW_FOLDER, kw_only=False)
    resume: str | Path | None = option(
        "MODEL", "go on from this finished model, with its settings, until there are --steps in all", default=None
    )


class FitResult(Result):
    model: str
    prompt: str
    #: `images` or `features`.
    output: str
    steps: int
    loss: float | None
    #: With `--profile`: rank 0's time by phase, and the trace's path.
    seconds: dict[str, float] | None
    trace: str | None
