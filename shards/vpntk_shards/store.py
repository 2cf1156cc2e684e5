"""A folder of files, on this machine or behind an fsspec URL. Remote calls are retried."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .errors import ShardError
from .limits import refuse_special_file

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.25

_T = TypeVar("_T")


@dataclass(frozen=True)
class Store:
    """Holds no connection and no open file, so it can be pickled and used after a fork."""

    location: str

    @classmethod
    def at(cls, location: str | Path) -> "Store":
        text = str(location).removeprefix("file://")
        return cls(text.rstrip("/") if "://" in text else str(Path(text).expanduser().resolve()))

    @property
    def is_local(self) -> bool:
        return "://" not in self.location

    def url(self, name: str) -> str:
        return f"{self.location}/{name}"

    def call(self, name: str, action: Callable[[Any, str], _T]) -> _T:
        """Run `action(filesystem, path)` on one file. On a remote store, any failure starts it again from nothing."""
        import tenacity

        if self.is_local:
            refuse_special_file(self.url(name))
        filesystem, root = self._filesystem()
        attempts = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(1 if self.is_local else ATTEMPTS),
            wait=tenacity.wait_exponential(multiplier=FIRST_WAIT_SECONDS),
            retry=tenacity.retry_if_exception_type(Exception),
            reraise=True,
        )
        try:
            return attempts(action, filesystem, f"{root}/{name}")
        except ShardError:
            raise
        except FileNotFoundError as error:
            cause = "is missing" if self.is_local else "is missing or out of reach"
            raise ShardError(f"{self.url(name)} {cause}. Check the location, or restore it from a copy.") from error
        except Exception as error:  # Each store's client has its own exception types.
            raise ShardError(
                f"Cannot read {self.url(name)}: {str(error) or type(error).__name__}. "
                "Check that it can be reached and that you may read it, then try again."
            ) from error

    def names(self) -> list[str]:
        """What the folder holds, without hidden files."""
        paths = self.call("", lambda filesystem, path: filesystem.ls(path, detail=False))
        names = {path.rstrip("/").rpartition("/")[2] for path in paths}
        return sorted(name for name in names if not name.startswith("."))

    def tar_names(self) -> list[str]:
        return [name for name in self.names() if name.endswith(".tar")]

    def sizes(self, names: list[str]) -> list[int]:
        def size(name: str) -> int:
            return self.call(name, lambda filesystem, path: int(filesystem.size(path)))

        if self.is_local:
            with suppress(OSError):  # `call` words the error.
                return [Path(self.url(name)).stat().st_size for name in names]
            return [size(name) for name in names]
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(size, names))

    def _filesystem(self) -> tuple[Any, str]:
        import fsspec

        if self.is_local:
            return fsspec.filesystem("file"), self.location
        try:
            return fsspec.url_to_fs(self.location)
        except (ImportError, ValueError) as error:
            raise ShardError(
                f"Cannot open {self.location}: {error}. For http, s3 and gs, run: pip install 'vpntk[remote]'"
            ) from error
