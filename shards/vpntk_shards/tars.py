"""Writing samples into tars, block by block."""

import hashlib
import os
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from .errors import ShardError
from .limits import BLOCK_BYTES, BLOCK_SAMPLES
from .manifest import Block, Shard

_END_MARKER = bytes(2 * tarfile.BLOCKSIZE)
# The digits of two fields in a USTAR header. Its checksum is the sum of its bytes.
_SIZE = slice(124, 135)
_CHECKSUM = slice(148, 154)
_BLANK_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_CHECKSUM = int(_BLANK_HEADER[_CHECKSUM], 8) - sum(_BLANK_HEADER[_SIZE])


def write_tar(folder: Path, number: int, first_key: int, samples: Iterable[Mapping[str, bytes]]) -> Shard:
    """Write the tar of that number, over any earlier attempt, and sync it. A sample is its files, by extension.

    One block is in memory at a time. Keys are running numbers, and headers hold no time or owner, so the same samples
    give the same bytes, whichever process writes them.
    """
    name = f"shard-{number:06d}.tar"
    blocks: list[Block] = []
    buffer = bytearray()
    count = 0
    with (folder / name).open("wb") as file:

        def end_block() -> None:
            blocks.append(Block(file.tell(), len(buffer), count, hashlib.sha256(buffer).hexdigest()))
            file.write(buffer)
            buffer.clear()

        for key, sample in enumerate(samples, first_key):
            if count == BLOCK_SAMPLES or len(buffer) >= BLOCK_BYTES:
                end_block()
                count = 0
            for extension, data in sample.items():
                buffer += _member(f"{key:09d}.{extension}", data)
            count += 1
        buffer += _END_MARKER
        end_block()
        file.flush()
        os.fsync(file.fileno())
        return Shard(name, file.tell(), tuple(blocks))


def _member(name: str, data: bytes) -> bytes:
    """What `tarfile` writes, in a fraction of the time: two headers cost it as much as decoding a small image."""
    encoded_name = name.encode()
    if len(encoded_name) > tarfile.LENGTH_NAME:
        raise ShardError(f"{name!r} is too long for a file in a tar. Shorten the name of its column.")
    size = b"%011o" % len(data)
    header = bytearray(_BLANK_HEADER)
    header[: len(encoded_name)] = encoded_name
    header[_SIZE] = size
    header[_CHECKSUM] = b"%06o" % (_BLANK_CHECKSUM + sum(encoded_name) + sum(size))
    return b"".join((header, data, bytes(-len(data) % tarfile.BLOCKSIZE)))


class TarWriter:
    """Writes WebDataset tars into a folder, with one block in memory at a time.

    Keys are running numbers, and headers hold no time or owner, so the same samples give the same bytes.
    """

    def __init__(self, folder: Path, shard_size: int) -> None:
        if shard_size < 1:
            raise ShardError(f"The shard size must be at least 1 image, not {shard_size}.")
        self.count = 0
        self._folder = folder
        self._shard_size = shard_size
        self._shards: list[Shard] = []
        self._blocks: list[Block] = []
        self._offset = 0
        self._buffer = bytearray()
        self._buffered = 0

    def add(self, extension: str, data: bytes, label: int) -> None:
        if self.count and self.count % self._shard_size == 0:
            self._end_shard()
        elif self._buffered == BLOCK_SAMPLES or len(self._buffer) >= BLOCK_BYTES:
            self._end_block()
        self._add_member(extension, data)
        self._add_member("cls", b"%d" % label)
        self._buffered += 1
        self.count += 1

    def finish(self) -> tuple[Shard, ...]:
        self._end_shard()
        return tuple(self._shards)

    @property
    def _name(self) -> str:
        return f"shard-{len(self._shards):06d}.tar"

    def _add_member(self, extension: str, data: bytes) -> None:
        header = tarfile.TarInfo(f"{self.count:09d}.{extension}")
        header.size = len(data)
        self._buffer += header.tobuf(tarfile.USTAR_FORMAT)
        self._buffer += data
        self._buffer += bytes(-len(data) % tarfile.BLOCKSIZE)

    def _end_block(self) -> None:
        with (self._folder / self._name).open("ab") as file:
            file.write(self._buffer)
        size = len(self._buffer)
        self._blocks.append(Block(self._offset, size, self._buffered, hashlib.sha256(self._buffer).hexdigest()))
        self._offset += size
        self._buffer, self._buffered = bytearray(), 0

    def _end_shard(self) -> None:
        self._buffer += _END_MARKER
        self._end_block()
        self._shards.append(Shard(self._name, self._offset, tuple(self._blocks)))
        self._blocks, self._offset = [], 0
