"""`pack`: from a source of labelled images to shards.

Rank 0 lists the source. All ranks convert its images into the spool. Rank 0 gives each row its place, and all ranks
write the tars. No step depends on who did the one before, so the shards are the same on any number of ranks.
"""

import hashlib
import logging
import math
import shutil
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .atomic import free_path, resumable_folders, take_back, write_errors
from .classes import class_indices
from .contact_sheet import COLUMNS, MOST_CLASSES, USUAL_SIZE, ContactSheet
from .contents import shard_hashes
from .errors import ShardError
from .files import CONTACT_SHEET
from .hashes import Hashes
from .images import Converted, Reading, convert
from .intake import Intake
from .limits import check_shard_size
from .manifest import Manifest
from .reading import open_shards
from .report import PackReport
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
    id_scope: str | None = None,
    keep: Sequence[str] | None = None,
    separator: str | None = None,
    drop_unknown: bool = False,
    without: str | Path | None = None,
    fit: str = "auto",
    allow_flat: bool = False,
    size: int = USUAL_SIZE,
    team: Team = ALONE,
) -> PackReport:
    """Pack labelled images into WebDataset tars with a manifest. The output appears whole, or not at all.

    After a kill, the same call goes on where it stopped.

    The keywords are the flags of `vpntk pack`, which `docs/reference/inputs.md` describes, and two more:

    Args:
        keep_links: Pack a file once for each link to it. This is for benchmarks: such an image counts several times.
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
            copies_declared=options.keeps("copies"),
            id_scope=id_scope,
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
            rules=_Rules(options, reading, shard_size, test_fraction),
            without=None if without is None else shard_hashes(open_shards(without)),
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
    # The pictures to leave out.
    without: Hashes | None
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
    most_copies: int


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
                rows, hashes, most_copies = sides[side]
                manifest = replace(order.blank, count=len(rows), most_copies=most_copies)
                replace(manifest, shards=tuple(filter(None, shards))).with_hashes(hashes, draft).save(draft)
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
    for column in (source.names, order.labels, source.persons, order.without and order.without.content.tobytes()):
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

    def work(item: tuple[int, bytes]) -> Converted:
        row, data = item
        return convert(source.names[row], data, rules.reading)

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
    fraction = order.rules.test_fraction
    intake = Intake(source, order.rules.options)
    for entry in chain.from_iterable(map(spool.entries, order.chunks)):
        intake.add(entry.image)
    kept = intake.finish(order.min_readable, order.allow_flat, order.without)
    parts = [kept]
    if fraction is not None:
        is_test = intake.positions()[kept] < fraction
        parts = [kept[~is_test], kept[is_test]]
    if not all(map(len, parts)):
        units = "are of several persons" if intake.has_persons else "differ from each other"
        raise ShardError(
            f"--test-fraction {fraction} leaves one side empty. Choose one nearer to 0.5, "
            f"and check that the images {units}."
        )
    sides = [_Side(rows, intake.hashes(rows), intake.most_copies(rows)) for rows in parts]
    if not spool.has_tars():  # Otherwise the sheet is there, and the bytes for it may be gone.
        _draw_sheet(order, spool, sides[0]).save(draft)
    report = intake.report(parts[0], order.blank.grey)
    return sides, replace(
        report, test_count=len(kept) - len(parts[0]), contact_sheet=str(order.outs[0] / CONTACT_SHEET)
    )


def _draw_sheet(order: _Order, spool: Spool, side: _Side) -> ContactSheet:
    """Only the pictures that the sheet will keep are read: those with the lowest hashes, in the first classes."""
    sheet = ContactSheet(order.blank.classes, order.sheet_size, order.blank.fit)
    labels = np.array(order.labels)[side.rows]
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
        for side, (rows, *_) in enumerate(sides)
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
    with write_errors(main):
        take_back(main, Path(test_out).expanduser().resolve())
    test = free_path(test_out)
    if main.is_relative_to(test) or test.is_relative_to(main):
        raise ShardError("--out and --test-out overlap. Give two separate folders.")
    return [main, test]
