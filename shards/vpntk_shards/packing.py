"""`pack`: from a source of labelled images to shards.

Rank 0 lists the source. All ranks convert its images into the spool. Rank 0 gives each row its place, and all ranks
write the tars. No step depends on who did the one before, so the shards are the same on any number of ranks.
"""

import hashlib
import logging
import math
import shutil
import warnings
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .atomic import free_path, resumable_folders, write_errors
from .classes import class_indices
from .contact_sheet import COLUMNS, MOST_CLASSES, USUAL_SIZE, ContactSheet
from .errors import ShardError
from .files import CONTACT_SHEET
from .hashes import Hashes, HashList
from .images import Converted, Reading, convert
from .images.picture import NO_PIXELS
from .limits import check_shard_size
from .manifest import Manifest
from .names import composed
from .persons import Owners
from .report import Findings, PackReport
from .sources import Options, Source, open_source
from .spool import CHUNK_ROWS, Spool
from .state import source_state, stamp
from .tars import write_tar
from .threads import ALONE, Team, in_threads, run_of

logger = logging.getLogger("vpntk")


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
    by: Sequence[str] | None = None,
    unlabelled: bool = False,
    negative: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    path_prefix: str | None = None,
    person_pattern: str | None = None,
    person_ids: str | None = None,
    fit: str = "crop",
    allow_flat: bool = False,
    size: int = USUAL_SIZE,
    team: Team = ALONE,
) -> PackReport:
    """Pack labelled images into WebDataset tars with a manifest. The output appears whole, or not at all.

    After a kill, the same call goes on where it stopped.

    Args:
        source: Class folders, a CelebA root, an image folder with `labels`, Parquet, or a MedMNIST `.npz`.
        out: A new or empty folder. It gets mode 0700.
        task: A finding or attribute, whose absence and presence are the classes; for CelebA also `gender` or `hair`.
            It declares the classes.
        split: `train`, `valid`, `test` or `all`, where the source has splits. The default is `train`.
        labels: A table of files and labels: CSV, TSV, JSON(L), Parquet or xlsx. For a Parquet source, a column's name.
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
        by: Further columns that divide the classes: `site`, with values `site=A,B`, or with bins `age:40,65`.
        unlabelled: Read no labels. The images are one class, or those that `by` makes.
        negative: Which of the cells `0`, `-1` and `blank` mean no under `task`. The others leave an image out.
        exclude: Patterns for files or folders to leave out, such as `*_mask.png`.
        path_prefix: What a table's paths have before the source's own, or `*` to go by the files' names alone.
        person_pattern: A regular expression whose first group finds each image's person in its path.
        person_ids: `exact` or `loose`: whether ids such as `007` and `7` are two persons or one.
        fit: `crop` keeps an image's central square, and `pad` puts all of it into a black one.
        allow_flat: Take the source even if most of its pictures show next to nothing.
        size: The side at which the contact sheet shows the images. The shards keep their own size.
        team: The processes that share the work. Each of them makes this call.
    """
    options = Options.of(locals())
    reading = Reading.from_json({"range": range, "bands": bands, "grey": grey or len(bands or ()) == 1, "fit": fit})
    check_shard_size(shard_size)

    def prepare() -> _Order:
        outs = _outputs(out, test_out, test_fraction)
        found = open_source(source, options)
        blank = Manifest(
            classes=tuple(found.classes),
            count=0,
            classes_declared=options.declares_classes,
            ledger=ledger_path(ledger),
            grey=reading.grey,
            range=reading.range,
            bands=reading.bands,
            fit=reading.fit,
        )
        return _Order(
            location=source,
            source=found,
            labels=class_indices(found.labels, blank.classes),
            blank=blank,
            outs=outs,
            rules=_Rules(options, reading, shard_size, test_fraction, copies_as_one),
            min_readable=min_readable,
            allow_flat=allow_flat,
            sheet_size=size,
        )

    with warnings.catch_warnings(action="ignore"):  # Decoders warn of every odd tag.
        return _carry_out(team.main(prepare), team)


def ledger_path(ledger: str | Path | None) -> str | None:
    return None if ledger is None else str(Path(ledger).expanduser().resolve())


@dataclass(frozen=True)
class _Rules:
    """The options that decide what the tars hold. A run goes on only from one with the same."""

    options: Options
    reading: Reading
    shard_size: int
    test_fraction: float | None
    copies_as_one: bool


@dataclass(frozen=True, kw_only=True)
class _Order:
    """What rank 0 has listed, and tells the others."""

    location: str | Path
    source: Source
    # The class index of each row.
    labels: list[int]
    # The manifest, without its images.
    blank: Manifest
    # The main output, and the test output if there is one: the sides.
    outs: list[Path]
    rules: _Rules
    min_readable: float
    allow_flat: bool
    sheet_size: int

    @property
    def chunks(self) -> range:
        return range(math.ceil(len(self.labels) / CHUNK_ROWS))

    def rows(self, chunk: int) -> range:
        return range(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, len(self.labels)))


class _Side(NamedTuple):
    """The rows that go to one output, with their hashes."""

    rows: np.ndarray
    hashes: Hashes


class _Tar(NamedTuple):
    side: int
    number: int
    rows: np.ndarray


def _carry_out(order: _Order, team: Team) -> PackReport:
    """Rank 0 alone holds the drafts. Each step ends when all ranks have ended it."""
    with write_errors(order.outs[0]), ExitStack() as held:
        files = sum(team.gather(team.each(lambda: _stamps(order, team))))
        drafts = team.main(lambda: held.enter_context(resumable_folders(order.outs, mode=0o700)))
        spool = Spool(drafts[0] / ".work")
        done = team.main(lambda: _resume(spool, drafts, _identity(order, files)))
        team.each(lambda: _convert(order, spool, done, team))
        sides, report = team.main(lambda: _place(order, spool, drafts[0]))
        tars = _cut(sides, order.rules.shard_size)
        team.each(lambda: _write(order, spool, drafts, tars, team))

        def finish() -> None:
            for side, draft in enumerate(drafts):
                shards = [spool.tar(side, tar.number, draft) for tar in tars if tar.side == side]
                if None in shards:
                    raise ShardError(f"A tar has gone from {draft} while it was packed. Run the command again.")
                manifest = replace(order.blank, count=len(sides[side].rows), shards=tuple(filter(None, shards)))
                manifest.with_hashes(sides[side].hashes, draft).save(draft)
            spool.remove()
            held.close()

        team.main(finish)
    return report


def _stamps(order: _Order, team: Team) -> int:
    """A sum over the size and the time of change of this rank's share of the files."""
    source = order.source
    if source.root is None:
        return int(source_state(order.location), 16) if team.rank == 0 else 0
    mine = order.chunks[team.rank :: team.size]
    return sum(stamp(source.root, source.names[rows.start : rows.stop]) for rows in map(order.rows, mine))


def _identity(order: _Order, files: int) -> str:
    """A digest of the rows, the rules, and the stamps of all `files`."""
    source = order.source
    record = [field.name for field in fields(Converted)]
    digest = hashlib.sha256(repr((files, record, order.rules, order.blank.classes, order.outs)).encode())
    for column in (source.names, order.labels, source.persons):
        digest.update(repr(column).encode())
    return digest.hexdigest()


def _resume(spool: Spool, drafts: list[Path], identity: str) -> set[int]:
    """The chunks that an earlier run has converted. Its work is removed if it had another source or other options."""
    if spool.is_of(identity):
        logger.info("Going on with the unfinished work in %s", drafts[0])
        return spool.chunks_done()
    for path in (path for draft in drafts for path in list(draft.iterdir())):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    spool.create(identity)
    return set()


def _convert(order: _Order, spool: Spool, done: set[int], team: Team) -> None:
    """Decode, check and hash this rank's share of the images."""
    source = order.source
    rules = order.rules
    if not spool.folder.is_dir():
        raise ShardError(f"Rank {team.rank} cannot see {spool.folder.parent}. Put --out on a shared disk.")
    left = [chunk for chunk in order.chunks if chunk not in done]
    # Taking turns evens out folders of large and of small files. Containers are read in runs, to open fewer of them.
    mine = left[team.rank :: team.size] if source.root else run_of(left, team)
    rows = [row for chunk in mine for row in order.rows(chunk)]

    def work(item: tuple[int, bytes]) -> tuple[Converted, str]:
        row, data = item
        needs_id = source.ids is not None and not source.ids[row]
        digest = hashlib.sha256(data).hexdigest()[:32] if needs_id else ""
        return convert(source.names[row], data, rules.reading), digest

    images = in_threads(work, zip(rows, source.images(rows), strict=True))
    # Rank 0 shows the progress of all, by its own.
    scale = sum(len(order.rows(chunk)) for chunk in left) / max(len(rows), 1)
    with closing(images), team.progress("pack", round(scale * len(rows)), "image") as progress:
        for chunk in mine:
            count = len(order.rows(chunk))
            spool.add_chunk(chunk, islice(images, count))
            progress.update(round(scale * count))


def _place(order: _Order, spool: Spool, draft: Path) -> tuple[list[_Side], PackReport]:
    """Go through what was seen of every row, in order, and give each its side. No image's bytes are needed."""
    source = order.source
    rules = order.rules
    findings = Findings()
    owners = Owners(source.persons, rules.options.no_persons, rules.options.person_ids)
    rows = [array("q") for _ in order.outs]
    hashes = [HashList() for _ in order.outs]
    entries = chain.from_iterable(map(spool.entries, order.chunks))
    for row, (name, entry) in enumerate(zip(source.names, entries, strict=True)):
        image = entry.image
        if image.fault == NO_PIXELS:
            findings.no_scans.append(name)
            continue
        findings.add(name, image)
        person = owners.of(row, name, image)
        if rules.copies_as_one and owners.is_copy(name, image, person, order.labels[row]):
            continue
        is_test = False
        if rules.test_fraction is not None:
            id_ = name if source.ids is None else source.ids[row] or entry.digest
            # With one copy kept, its name would depend on which others there are.
            unit = person or (f"{image.content:x}" if rules.copies_as_one else id_)
            is_test = _position(unit) < rules.test_fraction
        rows[is_test].append(row)
        # Among persons, only an unreadable DICOM file has none. It adds nothing, and so is a unit of its own.
        hashes[is_test].add(image.content, image.stored, person or f"\0{name}")
    findings.check(order.min_readable, order.allow_flat)
    if not findings.count:
        raise ShardError(
            f"{order.location} holds only DICOM objects that are no scans, such as reports. Check the path."
        )
    if not all(rows):
        raise ShardError(
            f"--test-fraction {rules.test_fraction} leaves one side empty. Choose one nearer to 0.5"
            + (", and check that the images are of several persons." if owners.are_known else ".")
            + (" Rows that share one file name go together; --copies-as-one goes by content." if source.ids else "")
        )
    sides = [_Side(np.array(its), found.finish(owners.are_known)) for its, found in zip(rows, hashes, strict=True)]
    main = sides[0]
    labels = np.array(order.labels)[main.rows]
    if not spool.has_tars():  # Otherwise the sheet is there, and the bytes for it may be gone.
        _draw_sheet(order, spool, main, labels).save(draft)
    manifest = order.blank.with_summary(main.hashes)
    return sides, PackReport(
        count=len(main.rows),
        test_count=sum(map(len, rows[1:])),
        classes=list(manifest.classes),
        class_counts=np.bincount(labels, minlength=len(manifest.classes)).tolist(),
        persons=manifest.persons,
        missing=source.missing,
        left_out=source.left_out,
        skipped=source.skipped + findings.no_scans,
        copies_dropped=findings.count - sum(map(len, rows)),
        linked=source.linked,
        contact_sheet=str(order.outs[0] / CONTACT_SHEET),
        **findings.summary(manifest, source.all_notes()),
    )


def _draw_sheet(order: _Order, spool: Spool, side: _Side, labels: np.ndarray) -> ContactSheet:
    """Only the pictures that the sheet will keep are read: those with the lowest hashes, in the first classes."""
    sheet = ContactSheet(order.blank.classes, order.sheet_size)
    readable = side.hashes.readable
    for label in range(min(len(order.blank.classes), MOST_CLASSES)):
        its = np.flatnonzero(readable & (labels == label))
        _, lowest = np.unique(side.hashes.content[its], return_index=True)
        for image, data in spool.read(sorted(side.rows[its[lowest[:COLUMNS]]].tolist())):
            sheet.add(replace(image, data=data), label)
    return sheet


def _cut(sides: list[_Side], shard_size: int) -> list[_Tar]:
    """The tars of all sides, in the order of their first rows, so that neighbours draw on the same chunks."""
    tars = [
        _Tar(side, number, rows[start : start + shard_size])
        for side, (rows, _) in enumerate(sides)
        for number, start in enumerate(range(0, len(rows), shard_size))
    ]
    return sorted(tars, key=lambda tar: tar.rows[0])


def _write(order: _Order, spool: Spool, drafts: list[Path], tars: list[_Tar], team: Team) -> None:
    """Write this rank's share of the tars. A chunk's bytes go once it is clear that no tar needs them any more."""
    chunks = [np.unique(tar.rows // CHUNK_ROWS).tolist() for tar in tars]
    readers = Counter(chain.from_iterable(chunks))
    mine = run_of(range(len(tars)), team)
    with team.progress("write", len(mine), "tar") as progress:
        for at in mine:
            side, number, _ = tar = tars[at]
            if spool.tar(side, number, drafts[side]) is None:
                rows = tar.rows.tolist()
                samples = (
                    {image.extension: data, "cls": b"%d" % order.labels[row]}
                    for row, (image, data) in zip(rows, spool.read(rows), strict=True)
                )
                spool.add_tar(side, number, write_tar(drafts[side], number, number * order.rules.shard_size, samples))
            readers.subtract(chunks[at])
            for chunk in chunks[at]:
                if not readers[chunk]:
                    spool.drop_bytes(chunk)
            progress.update(1)


def _outputs(out: str | Path, test_out: str | Path | None, test_fraction: float | None) -> list[Path]:
    if test_out is None and test_fraction is None:
        return [free_path(out)]
    if test_out is None or test_fraction is None:
        raise ShardError("--test-fraction and --test-out go together. Give both or neither.")
    if not 0 < test_fraction < 1:
        raise ShardError(f"--test-fraction must lie between 0 and 1, such as 0.2, not {test_fraction}.")
    main = free_path(out)
    test = free_path(test_out)
    if main.is_relative_to(test) or test.is_relative_to(main):
        raise ShardError("--out and --test-out overlap. Give two separate folders.")
    return [main, test]


def _position(unit: str) -> float:
    """A number in [0, 1) that depends on this unit alone, so that adding or removing one moves no other."""
    return int.from_bytes(hashlib.sha256(composed(unit).encode(errors="surrogateescape")).digest()[:6]) / 2**48
