"""Options that several commands take."""

from pathlib import Path

from vpntk_dist.common.options import Options, option

MAX_SIZE = 1024
NEW_FOLDER = "a new or empty folder"


class Seeded(Options):
    seed: int = option("S", "drives everything public, and never the noise", default=0)


class Cached(Options):
    cache: str | Path | None = option(
        "DIR", "a private folder that keeps extracted features for later commands", default=None, free=True
    )


class Computing(Options):
    backend: str = option(
        "",
        "auto is the fastest on this device; triton on a CPU is interpreted",
        default="auto",
        choices=("auto", "triton", "torch"),
        free=True,
    )
    precision: str = option(
        "",
        "the extractor's; auto is the fastest that is accurate on this device",
        default="auto",
        choices=("auto", "fp32", "fp16", "bf16"),
        free=True,
    )


class Reopening(Computing):
    """For a command that computes a release's views again."""

    ntk_network: str | None = option(
        "MODULE:FACTORY", "the release's own network, if embed ran on another machine", default=None, free=True
    )
    second_extractor: str | None = option(
        "DIR", "the release's second extractor, if its name is not enough", default=None, may_be_path=True, free=True
    )


class Watched(Options):
    tensorboard: str | Path | None = option(
        "DIR", "write curves and grids of samples there, for TensorBoard", default=None, free=True
    )


class Profiled(Options):
    """Not for `run`, whose public folder may hold no timing."""

    profile: bool = option(
        "", "split the time by phase in the result, and write a trace beside --out", default=False, free=True
    )

    def trace(self, out: str | Path) -> Path | None:
        return Path(f"{Path(out).resolve()}.trace.json") if self.profile else None


class Generating(Options):
    generator: str | None = option(
        "NAME", "procedural, folder:PATH, icgan:PATH, diffusers:NAME or module:factory", default=None, may_be_path=True
    )
