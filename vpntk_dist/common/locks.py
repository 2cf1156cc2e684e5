"""Locks that rank 0 holds while all ranks work."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.ranks import Ranks

logger = logging.getLogger("vpntk")
#: The decoding workers of a killed run hold its locks for a few seconds.
GRACE_SECONDS = 8


@contextmanager
def holding(path: Path, ranks: Ranks, holder: str, wait: bool = True) -> Iterator[None]:
    """`holder` says who else may have it. Without `wait`, that is an error."""
    with ExitStack() as held:

        def take() -> None:
            lock = FileLock(path)
            try:
                held.enter_context(lock.acquire(GRACE_SECONDS))
            except Timeout:
                if not wait:
                    raise UserError(f"There is {holder}. Wait until it has ended.") from None
                logger.info("Waiting for %s.", holder)
                held.enter_context(lock.acquire())

        ranks.main(take)
        yield
