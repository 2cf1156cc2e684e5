"""Measuring a rate."""

import statistics
from collections.abc import Callable
from time import perf_counter

import torch

FEWEST_SAMPLES = 3
PLANNED_SAMPLES = 15


def rate(fn: Callable[[], object], items: int, device: torch.device, seconds: float) -> float:
    """Items per second, where a call of `fn` handles `items`: the median of samples taken for about `seconds`.

    The first call warms up, and the second sizes the samples. A sample of a quick `fn` is many calls with one wait for
    the GPU at the end, so that launches overlap with work as they do in use.
    """

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter()

    def sample(calls: int) -> float:
        start = clock()
        for _ in range(calls):
            fn()
        return (clock() - start) / calls

    fn()
    calls = max(1, int(seconds / PLANNED_SAMPLES / sample(1)))
    samples: list[float] = []
    while len(samples) < FEWEST_SAMPLES or calls * sum(samples) < seconds:
        samples.append(sample(calls))
    return items / statistics.median(samples)
