"""The working files of `pack`, through which the ranks share their work and a killed run goes on.

The source's rows are cut into chunks. Any rank converts a chunk into a file of bytes and a record of what it saw.
Any rank then writes a tar from those bytes. A record is written last, so that it stands for finished work.
"""

import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .atomic import write_file
from .errors import ShardError
from .images import Converted
from .manifest import Shard

CHUNK_ROWS = 256

_T = TypeVar("_T")
_CHECKSUM_BYTES = 4


class Entry(msgspec.Struct, array_like=True):
    """One row of a chunk. The image is without its bytes, which lie at `offset` in the chunk's file."""

    image: Converted
    offset: int
    size: int
    checksum: int


@dataclass(frozen=True)
class Spool:
    folder: Path

    def is_of(self, identity: str) -> bool:
        """Whether this is the work of a run with the same source and options."""
        path = self.folder / "identity"
        return path.is_file() and path.read_bytes() == identity.encode()

    def create(self, identity: str) -> None:
        write_file(self.folder / "identity", identity.encode())

    def remove(self) -> None:
        (self.folder / "identity").unlink()  # First, so that no run goes on from half of the files.
        shutil.rmtree(self.folder)

    def chunks_done(self) -> set[int]:
        return {int(path.stem) for path in self.folder.glob("[0-9]*.entries")}

    def add_chunk(self, chunk: int, images: Iterable[Converted]) -> None:
        entries = []
        with (self.folder / f"{chunk}.bytes").open("wb") as file:
            for image in images:
                data = image.data
                entries.append(Entry(replace(image, data=b""), file.tell(), len(data), zlib.crc32(data)))
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._save(f"{chunk}.entries", entries)

    def entries(self, chunk: int) -> list[Entry]:
        return self._load(f"{chunk}.entries", list[Entry])

    def read(self, rows: Sequence[int]) -> Iterator[tuple[Converted, bytes]]:
        """What was converted for each of these rows."""
        for chunk, its_rows in groupby(rows, lambda row: row // CHUNK_ROWS):
            entries = self.entries(chunk)
            path = self.folder / f"{chunk}.bytes"
            if not path.is_file():
                raise _damaged(path)
            with path.open("rb", buffering=0) as file:
                for row in its_rows:
                    entry = entries[row % CHUNK_ROWS]
                    data = os.pread(file.fileno(), entry.size, entry.offset)
                    if zlib.crc32(data) != entry.checksum:
                        raise _damaged(path)
                    yield entry.image, data

    def drop_bytes(self, chunk: int) -> None:
        (self.folder / f"{chunk}.bytes").unlink(missing_ok=True)

    def has_tars(self) -> bool:
        return any(self.folder.glob("[0-9]*.shard"))

    def add_tar(self, side: int, number: int, shard: Shard) -> None:
        self._save(f"{side}-{number}.shard", shard)

    def tar(self, side: int, number: int, folder: Path) -> Shard | None:
        """A tar that was finished, and that is still in its folder."""
        name = f"{side}-{number}.shard"
        if not (self.folder / name).is_file():
            return None
        shard = self._load(name, Shard)
        path = folder / shard.name
        return shard if path.is_file() and path.stat().st_size == shard.size else None

    def _save(self, name: str, value: object) -> None:
        data = msgspec.msgpack.encode(value, enc_hook=_plain_number)
        write_file(self.folder / name, _checksum(data) + data)

    def _load(self, name: str, kind: type[_T]) -> _T:
        stored = (self.folder / name).read_bytes()
        data = stored[_CHECKSUM_BYTES:]
        if _checksum(data) != stored[:_CHECKSUM_BYTES]:
            raise _damaged(self.folder / name)
        return msgspec.msgpack.decode(data, type=kind)


def _plain_number(number: Any) -> Any:
    return number.item()


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)


def _damaged(path: Path) -> ShardError:
    return ShardError(f"The working file {path} was damaged, so the unfinished work is removed. Run the command again.")
