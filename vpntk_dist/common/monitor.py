"""Watching a command at work: lines of progress, curves for TensorBoard, and where the time goes.

    with ranks.monitor(out, tensorboard, trace) as monitor:         # once, around the command
        with ranks.progress("fit", steps, "step") as progress:      # around each long loop
            with phase("extractor"): …                              # or @timed("extractor"), which covers gradients
            progress.update(loss=loss)
    monitor.findings                                                # for the command's result

Without a `Monitor`, progress is still shown, and phases cost nothing. None of it changes what a command makes.
"""

import functools
import io
import logging
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, ParamSpec, Self, TypeVar, get_args

import psutil
import torch
from torch import Tensor
from torch.profiler import ProfilerAction
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

logger = logging.getLogger("vpntk")
P = ParamSpec("P")
R = TypeVar("R")
Phase = Literal["decoding", "extractor", "kernels", "all_reduce", "writing", "other"]

#: The time between two drawings of a bar, two lines of progress, two points of a curve, and two grids of samples.
BAR_SECONDS = 1.0
LINE_SECONDS = 5.0
POINT_SECONDS = 1.0
GRID_SECONDS = 30.0
GRID_IMAGES = 64
#: A trace covers this many updates of the progress. All of the work could take gigabytes.
TRACED_UPDATES = 3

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


class _Bar(tqdm):
    """Its figures are read only when it is shown, so the device is not stalled. Off a terminal, it is logged."""

    def __init__(self, images: float | None, **options: Any) -> None:
        self.images = images
        self.figures: dict[str, float | Tensor] = {}
        self.is_drawn = sys.stderr.isatty()
        every = BAR_SECONDS if self.is_drawn else LINE_SECONDS
        file = sys.stderr if self.is_drawn else io.StringIO()
        super().__init__(**options, file=file, mininterval=every, delay=every, miniters=0, leave=False)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if msg is None:
            parts = [f"{name} {float(value):.4g}" for name, value in self.figures.items()]
            speed = (self.format_dict["rate"] or 0) * (self.images or 1)
            parts.append(f"{speed:,.{0 if speed >= 100 else 2}f} {'image' if self.images else self.unit}s/s")
            parts += [f"{name.replace('_', ' ')} {size:.2f} GiB" for name, size in _memory().items()]
            self.set_postfix_str(", ".join(parts), refresh=False)
            if not self.is_drawn:
                logger.info("%s", str(self))
        return super().display(msg, pos)


class Progress:
    """A bar on a terminal, and elsewhere a line every few seconds. It feeds the monitor's curves and its trace."""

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
        self.done: float = initial
        line = "{desc}: {unit} {n:,.0f} of {total:,}{postfix}" + ", {remaining} left" * even
        layout = line + " |{bar}|" * sys.stderr.isatty()
        hidden = not shown or logger.level >= logging.ERROR
        self._bar = _Bar(images, desc=name, total=total, unit=unit, initial=initial, bar_format=layout, disable=hidden)
        self._images = images or 1
        self._point: tuple[float, float] = time.monotonic(), initial
        self._next_point = self._next_grid = -math.inf

    def __enter__(self) -> Self:
        if profile := _profile():
            profile.start_trace()
        return self

    def __exit__(self, *failure: object) -> None:
        self._bar.close()

    def update(self, units: float = 1, samples: Tensor | None = None, **figures: float | Tensor) -> None:
        """`samples` are the latest images."""
        self.done += units
        self._bar.figures = figures
        self._bar.update(min(self.done, self.total) - self._bar.n)
        if _monitor is not None and _monitor.writer is not None and not _monitor.private:
            self._plot(_monitor, samples, figures)
        if (profile := _profile()) and self.done < self.total:
            profile.advance()

    def _plot(self, monitor: Monitor, samples: Tensor | None, figures: dict[str, float | Tensor]) -> None:
        now = time.monotonic()
        then, done = self._point
        is_last = self.done >= self.total
        if now > then and (is_last or now >= self._next_point):
            self._point = now, self.done
            self._next_point = now + POINT_SECONDS
            points = figures | {"images_per_s": (self.done - done) * self._images / (now - then)}
            points |= {f"{name}_gib": size for name, size in _memory().items()}
            for name, value in points.items():
                monitor.record(f"{self.name}/{name}", int(self.done), float(value))
        if samples is not None and (is_last or now >= self._next_grid):
            self._next_grid = now + GRID_SECONDS
            monitor.show(f"{self.name}/samples", int(self.done), samples)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence for work on made-up data, where progress and warnings about the data would mislead."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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
        self._tracer = torch.profiler.profile(schedule=_schedule, on_trace_ready=self._save)
        self._is_tracing = False

    def switch(self, name: Phase) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now = time.perf_counter()
        self._seconds[self.current] += now - self._since
        self._since = now
        self.current = name

    def start_trace(self) -> None:
        if not self._is_tracing:
            self._is_tracing = True
            with self._off_the_clock():
                self._tracer.start()

    def advance(self) -> None:
        with self._off_the_clock():
            self._tracer.step()

    def finish(self) -> dict[str, Any]:
        with self._off_the_clock():
            if self._is_tracing:
                self._tracer.stop()
        seconds = {name: round(seconds, 4) for name, seconds in self._seconds.items()}
        return {"seconds": seconds, "trace": str(self._path) if self._is_tracing else None}

    def _save(self, tracer: torch.profiler.profile) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        tracer.export_chrome_trace(str(self._path))

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        self.switch(self.current)
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that a new trace replaces the last.
            yield
        self._since = time.perf_counter()


def _schedule(update: int) -> ProfilerAction:
    """The first unit of work compiles and tunes, so its trace gives way to one of the next units, if there are any."""
    if update in (0, TRACED_UPDATES):
        return ProfilerAction.RECORD_AND_SAVE
    return ProfilerAction.RECORD if update < TRACED_UPDATES else ProfilerAction.NONE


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
