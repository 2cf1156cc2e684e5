"""A real `embed`, under the conditions that bring out faults in its noise."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from vpntk_dist.commands.embed import embed
from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.common.quiet import quiet
from vpntk_dist.privacy import noise
from vpntk_dist.privacy.ledger import Ledger
from vpntk_dist.release.release import Release


class _Interrupted(Exception):
    pass


class _Counting:
    """Stands between the secret generator and its user."""

    def __init__(self) -> None:
        self.numbers, self._make = 0, noise.secret_generator

    def standard_normal(self, shape: tuple[int, ...]) -> np.ndarray:
        self.numbers += math.prod(shape)
        return self._make().standard_normal(shape)


def watched_release(shards: Path, out: Path, options: EmbedOptions, interrupt: bool = False) -> tuple[Release, bool]:
    """The release, and whether each of its numbers got one draw, and each of its rounds one permit.

    With `interrupt`, it is stopped just before it is saved and then started again, which must draw nothing more.
    """
    counter = _Counting()
    with _same_seeds(), quiet(), patch.object(noise, "secret_generator", lambda: counter):
        if interrupt:
            with patch.object(Release, "save", side_effect=_Interrupted), suppress(_Interrupted):
                embed(shards, out, **options.keywords())
        made = embed(shards, out, **options.keywords())
    release = Release.load(out)
    permits = Ledger(made.ledger).draws(str(made.id))
    return release, (counter.numbers, permits) == (
        sum(t.numel() for t in release.sums.values()),
        len(release.recipe.rounds),
    )


@contextmanager
def _same_seeds() -> Iterator[None]:
    """Each release starts from the same global seeds, so that noise which was drawn from them repeats."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                reseed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
