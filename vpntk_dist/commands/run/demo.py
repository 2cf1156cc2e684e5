"""`demo`: every step on scikit-learn's bundled digits."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from vpntk_dist.commands import command, run_folder
from vpntk_dist.commands.dry_run import QUICK_SIDE
from vpntk_dist.commands.run.output_folder import claimed
from vpntk_dist.commands.run.run import run
from vpntk_dist.commands.run.settings import DemoSettings, RunResult
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, new_folder
from vpntk_dist.privacy.register import public_data
from vpntk_shards import write_folders

CLASSES = [str(digit) for digit in range(10)]
#: There are only about 140 training images of each digit, so the noise at ε = 1 would drown them.
EPSILON = 10.0
SIDE = 16
TEST_FRACTION = 0.1
#: By preset, what keeps the demo within five minutes on two cores.
BRIEF: dict[str, Json] = {
    "vpntk": {"count": 100, "effort": 0.6, "extractor_size": QUICK_SIDE, "also_judge": ["none"]},
    "images": {"count": 5000},
}
#: The level of white in scikit-learn's digits.
_WHITE = 16


@command(DemoSettings)
def demo(settings: DemoSettings) -> RunResult:
    """Treat the 1,797 digits as private, and `run` a small study on them."""
    out = Path(settings.out)
    source = out / "private" / "digits"

    def write_source() -> None:
        if not source.exists():
            with new_folder(source) as folder:
                write_digits(folder)

    ranks = Ranks.join()
    with claimed(out, Path(run_folder.RECORD).name, run_folder.KIND, run_folder.EMPTY, ranks):
        ranks.main(write_source)
    with public_data():
        return run(
            source,
            out,
            epsilon=EPSILON,
            preset=settings.preset,
            classes=CLASSES,
            test_fraction=TEST_FRACTION,
            size=SIDE,
            grey=True,
            classifier="cnn",  # A network that learnt from photographs makes little of 8 px digits.
            fidelity=0,
            **BRIEF[settings.preset],
        )


def write_digits(folder: Path) -> None:
    digits = load_digits()
    images = np.repeat((digits.images * (255 / _WHITE)).round().astype(np.uint8)[..., None], 3, axis=3)
    write_folders(zip(images, digits.target, strict=True), folder, CLASSES)
