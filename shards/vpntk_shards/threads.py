"""Sharing work among the ranks of a job, and among the threads of one. The decoders release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

_T = TypeVar("_T")
_R = TypeVar("_R")
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_RANKS_HERE = int(os.environ.get("LOCAL_WORLD_SIZE") or 1) or 1
_THREADS = min(max(_CORES // _RANKS_HERE, 1), 8)
# A small job ends before any thread is started.
_DONE_ALONE = 16


class Team(Protocol):
    """Processes that all make the same calls in the same order. A mistake in the input stops every one of them."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def each(self, work: Callable[[], _T]) -> _T:
        """Run `work` on every rank, and wait for all."""

    def main(self, work: Callable[[], _T]) -> _T:
        """Run `work` on rank 0, and give every rank its result."""

    def gather(self, value: _T) -> list[_T]:
        """The value of every rank."""

    def progress(self, name: str, total: int, unit: str) -> AbstractContextManager[Any]:
        """Something with `update(count)`."""


class _Alone:
    rank = 0
    size = 1

    def each(self, work: Callable[[], _T]) -> _T:
        return work()

    def main(self, work: Callable[[], _T]) -> _T:
        return work()

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def progress(self, name: str, total: int, unit: str) -> AbstractContextManager[Any]:
        return tqdm(total=total, desc=name, unit=unit, disable=None)


ALONE: Team = _Alone()


def run_of(items: Sequence[_T], team: Team) -> Sequence[_T]:
    """This rank's share, when each takes an even run of neighbours."""
    return items[len(items) * team.rank // team.size : len(items) * (team.rank + 1) // team.size]


def in_threads(work: Callable[[_T], _R], items: Iterable[_T]) -> Generator[_R, None, None]:
    """`map`, in order. Unlike an executor's, it takes only a few items ahead, which bounds the memory."""
    items = iter(items)
    yield from map(work, items if _THREADS <= 2 else islice(items, _DONE_ALONE))
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[_R]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
