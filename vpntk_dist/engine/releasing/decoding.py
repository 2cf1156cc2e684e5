"""Blocks of shards to pixels, in worker processes.

A worker decodes straight into an anonymous mapping that it shares with its parent, so no pixel passes through a pipe
and nothing is put in /dev/shm. One thread of the parent for each worker copies blocks out, pinned for a GPU.
"""

import gc
import mmap
import multiprocessing
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import numpy as np
import torch
import webdataset  # noqa: F401 (loaded once here, and not again by each forked worker)

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.machine import cores_per_rank
from vpntk_dist.common.tensors import Tensors
from vpntk_shards import ShardError, ShardSet, decode_square

Columns = dict[str, np.ndarray]
#: Fewer workers are started where their mappings would pass this size in all. As much again waits to be used.
MOST_BYTES = 2**31
MOST_WORKERS = 32
#: Where the extractor runs on the CPU too.
CORES_PER_WORKER = 8


def default_workers(device: torch.device) -> int:
    """A GPU needs nearly every core to feed it. On a CPU, the extractor needs them."""
    return cores_per_rank() // CORES_PER_WORKER if device.type == "cpu" else min(cores_per_rank() - 1, MOST_WORKERS)


def decode_blocks(shards: ShardSet, blocks: Sequence[int], size: int, workers: int, pin: bool) -> Iterator[Tensors]:
    """Each block in turn, as `canvas` and `sides` (see `vpntk_kernels.stretch`), `labels` and `person_images`.

    An unreadable image has side 0. Small images are enlarged later, on the device, which spares the CPUs.
    """
    rows = max([1, *(shards.blocks[block].count for block in blocks)])
    workers = min(workers, len(blocks), max(1, MOST_BYTES // (rows * size * size * 3)))
    if workers:
        yield from _in_workers(shards, blocks, (rows, size, size, 3), workers, pin)
        return
    for block in blocks:
        canvas = torch.empty(shards.blocks[block].count, size, size, 3, dtype=torch.uint8, pin_memory=pin)
        yield {"canvas": canvas, **_tensors(_decode(shards, block, canvas.numpy()), pin)}


def _decode(shards: ShardSet, block: int, canvas: np.ndarray) -> Columns:
    """Overwrite the first rows of `canvas`, and return the rest of the block."""
    samples = shards.read(block)
    sides = np.zeros(len(samples), np.int32)
    for row, sample in enumerate(samples):
        side = 0
        if (pixels := decode_square(sample.data, canvas.shape[1], shards.manifest.fit)) is not None:
            side = sides[row] = len(pixels)
            canvas[row, :side, :side] = pixels
        canvas[row, side:] = canvas[row, :side, side:] = 0
    return {
        "sides": sides,
        "labels": np.array([sample.label for sample in samples], np.int64),
        "person_images": np.array([sample.person_images or 1 for sample in samples], np.int64),
    }


def _tensors(columns: Columns, pin: bool) -> Tensors:
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    return {name: tensor.pin_memory() for name, tensor in tensors.items()} if pin else tensors


def _in_workers(
    shards: ShardSet, blocks: Sequence[int], shape: tuple[int, ...], count: int, pin: bool
) -> Iterator[Tensors]:
    idle: SimpleQueue[_Worker] = SimpleQueue()
    card = torch.cuda.current_device() if pin else -1

    def fetch(block: int) -> Tensors:
        worker = idle.get()
        try:
            with torch.cuda.device(card):  # A new thread would otherwise pin through the first card.
                return worker.fetch(block, pin)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as threads, ExitStack() as stack:
        pipes: list[Connection] = []
        for _ in range(count):
            idle.put(stack.enter_context(closing(_Worker(shards, shape, pipes))))
        ahead = deque(threads.submit(fetch, block) for block in blocks[: count + 1])
        for block in blocks[count + 1 :]:
            decoded = ahead.popleft().result()
            ahead.append(threads.submit(fetch, block))
            yield decoded
        while ahead:
            yield ahead.popleft().result()


class _Worker:
    """Each end of its pipe is open in one process only, so the death of either side ends the other's wait."""

    def __init__(self, shards: ShardSet, shape: tuple[int, ...], pipes: list[Connection]) -> None:
        """`pipes` holds the parent's ends for the workers so far, and gains this one's."""
        try:
            self._canvas = np.ndarray(shape, np.uint8, mmap.mmap(-1, int(np.prod(shape))))
            self._pipe, theirs = multiprocessing.Pipe()
            pipes.append(self._pipe)
            arguments = shards, self._canvas, theirs, pipes
            self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
        except OSError as error:
            raise UserError(f"A decoding worker cannot start ({error}). Lower --workers; 0 needs none.") from None
        theirs.close()

    def fetch(self, block: int, pin: bool) -> Tensors:
        try:
            self._pipe.send(block)
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise UserError(
                "A decoding worker died, most likely for want of memory. Run the same command with fewer --workers."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        decoded = self._canvas[: len(reply["sides"])]
        canvas = torch.empty(decoded.shape, dtype=torch.uint8, pin_memory=pin)
        np.copyto(canvas.numpy(), decoded)
        return {"canvas": canvas, **_tensors(reply, pin)}

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(shards: ShardSet, canvas: np.ndarray, pipe: Connection, parents: list[Connection]) -> None:
    gc.freeze()  # The parent's garbage may hold GPU tensors, which a forked process cannot free.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for end in parents:
        end.close()
    with suppress(EOFError, ConnectionError):
        while True:
            block = pipe.recv()
            try:
                reply: Columns | Exception = _decode(shards, block, canvas)
            except (ShardError, OSError) as error:
                reply = error
            pipe.send(reply)
