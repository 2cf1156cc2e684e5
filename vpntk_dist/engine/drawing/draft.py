"""The hidden folder of an unfinished set. Nothing in it is trusted without its checksum."""

import glob
import logging
import secrets
import shutil
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import msgspec

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import sync, write_bytes
from vpntk_dist.engine.drawing.set_formats import Piece, Sample
from vpntk_shards.manifest import Shard

logger = logging.getLogger("vpntk")
#: A block's file begins with this for each row: where its bytes start, their length and their CRC.
_ENTRY = struct.Struct("<QQI")


@dataclass(frozen=True)
class Written:
    """What the end of the set needs to know of a finished shard."""

    tar: Shard | None
    kept: list[Sample]
    pieces: list[Piece]
    checksum: int


class Draft:
    def __init__(self, out: Path, key: str) -> None:
        """`key` covers all that the samples depend on."""
        self.out = out.resolve()
        self._prefix = f".{self.out.name}.unfinished-"
        self.folder = self.out.with_name(self._prefix + key)
        self.set = self.folder / "set"
        self._blocks = self.folder / "blocks"
        self._shards = self.folder / "shards"

    def make(self) -> None:
        for folder in (self.set, self._blocks, self._shards):
            folder.mkdir(parents=True, exist_ok=True)
        for other in self._all() - {self.folder}:
            logger.warning("%s is unfinished work with other settings. It is removed once this set is done.", other)

    def is_shared(self, ranks: Ranks) -> bool:
        """Whether every rank sees rank 0's folder."""
        sign = self.folder / ranks.broadcast(secrets.token_hex(8))
        ranks.main(sign.touch)
        return all(ranks.gather(sign.exists()))

    def save_block(self, number: int, samples: list[bytes]) -> None:
        """A block can be small and quick, so it gets checksums in place of a wait for the disk."""
        starts = accumulate(map(len, samples), initial=_ENTRY.size * len(samples))
        table = [_ENTRY.pack(start, len(data), zlib.crc32(data)) for start, data in zip(starts, samples, strict=False)]
        (self._blocks / str(number)).write_bytes(b"".join(table + samples))

    def block(self, number: int, rows: Iterable[int]) -> Iterator[bytes]:
        """Those of its rows, counted from its first. No others are read."""
        path = self._blocks / str(number)
        length = path.stat().st_size
        with path.open("rb") as file:
            for row in rows:
                file.seek(row * _ENTRY.size)
                start, size, checksum = _ENTRY.unpack(file.read(_ENTRY.size).ljust(_ENTRY.size, b"\0"))
                file.seek(min(start, length))
                data = file.read(min(size, length))
                if not data or zlib.crc32(data) != checksum:
                    raise OSError(f"{path} is damaged, and the same command will draw it again")
                yield data

    def saved_blocks(self, size: Callable[[int], int]) -> set[int]:
        """`size` gives a block's number of rows."""
        return _sound(self._blocks, lambda number: list(self.block(number, range(size(number)))))

    def drop_block(self, number: int) -> None:
        (self._blocks / str(number)).unlink(missing_ok=True)

    def save_shard(self, number: int, tar: Shard | None, kept: list[Sample], pieces: list[Piece]) -> None:
        written = Written(tar, kept, pieces, self._checksum(pieces))
        write_bytes(self._shards / str(number), msgspec.msgpack.encode(written))

    def shard(self, number: int) -> Written:
        return msgspec.msgpack.decode((self._shards / str(number)).read_bytes(), type=Written)

    def check_shard(self, number: int) -> None:
        """Raise OSError unless the set's files still hold what was written for it."""
        with suppress(FileNotFoundError):
            written = self.shard(number)
            if self._checksum(written.pieces) == written.checksum:
                return
        raise OSError(f"Files in {self.set} are missing or damaged, and the same command will draw them again")

    def saved_shards(self) -> set[int]:
        return _sound(self._shards, self.check_shard)

    def publish(self) -> None:
        for left_by_a_kill in self.set.glob(".*.partial"):
            left_by_a_kill.unlink()
        for path in (*self.set.iterdir(), self.set):
            sync(path)
        self.set.rename(self.out)
        sync(self.out.parent)

    def remove(self) -> None:
        for folder in self._all():
            shutil.rmtree(folder, ignore_errors=True)

    def _checksum(self, pieces: Sequence[Piece]) -> int:
        checksum = 0
        for name, start, length in pieces:
            with (self.set / name).open("rb") as file:
                file.seek(start)
                checksum = zlib.crc32(file.read(length), checksum)
        return checksum

    def _all(self) -> set[Path]:
        return set(self.out.parent.glob(f"{glob.escape(self._prefix)}*"))


def _sound(folder: Path, check: Callable[[int], object]) -> set[int]:
    numbers = set()
    for path in folder.glob("[0-9]*"):
        with suppress(OSError, ValueError, msgspec.DecodeError):
            check(int(path.name))
            numbers.add(int(path.name))
    return numbers
