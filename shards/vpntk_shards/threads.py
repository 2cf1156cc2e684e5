"""Decoding on several cores. The decoders release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
_THREADS = min(os.cpu_count() or 1, 8)
# A small job ends before any thread is started.
_DONE_ALONE = 16


def in_threads(work: Callable[[_T], _R], items: Iterable[_T]) -> Iterator[_R]:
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
