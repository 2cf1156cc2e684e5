"""Where this user keeps the weights and generators that public files name only by a hash.

A release or a model may hold no path, and must never choose code to run. So it holds a key, and only what was
typed on this machine under that key is ever opened.
"""

from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from vpntk_dist.common.storage import digest, write_bytes

_typed_now: dict[str, str] = {}


def remember(key: str, name: str) -> None:
    _typed_now[key] = name
    with suppress(OSError):  # With a read-only home, the name has to be typed again.
        _file(key).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(_file(key), name.encode())


def recall(key: str) -> str | None:
    return _file(key).read_text("utf-8") if _file(key).exists() else _typed_now.get(key)


def _file(key: str) -> Path:
    return user_cache_path("vpntk") / "names" / digest(key)
