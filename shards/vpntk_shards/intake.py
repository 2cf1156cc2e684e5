"""Which of a source's images enter a set, and whose they are. `pack` and `index` both decide it here."""

import hashlib
import shlex
from array import array
from collections import Counter

import numpy as np

from .classes import excerpt
from .errors import ShardError
from .hashes import Hashes, hash_person
from .images import Converted, Trait
from .images.picture import NO_PIXELS
from .names import composed
from .persons import PersonIds, loosened, person_key, person_named_in
from .report import Findings, PackReport
from .sources import Options, Source
from .sources.derived import Seen, refuse_masks, refuse_versions


class Intake:
    """Takes what was seen of each of the source's rows, in their order."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._ids = PersonIds(options.person_ids)
        self._findings = Findings()
        # One entry for each row. A person is an empty text where none is known.
        self._persons: list[str] = []
        self._content = array("Q")
        self._stored = array("Q")
        self._looks: list[Seen] = []
        # The rows of each picture. A blank one shows nothing of anybody, so it has no copies.
        self._pictures: dict[int, list[int]] = {}
        self._skipped: dict[int, str] = {}
        self._dropped: list[int] = []
        self._disputed: list[int] = []
        # A readable image with a person, under True, and one without.
        self._examples: dict[bool, str] = {}

    @property
    def has_persons(self) -> bool:
        return self._source.persons is not None or True in self._examples

    def add(self, image: Converted) -> None:
        row = len(self._persons)
        name = self._source.names[row]
        if image.fault == NO_PIXELS:
            self._skipped[row] = "DICOM objects that are no scans, such as segmentations, doses and reports"
        elif image.traits & Trait.SCOUT.value and not self._options.keeps("scouts"):
            self._skipped[row] = "scout views (localizers), which --keep scouts would take"
        else:
            self._findings.add(name, image)
            if image.fault is None and not image.traits & Trait.BLANK.value:
                self._pictures.setdefault(image.content, []).append(row)
        self._persons.append("" if row in self._skipped else self._person(row, name, image))
        self._content.append(image.content)
        self._stored.append(image.stored)
        self._looks.append(Seen(bool(image.traits & Trait.MASK_LIKE.value), image.miniature))

    def finish(self, min_readable: float, allow_flat: bool, without: Hashes | None = None) -> np.ndarray:
        """The rows that enter the set. Refuses one that would waste a budget, or protect less than it says."""
        source = self._source
        options = self._options
        self._findings.check(min_readable, allow_flat, options.keeps("first-frame"))
        if source.unread_persons and not self.has_persons:
            raise ShardError(source.unread_persons)
        if without is not None:
            for row in np.flatnonzero(without.holds(np.array(self._content)) | without.holds(np.array(self._stored))):
                self._skipped[int(row)] = "pictures that the shards of --without hold"
                self._pictures.pop(self._content[row], None)
        if not self._rows():
            raise ShardError(f"The source holds only {' and '.join(set(self._skipped.values()))}. Check the path.")
        if min_readable:
            self._refuse_unreadable_classes(self._rows())
        if not options.keeps("masks"):
            refuse_masks(self._seen(), options.classes or ())
        if not options.keeps("copies"):
            self._drop_copies()
        if not options.keeps("versions") and not self.has_persons:
            refuse_versions(self._seen())
        if not (rows := self._rows()):
            raise ShardError("Every picture has copies that disagree, so none is left. --exclude the wrong ones.")
        return np.array(rows)

    def hashes(self, rows: np.ndarray) -> Hashes:
        content = np.array(self._content, np.uint64)[rows]
        stored = np.array(self._stored, np.uint64)[rows]
        if not self.has_persons:
            return Hashes(content, stored)
        # Only an unreadable file can lack a person. It adds nothing, and so is a unit of its own.
        ids = [self._persons[row] or f"\0{self._source.names[row]}" for row in rows.tolist()]
        spellings = [ids, map(loosened, ids)] if self._options.person_ids == "exact" else [ids]
        return Hashes(content, stored, *(np.fromiter(map(hash_person, its), np.uint64) for its in spellings))

    def most_copies(self, rows: np.ndarray) -> int:
        is_inside = np.zeros(len(self._persons), bool)
        is_inside[rows] = True
        return max([1, *(int(is_inside[its].sum()) for its in self._pictures.values() if len(its) > 1)])

    def positions(self) -> np.ndarray:
        """For each row a number in [0, 1) that depends on its unit alone, so that adding one moves no other.

        A picture is named by its content, since the names of its copies come and go.
        """
        rows = zip(self._persons, self._content, self._source.names, strict=True)
        units = (person or (f"{content:x}" if content in self._pictures else name) for person, content, name in rows)
        digests = (hashlib.sha256(composed(unit).encode(errors="surrogateescape")).digest() for unit in units)
        return np.array([int.from_bytes(digest[:6]) / 2**48 for digest in digests])

    def report(self, rows: np.ndarray, grey: bool) -> PackReport:
        source = self._source
        counts = Counter(source.labels[row] for row in rows.tolist())
        persons = {self._persons[row] or row for row in rows.tolist()}
        skipped = {why: source.names[row] for row, why in reversed(self._skipped.items())}
        notes = source.all_notes()
        for why, count in Counter(self._skipped.values()).items():
            notes.append(f"Skipped as {why}: {count:,}, such as {skipped[why]!r}.")
        if self._dropped:
            notes.append(f"Copies of a picture that is packed once: {len(self._dropped):,}.")
        if self._disputed:
            notes.append(f"Left out, since copies of one picture disagree: {len(self._disputed):,}.")
        return PackReport(
            count=len(rows),
            classes=source.classes,
            class_counts=[counts[name] for name in source.classes],
            persons=len(persons) if self.has_persons else None,
            missing=source.missing,
            left_out=source.left_out + len(self._disputed),
            skipped=source.skipped + [source.names[row] for row in self._skipped],
            unreadable=[name for name, _ in self._findings.faults],
            unreadable_by_cause=self._findings.by_cause(),
            duplicates=[[source.names[row] for row in its] for its in self._pictures.values() if len(its) > 1],
            most_copies=self.most_copies(rows),
            copies_dropped=len(self._dropped),
            linked=source.linked,
            notes=notes + self._findings.notes(grey),
        )

    def _rows(self) -> list[int]:
        gone = {*self._skipped, *self._dropped, *self._disputed}
        return [row for row in range(len(self._persons)) if row not in gone]

    def _seen(self) -> dict[str, Seen]:
        rows = filter(self._content.__getitem__, self._rows())
        return {self._source.names[row]: self._looks[row] for row in rows}

    def _person(self, row: int, name: str, image: Converted) -> str:
        """From the source's list if there is one, else from DICOM's `PatientID`, else from the path."""
        if self._source.persons is not None:
            return self._ids.person(self._source.persons[row])
        if self._options.no_persons:
            return ""
        key = person_key(image.patient) or person_named_in(name)
        if image.fault is None:
            self._examples.setdefault(bool(key), name)
        if len(self._examples) == 2:
            raise ShardError(
                f"{self._examples[True]!r} names its person, by its path or a DICOM PatientID, and "
                f"{self._examples[False]!r} does not. Give every image's person with --persons or --person-pattern, "
                "or protect single images with --no-persons."
            )
        return key and self._ids.person(key)

    def _refuse_unreadable_classes(self, rows: list[int]) -> None:
        labels = self._source.labels
        with_pictures = {labels[row] for row in rows if self._content[row]}
        if lost := {labels[row]: self._source.names[row] for row in rows if labels[row] not in with_pictures}:
            name = next(iter(lost.values()))
            raise ShardError(
                f"No file of the class {excerpt(list(map(repr, lost)), 10)} can be read, so it would be all noise: "
                f"{name!r} is {dict(self._findings.faults)[name]}. Repair the files, or --exclude them."
            )

    def _drop_copies(self) -> None:
        """Copies must agree in all that is packed. Otherwise removing the kept one would put another in its place.

        Those that do not can all be left out, unless they are two persons': one would then change what the other adds.
        """
        for first, *others in self._pictures.values():
            is_disputed = False
            for row in others:
                if self._persons[row] != self._persons[first]:
                    raise self._disagreement(first, row, "under two persons", "--keep copies gives each person theirs")
                is_other_class = self._source.labels[row] != self._source.labels[first]
                is_disputed |= is_other_class or self._stored[row] != self._stored[first]
                if is_disputed and not self._options.copies_as_one:
                    how = "in two classes" if is_other_class else "shown in two ways"
                    raise self._disagreement(first, row, how, "--copies-as-one leaves out every such picture")
            if is_disputed:
                self._disputed += [first, *others]
            else:
                self._dropped += others

    def _disagreement(self, first: int, second: int, how: str, remedy: str) -> ShardError:
        names = self._source.names
        return ShardError(
            f"{names[first]!r} and {names[second]!r} are the same picture {how}, so they cannot be one unit. Correct "
            f"the wrong one, or leave it out, as with --exclude {shlex.quote('/' + names[second])}. Or {remedy}."
        )
