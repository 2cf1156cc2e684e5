"""A folder with a private and a public side, which one command at a time may fill."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vpntk_dist.common.locks import holding
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.common.storage import Json, read_json, require_empty, write_json


@contextmanager
def claimed(out: Path, record: str, kind: str, empty: Json, ranks: Ranks) -> Iterator[None]:
    """Lock a new folder, or one that has `private/RECORD` of this kind. A failure that made nothing leaves nothing."""
    private = out / "private"
    existed = out.exists()
    lock = private / "lock"

    def begin() -> None:
        if not ((private / record).exists() or lock.exists()):
            require_empty(out)
        out.mkdir(parents=True, exist_ok=True)
        private.mkdir(0o700, exist_ok=True)

    def start_record() -> None:
        if not (private / record).exists():
            write_json(private / record, kind, empty)
        read_json(private / record, kind)

    ranks.main(begin)
    with holding(lock, ranks, f"another command that is writing {out}", wait=False):
        try:
            ranks.main(start_record)
            yield
        except BaseException:
            if ranks.is_main and not (out / "public").exists() and set(private.iterdir()) <= {lock, private / record}:
                with suppress(OSError):
                    for file in private.iterdir():
                        file.unlink()
                    for folder in (private,) if existed else (private, out):
                        folder.rmdir()
            raise
