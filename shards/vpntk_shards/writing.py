"""Writing arrays, such as synthetic images, as shards or as class folders."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from .atomic import write_errors
from .errors import ShardError
from .images import encode_png
from .limits import check_shard_size, checked_classes
from .manifest import Manifest, Shard
from .names import folder_name
from .tars import write_tar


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
    check_shard_size(shard_size)
    samples = iter(samples)
    shards = [
        write_shard(chain([first], islice(samples, shard_size - 1)), out, len(names), number, number * shard_size)
        for number, first in enumerate(samples)
    ]
    return write_manifest(shards or [write_shard([], out, len(names), 0, 0)], out, names, extra=extra, grey=grey)


def write_shard(
    samples: Iterable[tuple[np.ndarray, int]],
    out: Path,
    class_count: int,
    number: int,
    first_key: int,
    *,
    members: Sequence[Mapping[str, bytes]] = (),
) -> Shard:
    """One tar of `write_shards`, so that each rank can write its own. `first_key` counts the images before it.

    `members` gives, for each class, further files of its samples by their extension, such as `site.txt`.
    """
    files = (
        {"png": data, "cls": b"%d" % label, **(members[label] if members else {})}
        for data, label in _encoded(samples, class_count)
    )
    with write_errors(out):
        return write_tar(out, number, first_key, files)


def write_manifest(
    shards: Sequence[Shard],
    out: Path,
    classes: Sequence[str],
    *,
    extra: dict[str, Any] | None = None,
    grey: bool = False,
) -> Manifest:
    """Complete a set whose tars `write_shard` has written."""
    manifest = Manifest(
        classes=checked_classes(classes),
        count=sum(block.count for shard in shards for block in shard.blocks),
        classes_declared=True,
        extra=extra or {},
        grey=grey,
        shards=tuple(shards),
    )
    with write_errors(out):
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
