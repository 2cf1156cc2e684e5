"""Running commands on made-up images, as `doctor` and `bench` do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from vpntk_dist.common.ranks import apart
from vpntk_dist.privacy.register import public_data

logger = logging.getLogger("vpntk")


@contextmanager
def on_made_up_images() -> Iterator[None]:
    """Each rank works alone, no ledger is remembered, and advice about privacy is not printed."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with apart(), public_data():
            yield
    finally:
        logger.setLevel(level)
