"""`index`: a manifest for WebDataset tars that already exist."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .atomic import free_path, new_folder, write_errors
from .errors import ShardError
from .hashes import HashList
from .images import Converted, Reading, convert
from .limits import checked_classes
from .manifest import Manifest
from .packing import ledger_path
from .persons import read_persons
from .report import Findings, PackReport
from .samples import Sample
from .scanning import scan
from .store import Store


def index(
    tars: str | Path,
    out: str | Path,
    *,
    classes: Sequence[str],
    persons: str | Path | None = None,
    ledger: str | Path | None = None,
    grey: bool = False,
    min_readable: float = 0.5,
) -> PackReport:
    """Check existing tars and write a manifest for them. The tars stay where and as they are.

    Args:
        tars: A local folder or fsspec URL with `*.tar`, in which each sample is an image and a `KEY.cls`.
        out: A new or empty local folder, which then serves as the shards. It gets mode 0700.
        classes: The class names, in the order of the indices in `KEY.cls`.
        persons: A table of keys (or file names) and persons.
        ledger: The ledger that releases from these shards are charged to. Only its path is recorded.
        grey: Mark the set as grey, so that it is read as one channel.
        min_readable: Refuse the set if a smaller share of its images can be read.
    """
    if not classes:
        raise ShardError("Existing tars hold class indices only. Give the names, in index order, with --classes.")
    names, target, store = checked_classes(classes), free_path(out), Store.at(tars)
    if persons is not None and not Path(persons).expanduser().is_file():
        raise ShardError(f"The table of persons {persons} is not a file. Check its path.")
    shards, keys, findings, class_counts = [], [], Findings(), [0] * len(names)
    hashes = HashList()
    for shard, samples in scan(store, len(names), _look):
        shards.append(shard)
        for key, (label, image) in samples.items():
            keys.append(key)
            class_counts[label] += 1
            findings.add(key, image)
            hashes.add(image.content, image.stored)
    if not keys:
        raise ShardError(f"The tars in {tars} hold no samples. Each needs an image, such as KEY.jpg, and a KEY.cls.")
    findings.check(min_readable)
    manifest = Manifest(
        classes=names,
        count=len(keys),
        classes_declared=True,
        ledger=ledger_path(ledger),
        tars=store.location,
        grey=grey,
        shards=tuple(shards),
    )
    owners = None if persons is None else read_persons(Path(persons).expanduser(), keys)
    if owners is not None:
        manifest = manifest.with_persons(owners)
    with write_errors(target), new_folder(target, mode=0o700) as draft:
        manifest = manifest.with_hashes(hashes.finish(owners), draft)
        manifest.save(draft)
    return PackReport(
        count=manifest.count,
        classes=list(names),
        class_counts=class_counts,
        persons=manifest.persons,
        **findings.summary(manifest, []),
    )


def _look(sample: Sample) -> tuple[int, Converted]:
    return sample.label, replace(convert(sample.key, sample.data, Reading()), data=b"")
