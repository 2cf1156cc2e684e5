"""Labelled images to WebDataset shards, and each image of them to exactly one reader.

`docs/reference/inputs.md` describes the sources, the limits and the format.
"""

from .atomic import free_path, new_folder, new_folders, write_file
from .classes import class_columns
from .contents import (
    Overlap,
    file_hashes,
    has_readable_image,
    most_copies,
    overlap,
    person_hashes,
    shard_hashes,
    unreadable_classes,
)
from .errors import ShardError
from .files import image_files
from .hashes import Hashes
from .held_out import options_for_test
from .images import Reading, decode_square, decode_whole
from .indexing import index
from .manifest import Block, Manifest, Shard
from .names import folder_name
from .packing import pack
from .reading import ShardSet, open_shards, share_blocks
from .report import PackReport
from .sources import KEEP_ALL, declares_classes, is_celeba, splits
from .state import source_state
from .tars import Sample
from .threads import ALONE, Team
from .unlabelled import ImageFiles, read_images
from .writing import write_folders, write_manifest, write_shard, write_shards

plan = share_blocks

__all__ = [
    "ALONE",
    "KEEP_ALL",
    "Block",
    "Hashes",
    "ImageFiles",
    "Manifest",
    "Overlap",
    "PackReport",
    "Reading",
    "Sample",
    "Shard",
    "ShardError",
    "ShardSet",
    "Team",
    "class_columns",
    "declares_classes",
    "decode_square",
    "decode_whole",
    "file_hashes",
    "folder_name",
    "free_path",
    "has_readable_image",
    "image_files",
    "index",
    "is_celeba",
    "most_copies",
    "new_folder",
    "new_folders",
    "open_shards",
    "options_for_test",
    "overlap",
    "pack",
    "person_hashes",
    "plan",
    "read_images",
    "shard_hashes",
    "share_blocks",
    "source_state",
    "splits",
    "unreadable_classes",
    "write_file",
    "write_folders",
    "write_manifest",
    "write_shard",
    "write_shards",
]
