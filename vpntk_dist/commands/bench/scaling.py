"""How much of each command is serial, from CPU time on one rank and on two.

With T₁ the time of one rank alone, and T₂ that of the busier of two, the serial share is 2·T₂/T₁ − 1. It counts what
rank 0 does alone and what every rank repeats. A run on a few images gives the part that does not grow with them.
The serial time for each image is too small to show in such a difference, so it is timed by itself, on rank 0.

torchrun starts this module as the two ranks. Each has one thread, no decoding worker and no GPU.
"""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vpntk_dist.classifier.rounds import has_classifier
from vpntk_dist.commands.bench.presets import QUICK_FIT, QUICK_SIZE, stand_ins
from vpntk_dist.commands.bench.private_pass import made_up_shards
from vpntk_dist.commands.bench.settings import LEAST_IMAGES, BenchSettings
from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.fit import fit
from vpntk_dist.commands.predict import predict
from vpntk_dist.commands.sample import least_effort, sample
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import SERIAL, Ranks, leave
from vpntk_dist.common.storage import Json
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.privacy.register import public_data
from vpntk_dist.release.release import Release
from vpntk_shards import pack

RANKS = 2
#: The images of the run that gives the fixed time.
FEW = LEAST_IMAGES // 4


class Trial(NamedTuple):
    folder: str
    preset: str
    size: int
    extractors: dict[str, str]
    images: int
    samples: int
    effort: float
    #: For `fit`, which only makes a model to sample from.
    fitting: Json


class Run(NamedTuple):
    """The CPU seconds of one call."""

    by_rank: list[float]
    #: Rank 0's, while the others waited for it.
    serial: float


def scaling(settings: BenchSettings, folder: Path) -> Json:
    """A row for each of `pack`, `embed`, `sample`, and `predict` if the preset has a classifier."""
    quick = settings.quick
    preset = load_preset(settings.preset)
    trial = Trial(
        folder=str(folder),
        preset=settings.preset,
        size=QUICK_SIZE if quick else settings.size,
        extractors=stand_ins(preset, quick, folder),
        images=LEAST_IMAGES if quick else settings.images,
        samples=LEAST_IMAGES if quick else settings.samples,
        effort=least_effort(preset.prompt) if quick else 1,
        fitting={"steps": 1, **(QUICK_FIT if quick else {})},
    )
    for count in {FEW, trial.images}:
        made_up_shards(folder / str(count), count)
    # This process may itself be a rank of another job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC")}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={RANKS}"]
    words = [*torchrun, "-m", __name__, json.dumps(trial)]
    process = subprocess.run(words, env=environment, capture_output=True, text=True)
    if (folder / "refusal").exists():
        raise UserError((folder / "refusal").read_text())
    if process.returncode:
        raise RuntimeError(f"The ranks of the benchmark failed:\n{process.stderr}")
    return {"preset": trial.preset, "size": trial.size, "commands": json.loads((folder / "rows.json").read_text())}


def summary(command: str, count: int, few: Run, alone: Run, shared: Run) -> Json:
    """From `FEW` images, which one rank takes, `count` on rank 0 alone, and `count` on both ranks."""
    one_rank, waiting = alone.by_rank
    busier = max(shared.by_rank)
    image = max(one_rank - max(few.by_rank), 0) / (count - FEW)
    serial = max(shared.serial - few.serial, 0) / (count - FEW)
    return {
        "command": command,
        "images": count,
        "one_rank_s": one_rank,
        "waiting_rank_s": waiting,
        "rank_0_s": shared.by_rank[0],
        "rank_1_s": shared.by_rank[1],
        "balance": busier / min(shared.by_rank),
        "serial_share": min(max(RANKS * busier / one_rank - 1, 0), 1),
        "fixed_s": max(max(few.by_rank) - FEW * image, 0),
        "ms_per_image": 1000 * image,
        "serial_ms_per_image": 1000 * serial,
    }


def _timed(work: Callable[[], object], ranks: Ranks) -> Run:
    serial = SERIAL.seconds
    start = time.process_time()
    work()
    return Run(ranks.gather(time.process_time() - start), SERIAL.seconds - serial)


def _measure(trial: Trial, ranks: Ranks) -> list[Json]:
    folder = Path(trial.folder)
    release = folder / "embed-warm"
    model = folder / "model"
    extractors: Json = trial.extractors

    def run_pack(count: int, out: Path) -> object:
        return pack(folder / str(count) / "images", out, keep_links=True, team=Ranks.join())

    def run_embed(count: int, out: Path) -> object:
        shards = folder / str(count) / "shards"
        return embed(shards, out, epsilon=1, preset=trial.preset, size=trial.size, workers=0, **extractors)

    def run_sample(count: int, out: Path) -> object:
        return sample(model, out, count=count, effort=trial.effort, **extractors)

    def run_predict(count: int, out: Path) -> object:
        shards = folder / str(count) / "shards"
        return predict(release, shards, out=out.with_suffix(".csv"), extractor=extractors.get("extractor"))

    def row(command: str, work: Callable[[int, Path], object], count: int) -> Json:
        work(FEW, folder / f"{command}-warm")
        few = _timed(lambda: work(FEW, folder / f"{command}-few"), ranks)
        alone = _timed(lambda: ranks.main(lambda: work(count, folder / f"{command}-alone")), ranks)
        shared = _timed(lambda: work(count, folder / f"{command}-shared"), ranks)
        return summary(command, count, few, alone, shared)

    rows = [row("pack", run_pack, trial.images), row("embed", run_embed, trial.images)]
    fit(release, model, **extractors, **trial.fitting)
    rows.append(row("sample", run_sample, trial.samples))
    if has_classifier(Release.load(release).recipe):
        rows.append(row("predict", run_predict, trial.images))
    return rows


def _main(trial: Trial) -> None:
    logging.getLogger("vpntk").setLevel(logging.ERROR)
    ranks = Ranks.join()
    folder = Path(trial.folder)
    try:
        with public_data():
            rows = _measure(trial, ranks)
    except UserError as error:
        (folder / "refusal").write_text(str(error))
        raise
    ranks.main(lambda: (folder / "rows.json").write_text(json.dumps(rows)))
    leave()


if __name__ == "__main__":
    _main(Trial(*json.loads(sys.argv[1])))
