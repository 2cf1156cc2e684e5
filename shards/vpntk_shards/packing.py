"""`pack`: from a source of labelled images to shards."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from .atomic import free_path, new_folders, write_errors
from .classes import class_indices
from .errors import ShardError
from .hashes import UNREADABLE, HashList
from .images import content_hash, storable
from .limits import checked_classes
from .manifest import Manifest
from .names import composed
from .persons import with_persons
from .report import Findings, PackReport
from .sources import Options, Source, open_source
from .sources.links import without_links
from .tars import TarWriter


def pack(
    source: str | Path,
    out: str | Path,
    *,
    task: str | None = None,
    split: str | None = None,
    labels: str | Path | None = None,
    classes: Sequence[str] | None = None,
    persons: str | Path | None = None,
    shard_size: int = 4096,
    test_fraction: float | None = None,
    test_out: str | Path | None = None,
    ledger: str | Path | None = None,
    grey: bool = False,
    copies_as_one: bool = False,
    min_readable: float = 0.5,
    keep_links: bool = False,
) -> PackReport:
    """Pack labelled images into WebDataset tars with a manifest. The output appears whole, or not at all.

    Args:
        source: Class folders, a CelebA root, an image folder with `labels`, Parquet, or a MedMNIST `.npz`.
        out: A new or empty folder. It gets mode 0700.
        task: For CelebA's attributes: `gender`, `hair` or the name of one. It declares the classes.
        split: `train`, `valid` or `test`, where the source has splits. The default is `train`.
        labels: A table with the columns `file`, `label` and, if known, `person`. For Parquet, a column's name.
        classes: The class names in index order. This declares them, and keeps those without images.
        persons: A table of files and persons. For Parquet, it may be a column's name.
        shard_size: Images in each tar.
        test_fraction: The expected share of images, or of persons if they are known, that goes to `test_out`.
        test_out: A second new or empty folder.
        ledger: The ledger that releases from these shards are charged to. Only its path is recorded.
        grey: Mark the set as grey, so that it is read as one channel.
        copies_as_one: Pack each picture once, so that all its copies are one unit.
        min_readable: Refuse the source if a smaller share of its images can be read.
        keep_links: Pack a file once for each link to it. This is for benchmarks: such an image counts several times.
    """
    outs = _outputs(out, test_out, test_fraction)
    declared = None if classes is None else checked_classes(classes)
    found = open_source(source, Options(task, split, _path(labels), _path(persons), declared is not None))
    found = found if keep_links else without_links(found)
    names = declared or checked_classes(found.classes)
    indices = class_indices(found.labels, names)
    findings = Findings()
    with write_errors(outs[0]), new_folders(outs, mode=0o700) as stages:
        writers = [TarWriter(stage, shard_size) for stage in stages]
        hashes = [HashList() for _ in stages]
        members = _write(found, indices, writers, hashes, test_fraction, copies_as_one, findings)
        findings.require_readable(len(indices), min_readable)
        manifests = []
        for stage, writer, hashed, rows in zip(stages, writers, hashes, members, strict=True):
            if not rows:
                raise ShardError(f"--test-fraction {test_fraction} leaves one side empty. Choose one nearer to 0.5.")
            manifest = Manifest(
                classes=names,
                count=len(rows),
                classes_declared=declared is not None or task is not None,
                ledger=ledger_path(ledger),
                grey=grey,
                shards=writer.finish(),
            )
            owners = None if found.persons is None else [found.persons[row] for row in rows]
            if owners is not None:
                manifest = with_persons(manifest, owners)
            manifest = hashed.finish(owners).save(stage, manifest)
            manifest.save(stage)
            manifests.append(manifest)
    class_counts = [0] * len(names)
    for row in members[0]:
        class_counts[indices[row]] += 1
    return PackReport(
        count=manifests[0].count,
        test_count=sum(map(len, members[1:])),
        classes=list(names),
        class_counts=class_counts,
        persons=manifests[0].persons,
        missing=found.missing,
        left_out=found.left_out,
        skipped=found.skipped,
        unreadable=findings.unreadable,
        duplicates=findings.duplicates,
        most_copies=manifests[0].most_copies or 0,
        copies_dropped=len(indices) - sum(map(len, members)),
        linked=found.linked,
    )


def ledger_path(ledger: str | Path | None) -> str | None:
    return None if ledger is None else str(Path(ledger).expanduser().resolve())


def _path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _outputs(out: str | Path, test_out: str | Path | None, test_fraction: float | None) -> list[Path]:
    if test_out is None and test_fraction is None:
        return [free_path(out)]
    if test_out is None or test_fraction is None:
        raise ShardError("--test-fraction and --test-out go together. Give both or neither.")
    if not 0 < test_fraction < 1:
        raise ShardError(f"--test-fraction must lie between 0 and 1, such as 0.2, not {test_fraction}.")
    main, test = free_path(out), free_path(test_out)
    if main.is_relative_to(test) or test.is_relative_to(main):
        raise ShardError("--out and --test-out overlap. Give two separate folders.")
    return [main, test]


def _write(
    source: Source,
    indices: list[int],
    writers: list[TarWriter],
    hashes: list[HashList],
    test_fraction: float | None,
    copies_as_one: bool,
    findings: Findings,
) -> list[list[int]]:
    """Give each image to the main writer or the test writer. Returns the source's rows that each got."""
    members: list[list[int]] = [[] for _ in writers]
    first: dict[int, int] = {}
    with tqdm(source.images, total=len(indices), desc="pack", unit="image", disable=None) as images:
        for row, (name, label, data) in enumerate(zip(source.names, indices, images, strict=True)):
            stored, digest = storable(name, data), content_hash(data)
            findings.add(name, digest)
            if copies_as_one and digest != UNREADABLE and first.setdefault(digest, row) != row:
                continue
            side = 0
            if test_fraction is not None:
                unit = source.persons[row] if source.persons else source.ids[row] if source.ids else name
                unit = unit or hashlib.sha256(data).hexdigest()[:32]
                side = int(_position(unit) < test_fraction)
            extension, data = stored or ("jpg", data)
            writers[side].add(extension, data, label)
            hashes[side].add(digest, digest)
            members[side].append(row)
    return members


def _position(unit: str) -> float:
    """A number in [0, 1) that depends on this unit alone, so that adding or removing one moves no other."""
    return int.from_bytes(hashlib.sha256(composed(unit).encode(errors="surrogateescape")).digest()[:6]) / 2**48
