"""Files and folders that appear whole or not at all, and are on disk when the call returns."""

import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import ShardError


def write_file(path: str | Path, data: bytes | Iterator[bytes], *, mode: int = 0o666) -> None:
    """Create or replace a file in one step. The umask applies to `mode`. A failure removes the parents it made."""
    path = Path(path).expanduser()
    draft = _draft_of(path)
    with ExitStack() as undo:
        _make_parents(path, undo)
        undo.callback(draft.unlink, missing_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(data if isinstance(data, Iterator) else [data])
        _sync(draft)
        draft.replace(path)
        _sync(path.parent)
        undo.pop_all()


@contextmanager
def new_folder(out: str | Path, *, mode: int = 0o777) -> Iterator[Path]:
    """Yield a hidden, empty folder that becomes `out` if the body succeeds. `out` must be absent or empty."""
    with new_folders([out], mode=mode) as (draft,):
        yield draft


@contextmanager
def new_folders(outs: Sequence[str | Path], *, mode: int = 0o777) -> Iterator[list[Path]]:
    """`new_folder` for several outputs, of which all appear or none. A failure removes the parents it made."""
    paths = [Path(out).expanduser().resolve() for out in outs]
    drafts = [_draft_of(path) for path in paths]
    with ExitStack() as locks, ExitStack() as undo:
        for path, draft in zip(paths, drafts, strict=True):
            _make_parents(path, undo)
            _remove_abandoned_drafts(path)
            draft.mkdir(mode)
            undo.callback(shutil.rmtree, draft, ignore_errors=True)
            with suppress(OSError):  # Some network file systems cannot lock a folder.
                locks.enter_context(_locked(draft))
        yield drafts
        _publish(drafts, paths, undo)
        undo.pop_all()


@contextmanager
def resumable_folders(paths: Sequence[Path], *, mode: int = 0o777) -> Iterator[list[Path]]:
    """`new_folders`, whose drafts outlast a kill, an interrupt or a lost rank, and are yielded again as they were.

    A mistake in the input (a ValueError) or a failed write removes them.
    """
    drafts = list(map(_resumable_draft_of, paths))
    with ExitStack() as locks, ExitStack() as undo:
        for path, draft in zip(paths, drafts, strict=True):
            _make_parents(path, undo)
            draft.mkdir(mode, exist_ok=True)
            if draft.is_symlink():
                raise ShardError(f"{draft} is a link, where the unfinished work belongs. Remove it.")
            if draft.stat().st_mode & 0o777 & ~mode:
                draft.chmod(mode)
            try:
                locks.enter_context(_locked(draft))
            except BlockingIOError as error:
                raise ShardError(f"Another process is writing {path}. Wait for it, or end it.") from error
            except OSError:  # Some network file systems cannot lock a folder.
                pass
            undo.callback(shutil.rmtree, draft, ignore_errors=True)
        try:
            yield drafts
        except BaseException as error:
            if not isinstance(error, ValueError | OSError):
                undo.pop_all()
            raise
        # The first output appears last, so that it stands for all.
        _receipt_of(paths[0]).write_text("\n".join(map(_mark, drafts)))
        locks.callback(_receipt_of(paths[0]).unlink)
        _publish(drafts[::-1], paths[::-1], undo)
        undo.pop_all()


def take_back(first: Path, other: Path) -> None:
    """Make `other` a draft again, if `resumable_folders` was killed after it had appeared and before `first` did."""
    with suppress(FileNotFoundError):
        if _mark(other) in _receipt_of(first).read_text().splitlines() and _resumable_draft_of(first).is_dir():
            other.rename(_resumable_draft_of(other))


def _resumable_draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.resuming.partial")


def _receipt_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.renaming")


def _mark(folder: Path) -> str:
    """It outlasts a rename, but not a file that is added."""
    status = folder.stat()
    return f"{status.st_ino} {status.st_mtime_ns}"


def _publish(drafts: Sequence[Path], paths: Sequence[Path], undo: ExitStack) -> None:
    for draft in drafts:
        for written in (*draft.rglob("*"), draft):
            _sync(written)
    for path, draft in zip(paths, drafts, strict=True):
        draft.rename(path)  # Fails if something has been put there in the meantime.
        undo.callback(path.rename, draft)
        _sync(path.parent)


def free_path(out: str | Path) -> Path:
    """The absolute form of an output path, which must be local, and either absent or an empty folder."""
    if "://" in str(out):
        raise ShardError(f"The output {out} is a URL. Write to a local folder, and upload that.")
    path = Path(out).expanduser().resolve()
    with write_errors(path):
        if is_mount_point(path):
            raise ShardError(
                f"{out} is a mount point, and a finished folder cannot take its place. "
                f"Give a new folder inside it, such as {path / 'shards'}."
            )
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise ShardError(f"{out} already exists, and is never overwritten. Use it as it is, or give a new path.")
    return path


def is_mount_point(folder: Path) -> bool:
    """A bind mount may have its parent's device. Linux refuses a rename across one before it looks for the file."""
    absent = secrets.token_hex(16)
    try:
        (folder / absent).rename(folder.parent / absent)
    except OSError as error:
        return error.errno == errno.EXDEV or folder.is_mount()
    return False


@contextmanager
def write_errors(out: Path) -> Iterator[None]:
    """Turn an OSError into a ShardError that names the output."""
    try:
        yield
    except OSError as error:
        raise ShardError(
            f"Cannot write {out}: {error.strerror or error}. Check the path, its permissions and the free space."
        ) from error


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


def _make_parents(path: Path, undo: ExitStack) -> None:
    for parent in reversed(path.parents):
        if not parent.exists():
            parent.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, parent)
            _sync(parent.parent)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _remove_abandoned_drafts(path: Path) -> None:
    """A process that is killed leaves its draft behind, but not its lock."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
        with suppress(OSError), _locked(draft):
            shutil.rmtree(draft)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
