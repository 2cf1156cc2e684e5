"""`pack`: from a source of labelled images to shards."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from .atomic import free_path, new_folders, write_errors
from .classes import class_indices
from .contact_sheet import ContactSheet
from .errors import ShardError
from .files import CONTACT_SHEET
from .hashes import HashList
from .images import Converted, Reading, convert
from .images.picture import NO_PIXELS
from .limits import checked_classes
from .manifest import Manifest
from .names import composed
from .persons import Owners
from .report import Findings, PackReport
from .sources import Options, Source, open_source
from .sources.links import without_links
from .tars import TarWriter
from .threads import in_threads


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
    file_column: str | None = None,
    label_column: str | None = None,
    person_column: str | None = None,
    split_column: str | None = None,
    no_persons: bool = False,
    range: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    grey: bool = False,
    copies_as_one: bool = False,
    min_readable: float = 0.5,
    keep_links: bool = False,
) -> PackReport:
    """Pack labelled images into WebDataset tars with a manifest. The output appears whole, or not at all.

    Args:
        source: Class folders, a CelebA root, an image folder with `labels`, Parquet, or a MedMNIST `.npz`.
        out: A new or empty folder. It gets mode 0700.
        task: A finding or attribute, whose absence and presence are the classes; for CelebA also `gender` or `hair`.
            It declares the classes.
        split: `train`, `valid` or `test`, where the source has splits. The default is `train`.
        labels: A table of files and labels: CSV, TSV, JSONL, Parquet or xlsx. For a Parquet source, a column's name.
        classes: The class names in index order. This declares them, and keeps those without images.
        persons: A table of files and persons. For a Parquet source, it may be a column's name.
        shard_size: Images in each tar.
        test_fraction: The expected share of images, or of persons if they are known, that goes to `test_out`.
        test_out: A second new or empty folder.
        ledger: The ledger that releases from these shards are charged to. Only its path is recorded.
        file_column: The column of file names or ids, if it is not `file`.
        label_column: The column of labels, if it is not `label`; or `A,B,…`, for a column of flags for each class.
        person_column: The column of persons, if it is not `person`.
        split_column: The column of splits, if it is not `split`.
        no_persons: Take no persons from a column or from DICOM's `PatientID`.
        range: The values that become black and white. It is public, and replaces a DICOM file's window.
        bands: The bands, counted from 1, that become red, green and blue, or one that becomes grey.
        grey: Read the images as one channel.
        copies_as_one: Pack each picture once, so that all its copies are one unit.
        min_readable: Refuse the source if a smaller share of its images can be read.
        keep_links: Pack a file once for each link to it. This is for benchmarks: such an image counts several times.
    """
    outs = _outputs(out, test_out, test_fraction)
    reading = Reading.from_json({"range": range, "bands": bands, "grey": grey or len(bands or ()) == 1})
    declared = None if classes is None else checked_classes(classes)
    options = Options(
        task=task,
        split=split,
        labels=_path(labels),
        persons=_path(persons),
        classes=declared,
        file_column=file_column,
        label_column=label_column,
        person_column=person_column,
        split_column=split_column,
        no_persons=no_persons,
    )
    found = open_source(source, options)
    found = found if keep_links else without_links(found)
    blank = Manifest(
        classes=declared or checked_classes(found.classes),
        count=0,
        classes_declared=declared is not None or task is not None,
        ledger=ledger_path(ledger),
        grey=reading.grey,
        range=reading.range,
        bands=reading.bands,
    )
    indices = class_indices(found.labels, blank.classes)
    findings, sheet, owners = Findings(), ContactSheet(blank.classes), Owners(found.persons, no_persons)
    with (
        write_errors(outs[0]),
        new_folders(outs, mode=0o700) as drafts,
        warnings.catch_warnings(action="ignore"),  # Decoders warn of every odd tag.
    ):
        sides = [_Side(draft, shard_size, blank) for draft in drafts]
        for row, image, id_ in _converted(found, reading):
            name = found.names[row]
            findings.add(name, image)
            person = owners.of(row, name, image)
            if copies_as_one and owners.is_copy(name, image, person):
                continue
            # With one copy kept, its name would depend on which others there are.
            unit = person or (f"{image.content:x}" if copies_as_one else id_)
            is_test = test_fraction is not None and _position(unit) < test_fraction
            sides[is_test].add(image, indices[row], person)
            if not is_test:
                sheet.add(image, indices[row])
        findings.check(min_readable)
        if not findings.count:
            raise ShardError(f"{source} holds only DICOM objects without pixels, such as reports. Check the path.")
        if not all(side.writer.count for side in sides):
            raise ShardError(
                f"--test-fraction {test_fraction} leaves one side empty. Choose one nearer to 0.5"
                + (", and check that the images are of several persons." if owners.are_known else ".")
            )
        manifest, *_ = [side.finish(owners.are_known) for side in sides]
        sheet.save(drafts[0])
    return PackReport(
        count=manifest.count,
        test_count=sum(side.writer.count for side in sides[1:]),
        classes=list(manifest.classes),
        class_counts=sides[0].class_counts,
        persons=manifest.persons,
        missing=found.missing,
        left_out=found.left_out,
        skipped=found.skipped,
        copies_dropped=findings.count - sum(side.writer.count for side in sides),
        linked=found.linked,
        contact_sheet=str(outs[0] / CONTACT_SHEET),
        **findings.summary(manifest, found.all_notes()),
    )


def ledger_path(ledger: str | Path | None) -> str | None:
    return None if ledger is None else str(Path(ledger).expanduser().resolve())


class _Side:
    """The main output or the test output, while it is written."""

    def __init__(self, folder: Path, shard_size: int, blank: Manifest) -> None:
        self.writer = TarWriter(folder, shard_size)
        self.class_counts = [0] * len(blank.classes)
        self._folder, self._blank = folder, blank
        self._hashes = HashList()
        self._persons: list[str] = []

    def add(self, image: Converted, label: int, person: str) -> None:
        self.writer.add(image.extension, image.data, label)
        self.class_counts[label] += 1
        self._hashes.add(image.content, image.stored)
        self._persons.append(person)

    def finish(self, has_persons: bool) -> Manifest:
        manifest, persons = replace(self._blank, count=self.writer.count, shards=self.writer.finish()), None
        if has_persons:
            # Only an unreadable DICOM file has none. It adds nothing, and so is a unit of its own.
            persons = [person or f"\0{self._folder.name}{row}" for row, person in enumerate(self._persons)]
            manifest = manifest.with_persons(persons)
        manifest = manifest.with_hashes(self._hashes.finish(persons), self._folder)
        manifest.save(self._folder)
        return manifest


def _converted(source: Source, reading: Reading) -> Iterator[tuple[int, Converted, str]]:
    """Each image's row, its packed form, and the id that places it in a test split."""

    def work(item: tuple[int, bytes]) -> tuple[int, Converted, str]:
        row, data = item
        id_ = source.names[row] if source.ids is None else source.ids[row] or hashlib.sha256(data).hexdigest()[:32]
        return row, convert(source.names[row], data, reading), id_

    images = in_threads(work, enumerate(source.images(range(len(source.names)))))
    with tqdm(images, total=len(source.names), desc="pack", unit="image", disable=None) as bar:
        for row, image, id_ in bar:
            if image.fault == NO_PIXELS:
                source.skipped.append(source.names[row])
            else:
                yield row, image, id_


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


def _position(unit: str) -> float:
    """A number in [0, 1) that depends on this unit alone, so that adding or removing one moves no other."""
    return int.from_bytes(hashlib.sha256(composed(unit).encode(errors="surrogateescape")).digest()[:6]) / 2**48
