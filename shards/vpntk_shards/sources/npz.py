"""MedMNIST's `.npz`: `SPLIT_images` and `SPLIT_labels` arrays. Images are streamed, and nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np

from ..classes import UNLABELLED
from ..errors import ShardError
from ..images import encode_png
from ..limits import check_class_count, check_file_size, check_pixels, refuse_special_file
from ..names import SPLIT_NAMES
from .base import Options, Source

# The columns of ChestMNIST's labels.
_CHEST = (
    *("atelectasis", "cardiomegaly", "effusion", "infiltration", "mass", "nodule", "pneumonia", "pneumothorax"),
    *("consolidation", "edema", "emphysema", "fibrosis", "pleural", "hernia"),
)


def splits(path: Path) -> set[str]:
    return set(_prefixes(path))


def read(path: Path, options: Options) -> Source:
    options.refuse("an .npz file", "labels", "by")
    options.refuse_columns("an .npz file")
    prefixes = _prefixes(path, options.unlabelled)
    if not prefixes:
        raise ShardError(f"{path} is not in MedMNIST's layout. It needs the arrays train_images and train_labels.")
    split = options.chosen_split(prefixes, path)
    classes = [UNLABELLED] if options.unlabelled else _classes(path, prefixes.values(), options.task)
    places: list[tuple[str, int]] = []
    labels: list[int] = []
    for prefix in prefixes.values() if split is None else [prefixes[split]]:
        count = _count(path, prefix)
        its = [0] * count if options.unlabelled else _labels(path, prefix, options.task).tolist()
        if count != len(its):
            raise ShardError(f"{path} has {count} {prefix} images but {len(its)} labels. Give each image one label.")
        places += [(prefix, row) for row in range(count)]
        labels += its
    return Source(
        names=[f"{prefix}_{row}" for prefix, row in places],
        labels=[classes[label] for label in labels],
        images=partial(_images, path, places),
        classes=classes,
    )


def _count(path: Path, prefix: str) -> int:
    with _array(path, f"{prefix}_images") as (_, shape, dtype):
        if dtype != np.uint8 or len(shape) < 3 or shape[3:] not in ((), (1,), (3,)) or 0 in shape[1:]:
            raise ShardError(
                f"{prefix}_images in {path} is {dtype} {list(shape)}. It must be uint8 [n, h, w] or [n, h, w, 3]. "
                "Save volumes as slices."
            )
    check_pixels(f"Each image in {path}", shape[2], shape[1])
    return shape[0]


def _classes(path: Path, prefixes: Iterable[str], task: str | None) -> list[str]:
    """All splits get the same classes, even if one lacks the last."""
    if task is not None:
        return [f"not_{task}", task]
    count = 1 + max(int(_labels(path, prefix, task).max(initial=0)) for prefix in prefixes)
    check_class_count(count)
    return [str(number) for number in range(count)]


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    refuse_special_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except ShardError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ShardError(f"{path} is not a readable .npz file: {error}. Download or save it again.") from error


def _prefixes(path: Path, unlabelled: bool = False) -> dict[str, str]:
    with _archive(path) as archive:
        members = set(archive.namelist())
    arrays = ("images",) if unlabelled else ("images", "labels")
    return {split: name for name, split in SPLIT_NAMES.items() if all(f"{name}_{its}.npy" in members for its in arrays)}


@contextmanager
def _array(path: Path, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
    """An array's stream, placed at its first value, with its shape and type."""
    with _archive(path) as archive, archive.open(f"{name}.npy") as stream:
        first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        if fortran_order:
            raise ShardError(f"{name} in {path} is in Fortran order. Save np.ascontiguousarray({name}) instead.")
        yield stream, shape, dtype


def _labels(path: Path, prefix: str, task: str | None) -> np.ndarray:
    with _array(path, f"{prefix}_labels") as (stream, shape, dtype):
        if dtype.kind not in "iub" or len(shape) not in (1, 2) or 0 in shape[1:]:
            raise ShardError(
                f"{prefix}_labels in {path} is {dtype} {list(shape)}. It must hold an integer for each image, "
                "or a row of zeros and ones."
            )
        check_file_size(f"{prefix}_labels in {path}", math.prod(shape) * 8)
        labels = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype).astype(np.int64)
        labels = labels.reshape(shape[0], math.prod(shape[1:]))
    if labels.min(initial=0) < 0:
        raise ShardError(f"{prefix}_labels in {path} holds {labels.min()}. Number the classes from 0.")
    count = labels.shape[1]
    if count == 1:
        if task is not None:
            raise ShardError(f"{path} has one label for each image, so --task does not apply. Leave it out.")
        return labels[:, 0]
    if task is None and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    names = _CHEST if count == len(_CHEST) else ()
    columns = {**{str(column): column for column in range(count)}, **{name: at for at, name in enumerate(names)}}
    if (column := columns.get((task or "").lower())) is None:
        raise ShardError(
            f"{path} has several labels for each image. Choose one with --task: its column, from 0 to {count - 1}"
            + (f", or for ChestMNIST its name: {', '.join(names)}." if names else ".")
        )
    return (labels[:, column] > 0).astype(np.int64)


def _images(path: Path, places: Sequence[tuple[str, int]], rows: Sequence[int]) -> Iterator[bytes]:
    for prefix, its_places in groupby(map(places.__getitem__, rows), lambda place: place[0]):
        with _array(path, f"{prefix}_images") as (stream, shape, _):
            each = shape[1:] if shape[3:] == (3,) else shape[1:3]
            start = stream.tell()
            for _, row in its_places:
                stream.seek(start + row * math.prod(each))
                yield encode_png(np.frombuffer(stream.read(math.prod(each)), np.uint8).reshape(each))
