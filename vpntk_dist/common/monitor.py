"""Watching a command at work: lines of progress, curves for TensorBoard, and where the time goes.

    with ranks.monitor(out, tensorboard, trace) as monitor:         # once, around the command
        with ranks.progress("fit", steps, "step") as progress:      # around each long loop
            with phase("extractor"): …                              # or @timed("extractor"), which covers gradients
            progress.update(loss=loss)
    monitor.findings                                                # for the command's result

Without a `Monitor`, progress is still shown, and phases cost nothing. None of it changes what a command makes.
"""

import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, ParamSpec, Self, TypeVar, get_args

import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

logger = logging.getLogger("vpntk")
P = ParamSpec("P")
R = TypeVar("R")
Phase = Literal["decoding", "extractor", "kernels", "all_reduce", "writing", "other"]

#: The time between two lines of progress, two points of a curve, and two grids of samples.
LINE_SECONDS = 5.0
POINT_SECONDS = 1.0
GRID_SECONDS = 30.0
GRID_IMAGES = 64
#: Work is timed for this long before its estimate is printed.
TIMED_SECONDS = 3.0
#: The first update follows compilation and start-up, so it is timed only if it takes longer than they do.
START_SECONDS = 30.0
#: A trace covers this much of the work. All of it could take gigabytes.
TRACE_SECONDS = 3.0

_monitor: "Monitor | None" = None


class Monitor:
    """What `--tensorboard` and `--profile` ask of one command, on one rank."""

    def __init__(self, device: torch.device, curves: Path | None, trace: Path | None, private: bool = False) -> None:
        """A `private` command's counts and pace tell of its images, so its curves hold only what it gives `record`."""
        self.private = private
        self.profile = None if trace is None else _Profile(device, trace)
        self.writer: Any = None
        #: With a profile, once the command has ended: its `seconds` by phase, and the `trace`'s path.
        self.findings: dict[str, Any] = {}
        self._opened = time.time()
        if curves is not None:
            from torch.utils.tensorboard import SummaryWriter

            self.writer = SummaryWriter(str(curves), flush_secs=int(LINE_SECONDS))

    def __enter__(self) -> Self:
        global _monitor
        self._outer = _monitor
        _monitor = self
        return self

    def __exit__(self, *failure: object) -> None:
        global _monitor
        _monitor = self._outer
        if self.writer is not None:
            self.writer.close()
        if self.profile is not None:
            self.findings = self.profile.finish()

    def record(self, name: str, step: int, value: float) -> None:
        """Add a point to a curve."""
        if self.writer is not None:
            self.writer.add_scalar(name, value, step, walltime=self._opened if self.private else None)

    def show(self, name: str, step: int, images: Tensor) -> None:
        """Add a grid of images [n, 1 or 3, size, size] in [0, 1]."""
        if self.writer is not None:
            grid = images[:GRID_IMAGES].detach().float().clamp(0, 1).cpu().expand(-1, 3, -1, -1)
            self.writer.add_images(name, grid, step, walltime=self._opened if self.private else None)


class Progress:
    """A bar on a terminal, and elsewhere a line every few seconds. Longer work starts with an estimate."""

    def __init__(
        self,
        name: str,
        total: int,
        unit: str,
        initial: int = 0,
        shown: bool = True,
        even: bool = True,
        images: float | None = None,
    ) -> None:
        """Only work whose units take an `even` time each gets an estimate. `images` is how many one unit holds."""
        self.name = name
        self.total = total
        self.unit = unit
        self.done: float = initial
        self._shown = shown
        self._images = images
        self._has_bar = shown and sys.stderr.isatty() and logger.level < logging.ERROR
        self._bar = tqdm(desc=name, total=total, unit=unit, initial=initial, leave=False, disable=not self._has_bar)
        self._is_warm = False
        self._is_even = even
        self._needs_estimate = even
        start: tuple[float, float] = (time.monotonic(), initial)
        #: When each kind of report was last made, and how much was done by then.
        self._last = dict.fromkeys(("estimate", "line", "point", "grid"), start)

    def __enter__(self) -> Self:
        if profile := _profile():
            profile.start_trace()
        return self

    def __exit__(self, *failure: object) -> None:
        self._bar.close()

    def update(self, units: float = 1, samples: Tensor | None = None, **figures: float | Tensor) -> None:
        """`samples` are the latest images. A tensor is read only when it is reported, so the device is not stalled."""
        self._bar.update(int(self.done + units) - int(self.done))
        self.done += units
        if not self._shown:
            return
        is_last = self.done >= self.total
        if self._needs_estimate and not is_last:
            self._estimate()
        if rate := self._rate_if_due("line", LINE_SECONDS):
            self._say(rate, figures)
        if _monitor is not None and _monitor.writer is not None and not _monitor.private:
            self._plot(_monitor, samples, figures, is_last or not self._is_warm)
        if profile := _profile():
            profile.advance(has_more=not is_last)
        self._is_warm = True

    def _rate_if_due(self, report: str, every: float) -> float | None:
        """Units a second since the last such report, if that was long enough ago."""
        now = time.monotonic()
        then, done = self._last[report]
        if now - then < every or now == then or self.done == done:
            return None
        self._last[report] = (now, self.done)
        return (self.done - done) / (now - then)

    def _estimate(self) -> None:
        if not self._is_warm and time.monotonic() - self._last["estimate"][0] < START_SECONDS:
            self._last["estimate"] = (time.monotonic(), self.done)
        elif rate := self._rate_if_due("estimate", TIMED_SECONDS):
            self._needs_estimate = False
            left = self.total - self.done
            if left / rate > LINE_SECONDS:
                pace = f"{left:,.0f} to go at {1 / rate:.2g} s per {self.unit}"
                with self._bar.external_write_mode():
                    logger.info("%s will take about %s more: %s.", self.name, _duration(left / rate), pace)

    def _say(self, rate: float, figures: dict[str, float | Tensor]) -> None:
        parts = [f"{name} {float(value):.4g}" for name, value in figures.items()]
        speed = rate * (self._images or 1)
        parts.append(f"{speed:,.{0 if speed >= 100 else 2}f} {'image' if self._images else self.unit}s/s")
        parts += [f"{name.replace('_', ' ')} {size:.2f} GiB" for name, size in _memory().items()]
        if self._has_bar:
            self._bar.set_postfix_str(", ".join(parts))
        else:
            place = f"{self.unit} {int(self.done):,} of {self.total:,}"
            if self._is_even and self.done < self.total:
                parts.append(f"{_duration((self.total - self.done) / rate)} left")
            logger.info("%s: %s", self.name, ", ".join([place, *parts]))

    def _plot(self, monitor: Monitor, samples: Tensor | None, figures: dict[str, float | Tensor], now: bool) -> None:
        step = int(self.done)
        if rate := self._rate_if_due("point", 0 if now else POINT_SECONDS):
            points = figures | {"images_per_s": rate * (self._images or 1)}
            points |= {f"{name}_gib": size for name, size in _memory().items()}
            for name, value in points.items():
                monitor.record(f"{self.name}/{name}", step, float(value))
        if samples is not None and self._rate_if_due("grid", 0 if now else GRID_SECONDS):
            monitor.show(f"{self.name}/samples", step, samples)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence for work on made-up data, where progress and warnings about the data would mislead."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def _memory() -> dict[str, float]:
    """In GiB: what this process holds now, and the most that it has held on its GPU."""
    sizes = {"memory": psutil.Process().memory_info().rss}
    if torch.cuda.is_initialized():
        sizes["gpu_memory"] = torch.cuda.max_memory_allocated()
    return {name: size / 2**30 for name, size in sizes.items()}


class _Profile:
    """Every moment belongs to one phase. The device is awaited at each change, so its work counts there too."""

    def __init__(self, device: torch.device, trace: Path) -> None:
        self.current: Phase = "other"
        self._device = device
        self._path = trace
        self._seconds = dict.fromkeys(get_args(Phase), 0.0)
        self._since = time.perf_counter()
        self._tracer: torch.profiler.profile | None = None
        self._trace_began: float | None = None
        self._is_warm = False

    def switch(self, name: Phase) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        self._seconds[self.current] += now - self._since
        self._since = now
        self.current = name

    def start_trace(self) -> None:
        if self._trace_began is None:
            with self._off_the_clock():
                self._tracer = torch.profiler.profile()
                self._tracer.start()
            self._trace_began = time.perf_counter()

    def advance(self, has_more: bool) -> None:
        """The first unit of work compiles and tunes, so its trace gives way to one of the next units."""
        if has_more and not self._is_warm:
            self._is_warm = True
            self._end_trace(keep=False)
            self._trace_began = None
            self.start_trace()
        self.end_long_trace()

    def end_long_trace(self) -> None:
        if self._trace_began is not None and time.perf_counter() - self._trace_began > TRACE_SECONDS:
            self._end_trace()

    def finish(self) -> dict[str, Any]:
        self._end_trace()
        self.switch("other")
        trace = None if self._trace_began is None else str(self._path)
        return {"seconds": {name: round(seconds, 4) for name, seconds in self._seconds.items()}, "trace": trace}

    def _end_trace(self, keep: bool = True) -> None:
        if self._tracer is None:
            return
        with self._off_the_clock():
            self._tracer.stop()
            if keep:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._tracer.export_chrome_trace(str(self._path))
        self._tracer = None

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        self.switch(self.current)
        yield
        self._since = time.perf_counter()


def _profile() -> _Profile | None:
    return None if _monitor is None else _monitor.profile


def is_profiling() -> bool:
    """If so, record no CUDA graph: its replay would hide the phases."""
    return _profile() is not None


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    """Under `--profile`, the time within counts as `name`, less that of inner phases. For the main thread only."""
    profile = _profile()
    if profile is None:
        yield
        return
    outer = profile.current
    profile.switch(name)
    try:
        with torch.profiler.record_function(name):
            yield
    finally:
        profile.switch(outer)
        profile.end_long_trace()


def timed(name: Phase) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A function's calls are that phase, and so is the way back from its result's gradient to its arguments'."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            profile = _profile()
            if profile is None:
                return function(*arguments, **keywords)
            with phase(name):
                result = function(*arguments, **keywords)

            def leave() -> None:
                if profile.current == name:
                    profile.switch("other")

            if torch.is_grad_enabled():
                _at_gradients((arguments, keywords), leave)
                _at_gradients(result, lambda: profile.switch(name))
            return result

        return call

    return decorate


def _at_gradients(values: object, action: Callable[[], None]) -> None:
    """Act when the backward pass next reaches each tensor among `values`."""

    def watch(tensor: Tensor) -> None:
        def hook(_: Tensor) -> None:
            handle.remove()
            action()

        handle = tensor.register_hook(hook)

    for value in tree_leaves(values):
        if isinstance(value, Tensor) and value.requires_grad:
            watch(value)
