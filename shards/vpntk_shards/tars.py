"""Writing samples into tars, block by block, and reading such a block back."""

import hashlib
import os
import re
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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
_TYPE = 156
_PREFIX = 345
_IMAGE_NAME = re.compile(rb"(\d{9})\.(?:jpg|png)\0")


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


def parse_own_block(data: bytes, class_count: int) -> list[Sample] | None:
    """The samples of a block that holds what `pack` writes and nothing else, without `tarfile`. Otherwise None."""
    samples: list[Sample] = []
    start = 0
    while name := _IMAGE_NAME.match(data, start):
        image, start = _contents(data, start)
        if image is None or not data.startswith(name[1] + b".cls\0", start):
            return None
        label, start = _contents(data, start)
        if label is None or not label.isdigit() or len(label) > len(str(class_count)) or int(label) >= class_count:
            return None
        samples.append(Sample(name[1].decode(), image, int(label)))
    is_whole = start <= len(data) and not data[start:].strip(b"\0")
    return samples if is_whole and len({sample.key for sample in samples}) == len(samples) else None


def _contents(data: bytes, start: int) -> tuple[bytes | None, int]:
    """The bytes of the member at `start`, if it is a plain file with a short name, and where the next one starts."""
    first = start + tarfile.BLOCKSIZE
    header = data[start:first]
    if first > len(data) or header[_TYPE] != tarfile.REGTYPE[0] or header[_PREFIX] or header[_SIZE].strip(b"01234567"):
        return None, start
    size = int(header[_SIZE], 8)
    return data[first : first + size], first + size + -size % tarfile.BLOCKSIZE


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
