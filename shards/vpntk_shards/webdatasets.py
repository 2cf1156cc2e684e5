"""WebDatasets that were written elsewhere: which tars are meant, what their labels are, and where their blocks end.

`webdataset` takes a cut tar, or one with a damaged header, for a short one, and lets repeated keys pass.
So the structure is checked here, once, and the blocks' checksums hold it fixed from then on.
"""

import hashlib
import io
import lzma
import math
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
from braceexpand import braceexpand

from .classes import class_indices, excerpt
from .errors import ShardError
from .files import IMAGE_EXTENSIONS, has_image_extension
from .limits import BLOCK_BYTES, BLOCK_SAMPLES, MAX_BLOCK_BYTES, MAX_TAR_HEADER_BYTES, MAX_TARS, check_file_size
from .manifest import Block, Shard
from .names import composed, number_text, tidied
from .persons import is_person_column
from .store import Store
from .tars import Sample

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
UNPACK = "unpack the tars, and give that folder to `vpntk pack`"
# A sample's files, by their extension.
Files = Mapping[str, bytes]

_T = TypeVar("_T")
_NOT_DATA = re.compile(r"^__[^/]*__(/|$)|(^|/)\.[^/]*$")
_LONGEST_INDEX = 19
_RANGE = re.compile(r"\{(-?\d{1,99})\.\.(-?\d{1,99})")
_EXTENDED_HEADERS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)
# Headers and checksums take two passes over each block. With this cache, a remote tar is fetched about once.
_CACHE = {"block_size": BLOCK_BYTES // 4, "cache_type": "blockcache", "cache_options": {"maxblocks": 8}}


def is_tar_name(name: str) -> bool:
    return name.endswith((".tar", *COMPRESSED)) and not name.rpartition("/")[2].startswith(".")


def named_tars(location: str | Path) -> tuple[str, list[str]] | None:
    """The folder and the names, if the location is one tar or a pattern such as `set-{000..099}.tar`."""
    folder, slash, pattern = str(location).rpartition("/")
    path = Path(location).expanduser()
    if path.is_dir() or not is_tar_name(pattern):
        return None
    folder = (folder or slash) or "."
    if "{" in folder and not Path(folder).expanduser().is_dir():
        raise ShardError(f"{location} has braces in a folder's name. Link the tars into one folder, and give that.")
    too_many = ShardError(f"{pattern} names more than {MAX_TARS:,} tars, which is the limit. Check its range.")
    # A range is expanded whole, however few of its names are taken.
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern)) > MAX_TARS:
        raise too_many
    try:
        names = [pattern] if path.is_file() else list(islice(braceexpand(pattern), MAX_TARS + 1))
    except ValueError as error:
        raise ShardError(f"The braces in {pattern} do not pair up. Write it like set-{{000..099}}.tar.") from error
    if len(names) > MAX_TARS:
        raise too_many
    return folder, list(dict.fromkeys(names))


class BoundedHeader(tarfile.TarInfo):
    """`tarfile` would read an extended header whole, whatever its size. This is its hook for subclasses."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in _EXTENDED_HEADERS:
            check_file_size(f"A header in {tar.name or 'the tar'!s}", self.size, MAX_TAR_HEADER_BYTES)
        return super()._proc_member(tar)  # type: ignore[misc]


class Labels:
    """A sample's class, from its own files and the declared classes alone."""

    def __init__(self, classes: Sequence[str], column: str | None = None) -> None:
        self.classes = classes
        self.column = column
        self._indices: dict[str, int] = {}

    def index(self, key: str, files: Files, where: str) -> int:
        """A number in `KEY.cls` is an index, as in every WebDataset. Any other label is read as a table's is."""
        text = label_of(key, files, self.column, where)
        if not text:
            raise ShardError(f"In {where}, {key!r} has an empty label. `vpntk pack` takes these tars without it.")
        if self.column is None and "cls" in files and text.isdecimal():
            if len(text) > _LONGEST_INDEX or int(text) >= len(self.classes):
                raise ShardError(
                    f"In {where}, {key}.cls holds {text[:20]!r}, which is not a class index from 0 to "
                    f"{len(self.classes) - 1}. List all classes, in index order. If such numbers are the classes' "
                    "names, give the tars to `vpntk pack`."
                )
            return int(text)
        if text not in self._indices:
            self._indices[text] = class_indices([text], self.classes)[0]
        return self._indices[text]


def label_of(key: str, files: Files, column: str | None, where: str) -> str:
    """The text of `KEY.cls`, or else the field `label` of `KEY.json`. A named column is always looked up there."""
    if column is None and "cls" in files:
        return _text(files["cls"].decode("utf-8-sig", errors="replace"))
    if "json" not in files:
        raise ShardError(
            f"In {where}, the sample {key!r} has no label. Each needs one KEY.cls or KEY.json next to its image, and "
            f"--label-column a KEY.json. If the labels are in a table or in folders' names, {UNPACK}."
        )
    return field_of(key, files, column or "label", "--label-column", where)


def field_of(key: str, files: Files, name: str, flag: str, where: str) -> str:
    """A field of the sample's `KEY.json`, as text. Empty for null."""
    try:
        fields = msgspec.json.decode(files.get("json", b"{}").decode("utf-8-sig"), type=dict[str, msgspec.Raw])
        if name not in fields:
            raise ShardError(
                f"In {where}, {key}.json has no field {name!r}. Give {flag} one of: {excerpt(list(fields))}. "
                f"If it is in a table instead, {UNPACK} with that table."
            )
        value = msgspec.json.decode(fields[name], type=str | int | float | bool | None)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ShardError(
            f"In {where}, {key}.json is not a JSON object with one text or number under {name!r}: {error}. "
            f"Correct it, or name another field with {flag}."
        ) from error
    return "" if value is None else _text(str(value))


def image_of(key: str, files: Files, where: str) -> bytes | None:
    """None for JSON by itself, which describes the set or a download that failed."""
    images = IMAGE_EXTENSIONS.intersection(files)
    if len(images) == 1:
        return files[next(iter(images))]
    if all(extension.endswith("json") for extension in files):
        return None
    found = ", ".join(f"{key}.{extension}" for extension in files)
    raise ShardError(
        f"In {where}, the sample {key!r} consists of {found}. Each needs one image and one KEY.cls or KEY.json, stored "
        f"as adjacent regular files, and a key ends at its first dot. Write the tars again (with --sort=name), or "
        f"{UNPACK}."
    )


def parse_block(data: bytes, labels: Labels, where: str) -> list[Sample]:
    return [sample for sample, _ in _samples(data, labels, where)]


def scan_tar(
    store: Store, name: str, labels: Labels, look: Callable[[Sample, Files], _T]
) -> tuple[Shard, dict[str, _T]]:
    """Check a tar, and cut it into blocks. Also gives what `look` makes of each sample, by its key."""
    return store.call(name, partial(_scan, name, store.url(name), labels, look))


def members(tar: tarfile.TarFile, where: str) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """The key, the extension and the header of each image and label. The tar must end as a whole one does."""
    from webdataset.tariterators import base_plus_ext

    for member in tar:
        check_file_size(f"{member.name} in {where}", member.size)
        if not _is_sample_member(member.name) or member.isdir():
            continue
        if not member.isreg() or member.issparse():
            raise ShardError(
                f"{member.name} in {where} is a link or a sparse file. "
                "Write the tar again with --dereference --hard-dereference, and without --sparse."
            )
        key, extension = base_plus_ext(member.name)
        if key is not None:
            yield key, extension.lower(), member
    stream: Any = tar.fileobj
    stream.seek(tar.offset)
    trailer = stream.read(BLOCK_BYTES)
    if len(trailer) < 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("its end marker is missing")
    if trailer.strip(b"\0") or stream.read(1):
        raise tarfile.ReadError(f"no valid header at byte {tar.offset}")


@contextmanager
def tar_errors(where: str, what: str = "cut or damaged", fix: str = "Restore it from a good copy.") -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ShardError(f"{where} is {what}: {' '.join(str(error.args[0]).split())}. {fix}") from error


def repeated_key(key: str, where: str) -> ShardError:
    return ShardError(f"{where} has a repeated key: {key} occurs twice. Give each sample of a tar its own key.")


def check_copies(homes: dict[object, str], name: str, marks: Mapping[str, object], where: str) -> None:
    """In a hand-made set, keys may start again in each tar. But one key with one picture in two is a copy."""
    for key, mark in marks.items():
        if (home := homes.setdefault((key, mark), name)) != name:
            raise ShardError(
                f"{where} has a repeated key with the same image: {key!r} is in {home} and again in {name}, "
                "so one image would count twice. Remove the copy."
            )


def _text(label: str) -> str:
    return number_text(composed(tidied(label)))


def _is_sample_member(name: str) -> bool:
    """Captions, other metadata and hidden files are passed over."""
    is_data = has_image_extension(name) or name.lower().endswith((".cls", ".json"))
    return (is_data or is_person_column(name.partition(".")[2].removesuffix(".txt"))) and not _NOT_DATA.search(name)


def _samples(data: bytes, labels: Labels, where: str) -> Iterator[tuple[Sample, Files]]:
    """Parse whole tar members. `webdataset` gets an open stream and decodes nothing, so it runs nothing."""
    from webdataset.tariterators import group_by_keys, tar_file_expander

    expanded = tar_file_expander([{"url": where, "stream": io.BytesIO(data)}], select_files=_is_sample_member)
    with tar_errors(where):
        try:
            groups = list(group_by_keys(expanded))
        except ValueError as error:
            raise repeated_key(str(error.args[0]).partition(": duplicate")[0], where) from error
    for group in groups:
        key = group["__key__"]
        files = {extension: value for extension, value in group.items() if not extension.startswith("__")}
        if (image := image_of(key, files, where)) is not None:
            yield Sample(key, image, labels.index(key, files, where)), files


def _scan(
    name: str, where: str, labels: Labels, look: Callable[[Sample, Files], _T], filesystem: Any, path: str
) -> tuple[Shard, dict[str, _T]]:
    blocks: list[Block] = []
    found: dict[str, _T] = {}
    start = 0
    fix = "Restore it from a good copy. If it is compressed, decompress it or give it to `vpntk pack`."
    with filesystem.open(path, "rb", **_CACHE) as file, tar_errors(where, "cut, damaged or compressed", fix):
        for end in _block_ends(file, int(filesystem.size(path)), where):
            check_file_size(f"A sample of {where}", end - start, MAX_BLOCK_BYTES)
            file.seek(start)
            data = file.read(end - start)
            if len(data) != end - start:
                raise tarfile.ReadError("unexpected end of data")
            samples = list(_samples(data, labels, where))
            for sample, files in samples:
                if sample.key in found:
                    raise repeated_key(repr(sample.key), where)
                found[sample.key] = look(sample, files)
            blocks.append(Block(start, len(data), len(samples), hashlib.sha256(data).hexdigest()))
            start = end
    return Shard(name, start, tuple(blocks)), found


def _block_ends(file: IO[bytes], size: int, where: str) -> Iterator[int]:
    start = 0
    count = 0
    last_key = None
    with tarfile.open(fileobj=file, mode="r:", tarinfo=BoundedHeader) as tar:
        for key, _, member in members(tar, where):
            if key != last_key:
                if count == BLOCK_SAMPLES or member.offset - start >= BLOCK_BYTES:
                    yield member.offset
                    start = member.offset
                    count = 0
                count += 1
                last_key = key
    yield size
