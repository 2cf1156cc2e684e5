"""A progress bar that says early how long its work will take."""

import logging
import os
import time
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("vpntk")
#: Work is timed for this long, and its estimate is printed if more than `LONG_SECONDS` remain.
TIMED_SECONDS, LONG_SECONDS = 3.0, 60.0
#: The first update follows compilation and start-up, so it is timed only if it takes longer than they do.
START_SECONDS = 30.0


class Progress(tqdm):
    """On stderr. Off a terminal the bar prints seldom, and only for long work."""

    def __init__(
        self, name: str, total: int, unit: str, initial: int = 0, shown: bool = True, even: bool = True
    ) -> None:
        """Only work whose units take an `even` time each gets an estimate."""
        pace: dict[str, Any] = {} if os.isatty(2) else {"mininterval": 30, "maxinterval": 30, "delay": 10}
        super().__init__(desc=name, total=total, unit=unit, initial=initial, disable=not shown, **pace)
        self._since, self._warm, self._estimated = (time.monotonic(), initial), False, not (shown and even)

    def update(self, n: float | None = 1) -> bool | None:
        printed = super().update(n)
        if not self._estimated:
            self._estimate()
        return printed

    def _estimate(self) -> None:
        seconds, done = time.monotonic() - self._since[0], self.n - self._since[1]
        if not self._warm and seconds < START_SECONDS:
            self._since = time.monotonic(), self.n
        elif seconds >= TIMED_SECONDS and done and (left := (self.total - self.n) * seconds / done) > LONG_SECONDS:
            self._estimated = True
            with self.external_write_mode():
                pace = f"{self.total - self.n:,} to go at {seconds / done:.2g} s per {self.unit}"
                logger.info("%s will take about %s more: %s.", self.desc, _duration(left), pace)
        self._warm = True


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} hours"
