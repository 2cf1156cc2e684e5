"""Test images that the training set gives away, and training images that repeat."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vpntk_dist.common.storage import Json
from vpntk_shards import ShardSet, overlap, shard_hashes

logger = logging.getLogger("vpntk")


class Overlap(NamedTuple):
    #: For each test image in stored order, whether its content or its person is in the training set.
    shared: Tensor
    #: How many are so by `content`, by `person` (None unless both sets know their persons), and in all (`images`).
    counts: Json
    #: The training `images` that repeat an earlier one, the `most` copies of one, and their greatest `person_weight`.
    copies: Json


def find_overlap(train: ShardSet, test: ShardSet) -> Overlap:
    found = overlap(test, train)
    masks = {"content": found.by_content, "person": found.by_person, "images": found.either}
    counts = {name: None if mask is None else int(mask.sum()) for name, mask in masks.items()}
    if counts["images"]:
        logger.info(
            "Private: %d of %d test images repeat a training image or show one of its persons. The scores leave them "
            "out, unless no other is left.",
            counts["images"],
            test.manifest.count,
        )
    return Overlap(torch.from_numpy(found.either), counts, copies_in(train))


def apart(scores: Json) -> Json:
    """A judge's scores without the test images that overlap. Stored ones may have those with them on top."""
    return scores | ((scores.get("overlap") or {}).get("without") or {})


def copies_in(train: ShardSet) -> Json:
    hashes = shard_hashes(train)
    sizes = train.person_images()
    _, pictures = np.unique(hashes.content[hashes.readable], return_inverse=True)
    copies = np.bincount(pictures)
    weights = np.bincount(pictures, 1 / sizes[hashes.readable])
    return {
        "images": len(pictures) - len(copies),
        "most": int(copies.max(initial=0)),
        "person_weight": float(weights.max(initial=0)),
    }
