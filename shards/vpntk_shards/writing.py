"""Writing arrays, such as synthetic images, as shards or as class folders."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .atomic import write_errors
from .errors import ShardError
from .images import encode_png
from .limits import checked_classes
from .manifest import Manifest
from .names import folder_name
from .tars import TarWriter


def write_shards(
    samples: Iterable[tuple[np.ndarray, int]],
    out: Path,
    classes: Sequence[str],
    *,
    shard_size: int = 4096,
    extra: dict[str, Any] | None = None,
    grey: bool = False,
) -> Manifest:
    """Write (uint8 `[h, w, 3]`, class index) pairs as PNG shards, with a manifest, into an existing empty folder.

    The same samples give the same bytes: no path or time is stored. `extra` is any JSON object, and `grey` marks
    the set as grey. An image of shape `[h, w, 1]` is stored with one channel.
    """
    names = checked_classes(classes)
    out = _empty_folder(out)
    writer = TarWriter(out, shard_size)
    with write_errors(out):
        for data, label in _encoded(samples, len(names)):
            writer.add("png", data, label)
        shards = writer.finish()
        manifest = Manifest(
            classes=names, count=writer.count, classes_declared=True, extra=extra or {}, grey=grey, shards=shards
        )
        manifest.save(out)
    return manifest


def write_folders(samples: Iterable[tuple[np.ndarray, int]], out: Path, classes: Sequence[str]) -> None:
    """Write the same pairs as `CLASS/NUMBER.png` into an existing empty folder.

    Unsafe characters in class names are percent-encoded, and `pack` decodes them again.
    """
    out = _empty_folder(out)
    folders = [out / folder_name(name) for name in checked_classes(classes)]
    with write_errors(out):
        for folder in folders:
            folder.mkdir()
        for number, (data, label) in enumerate(_encoded(samples, len(folders))):
            (folders[label] / f"{number:09d}.png").write_bytes(data)


def _empty_folder(out: Path) -> Path:
    out = Path(out).expanduser()
    if not out.is_dir() or any(out.iterdir()):
        raise ShardError(f"{out} is not an empty folder. Create one to write into.")
    return out


def _encoded(samples: Iterable[tuple[np.ndarray, int]], class_count: int) -> Iterator[tuple[bytes, int]]:
    for pixels, label in samples:
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or pixels.size == 0:
            raise ShardError(
                f"An image must be uint8 of shape [h, w, 3 or 1], not {pixels.dtype} {list(pixels.shape)}."
            )
        if not 0 <= label < class_count:
            raise ShardError(f"A label must be a class index from 0 to {class_count - 1}, not {label}.")
        yield encode_png(pixels), int(label)
