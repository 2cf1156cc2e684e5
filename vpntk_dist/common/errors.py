"""The error that a user can fix."""

import sys
from collections.abc import Collection


class UserError(ValueError):
    """A mistake in the input or the options. The message names the cause and the fix."""


class SharedError(UserError):
    """An error that every rank raises at the same point, so that one of them can report it."""


def require_choice(flag: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{flag} cannot be {value!r}. Choose from: {', '.join(choices)}.")


def require_range(flag: str, value: float | None, low: float, high: float = sys.float_info.max) -> None:
    """Refuse a number outside [low, high]. None stands for a default, and passes."""
    if value is not None and not low <= value <= high:
        bounds = f"at least {low:,}" if high == sys.float_info.max else f"between {low:,} and {high:,}"
        raise UserError(f"{flag} must be {bounds}, not {value}.")
