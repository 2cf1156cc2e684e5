"""Writing samples into tars, block by block."""

import hashlib
import os
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import ShardError
from .limits import BLOCK_BYTES, BLOCK_SAMPLES
from .manifest import Block, Shard

_END_MARKER = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True, slots=True)
class Sample:
    key: str
    data: bytes
    label: int
    # How many images this sample's person has, over all classes and shards. 1 without persons.
    person_images: int = 1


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
    if len(name.encode()) > tarfile.LENGTH_NAME:
        raise ShardError(f"{name!r} is too long for a file in a tar. Shorten the name of its column.")
    header = tarfile.TarInfo(name)
    header.size = len(data)
    return header.tobuf(tarfile.USTAR_FORMAT, "utf-8") + data + bytes(-len(data) % tarfile.BLOCKSIZE)
