"""Test images that the training set gives away, and training images that repeat."""

import hashlib
import logging
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from vpntk_dist.common.storage import Json
from vpntk_shards import ShardSet

logger = logging.getLogger("vpntk")


class Overlap(NamedTuple):
    #: For each test image in stored order, whether its content or its person is in the training set.
    shared: Tensor
    #: How many are so by `content`, by `person` (None unless both sets know their persons), and in all (`images`).
    counts: Json
    #: The training `images` that repeat an earlier one, the `most` copies of one, and their greatest `person_weight`.
    copies: Json


def find_overlap(train: ShardSet, test: ShardSet) -> Overlap:
    (seen, known), (contents, persons) = _identities(train), _identities(test)
    shared = _among(contents, seen)
    counts = {"content": int(shared.sum()), "person": None}
    if known is not None and persons is not None:
        counts["person"] = int((by_person := _among(persons, known)).sum())
        shared |= by_person
    if count := int(shared.sum()):
        logger.warning(
            "Private: %d of %d test images repeat a training image or show one of its persons, which flatters the "
            "scores. Those without them are under `overlap`.",
            count,
            len(shared),
        )
    return Overlap(shared, counts | {"images": count}, _copies(seen, train))


def _among(values: list[bytes], others: list[bytes]) -> Tensor:
    known = set(others)
    return torch.tensor([value in known for value in values], dtype=torch.bool)


def _copies(contents: list[bytes], train: ShardSet) -> Json:
    copies, weights = Counter(contents), dict.fromkeys(contents, 0.0)
    sizes = (size for block in train.blocks for size in block.person_images or [1] * block.count)
    for content, size in zip(contents, sizes, strict=True):
        weights[content] += 1 / size
    return {
        "images": len(contents) - len(copies),
        "most": max(copies.values(), default=0),
        "person_weight": max(weights.values(), default=0.0),
    }


def _identities(shards: ShardSet) -> tuple[list[bytes], list[bytes] | None]:
    samples = (sample for block in range(len(shards.blocks)) for sample in shards.read(block))
    return [hashlib.sha256(sample.data).digest() for sample in samples], None
