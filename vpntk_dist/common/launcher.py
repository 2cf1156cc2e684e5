"""What torchrun tells a process through its environment. Reading it needs no torch.

Job scripts export some of the same names for their own use, so a process is a rank only if it has both a `RANK` and a
`WORLD_SIZE`. Any other works alone.
"""

import os


def own_rank() -> int:
    return _number("RANK") if world_size() > 1 else 0


def world_size() -> int:
    return max(1, _number("WORLD_SIZE")) if os.environ.get("RANK", "").isdecimal() else 1


def local_rank() -> int:
    return _number("LOCAL_RANK")


def local_ranks() -> int:
    return max(1, _number("LOCAL_WORLD_SIZE"))


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
