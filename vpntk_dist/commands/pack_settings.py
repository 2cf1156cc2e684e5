"""The settings and the results of `pack` and `index`."""

from collections.abc import Sequence
from pathlib import Path

from vpntk_dist.commands import Command, Result
from vpntk_dist.commands.options import NEW_FOLDER
from vpntk_dist.common.options import option
from vpntk_dist.privacy.options import Ledgered

SOURCE = "class folders, a CelebA root, images with --labels, Parquet, WebDataset tars, or a MedMNIST .npz"


class ImageOptions(Ledgered):
    """What `pack` and `index` share."""

    grey: bool = option("", "read the images as one channel; for X-rays, MRI and other grey sets", default=False)
    min_readable: float = option(
        "F", "refuse the images if a smaller share can be read", default=0.5, positive=True, low=0, high=1, free=True
    )
    allow_flat: bool = option("", "take the images even if most show next to nothing", default=False, free=True)
    person_ids: str | None = option(
        "", "whether ids such as 007 and 7 are two persons (exact) or one", default=None, choices=("exact", "loose")
    )
    person_pattern: str | None = option("REGEX", "its first group finds each image's person in its path", default=None)
    no_persons: bool = option("", "read no persons, even where the source plainly names them", default=False)
    id_scope: str | None = option(
        "NAME", "whose ids these are: the same id under another NAME, or none, is another person", default=None
    )
    exclude: Sequence[str] | None = option(
        "PATTERN", "leave out these files or folders, such as '*_mask.png'", default=None, repeated=True
    )
    keep: Sequence[str] | None = option(
        "KIND,…",
        "take what is otherwise dropped or refused: copies, masks, versions, scouts, first-frame",
        default=None,
    )
    copies_as_one: bool = option("", "leave out a picture whose copies disagree, and do not refuse it", default=False)
    fit: str = option(
        "",
        "keep each image's central square, or pad it with black; auto crops a fifth at most",
        default="auto",
        choices=("auto", "crop", "pad"),
    )


class PackOptions(ImageOptions):
    task: str | None = option(
        "FINDING|gender|hair", "make the classes not_FINDING and FINDING, or CelebA's", default=None
    )
    negative: Sequence[str] | None = option(
        "0,-1,blank", "the cells that mean no under --task; the others of these leave an image out", default=None
    )
    separator: str | None = option("TEXT", "what stands between the findings in a cell, under --task", default=None)
    by: Sequence[str] | None = option(
        "COLUMN",
        "divide the classes by a further column: site, site=A,B with its values, or age:40,65 with bins",
        default=None,
        repeated=True,
    )
    drop_unknown: bool = option("", "leave out images with an empty cell in a column of --by", default=False)
    unlabelled: bool = option("", "read no labels: the images are one class, or those of --by", default=False)
    split: str | None = option("train|valid|test|all", "where the source has splits (default train)", default=None)
    labels: str | Path | None = option(
        "FILE", "a table of files, labels and, if known, persons: CSV, TSV, JSON(L), Parquet or xlsx", default=None
    )
    classes: Sequence[str] | None = option("A,B,…", "declare the class names, in index order", default=None)
    persons: str | Path | None = option("FILE", "a table of files and persons", default=None)
    file_column: str | None = option("NAME", "the column of files, or of their folders (default file)", default=None)
    label_column: str | None = option(
        "NAME|A,B,…", "the column of labels (default label), or one column of flags for each class", default=None
    )
    person_column: str | None = option("NAME", "the column of persons (default: one like patient_id)", default=None)
    split_column: str | None = option("NAME", "the column of splits (default split)", default=None)
    path_prefix: str | None = option(
        "PATH", "what a table's paths have before the source's own; '*' goes by the names alone", default=None
    )
    range: Sequence[float] | None = option(
        "LOW,HIGH", "the public values that become black and white, such as --range=-1000,1000", default=None
    )
    bands: Sequence[int] | None = option(
        "R,G,B", "the bands of a multispectral file, counted from 1; or one, for grey", default=None
    )
    shard_size: int = option("IMAGES", "images in each tar", default=4096)
    test_fraction: float | None = option("F", "the share of images, or of persons, set aside for testing", default=None)


class PackSettings(PackOptions, Command):
    """Turn labelled images into private shards."""

    function = "vpntk_dist.commands.pack:pack"
    on_all_ranks = True
    source: str | Path = option("SOURCE", SOURCE, kw_only=False, form="argument")
    out: str | Path = option("SHARDS", NEW_FOLDER, kw_only=False)
    test_out: str | Path | None = option("SHARDS", "where --test-fraction goes", default=None)
    without: str | Path | None = option("SHARDS", "leave out every picture that these shards hold", default=None)
    size: int = option("PX", "the side at which the contact sheet shows the images", default=64, low=1, free=True)


class PackResult(Result):
    """Private: it holds exact counts and file names."""

    private: str
    shards: str
    count: int
    test_count: int
    classes: list[str]
    class_counts: list[int]
    persons: int | None
    missing: int
    left_out: int
    skipped: list[str]
    unreadable: list[str]
    unreadable_by_cause: dict[str, list[str]]
    duplicates: list[list[str]]
    most_copies: int
    copies_dropped: int
    linked: list[str]
    contact_sheet: str | None
    notes: list[str]


class IndexSettings(ImageOptions, Command):
    """Write a manifest for WebDataset tars that already exist."""

    function = "vpntk_dist.commands.pack:index"
    on_all_ranks = True
    tars: str | Path = option(
        "TARS", "a folder, an fsspec URL, or 'set-{000..099}.tar' in quotes", kw_only=False, form="argument"
    )
    out: str | Path = option("SHARDS", NEW_FOLDER, kw_only=False)
    classes: Sequence[str] = option("A,B,…", "the class names, in index order")
    split: str | None = option(
        "train|valid|test|all", "where the tars' names give splits (default train)", default=None
    )
    label_column: str | None = option(
        "NAME", "the field of KEY.json that holds the label (default: KEY.cls, or else label)", default=None
    )
    person_column: str | None = option("NAME", "the field of KEY.json, or the column, of persons", default=None)
    persons: str | Path | None = option("FILE", "a table of files and persons", default=None)
