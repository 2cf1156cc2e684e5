"""Frozen, typed settings that check themselves. A field's one declaration gives its flag, its checks and its docs."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, dataclass_transform, get_args, get_type_hints

import msgspec

from vpntk_dist.common.errors import UserError, require_choice, require_range


@dataclass(frozen=True)
class Option:
    metavar: str
    text: str
    choices: Collection[str] = ()
    #: The least and the most that a number may be.
    low: float | None = None
    high: float = math.inf
    positive: bool = False
    #: It changes how a command runs and not what it makes, so a rerun may change it.
    free: bool = False
    #: How the command line gives it: as a `flag`, as an `argument`, or not at all (`python`).
    form: str = "flag"
    #: A name that may be a path, so that a leading ~ is expanded.
    may_be_path: bool = False
    #: A list whose flag is given once for each item, since an item may hold commas.
    repeated: bool = False


def option(metavar: str, text: str, *, default: Any = MISSING, kw_only: bool = True, **more: Any) -> Any:
    """Declare a field. `more` are those of `Option`. A `bool` is a switch, and its metavar is empty."""
    about = Option(metavar or "|".join(more.get("choices", ())), text, **more)
    return field(default=default, kw_only=kw_only, metadata={"option": about})


@dataclass(frozen=True)
class Setting:
    """One field, as the parser, the docs and the checks see it."""

    name: str
    hint: Any
    default: Any
    option: Option

    @property
    def flag(self) -> str:
        return self.option.metavar if self.option.form == "argument" else f"--{self.name.replace('_', '-')}"

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The types that it may have, besides None."""
        union = get_args(self.hint) if isinstance(self.hint, UnionType) else (self.hint,)
        return tuple(kind for kind in union if kind is not NoneType)

    @property
    def is_path(self) -> bool:
        return Path in self.kinds

    def checked(self, value: Any) -> Any:
        """The value in its one spelling: None is the default, 1 is 1.0, a list is a tuple, and a path is text."""
        if value is None and self.default is not MISSING:
            return self.default
        if self.option.form == "python":
            return value
        try:
            value = self._converted(value)
        except (msgspec.ValidationError, TypeError) as error:
            raise UserError(f"{self.flag} cannot be {value!r} ({error}).") from None
        about = self.option
        for item in value if isinstance(value, tuple) else [value]:
            if about.choices:
                require_choice(self.flag, item, about.choices)
            if about.low is not None:
                require_range(self.flag, item, about.low, *[about.high] * math.isfinite(about.high))
            if about.positive and not 0 < item < math.inf:
                raise UserError(f"{self.flag} must be a positive number, not {item}.")
        return value

    def _converted(self, value: Any) -> Any:
        if self.is_path or self.option.may_be_path:
            return _expanded(value)
        kind = self.kinds[0]
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's numbers and arrays.
        if not get_args(kind):
            return msgspec.convert(value, kind)
        if isinstance(value, str) and self.option.repeated:
            value = [value]
        if isinstance(value, str):
            raise TypeError("it must be a list")
        item = get_args(kind)[0]
        items = (its.tolist() if hasattr(its, "tolist") else its for its in value)
        return tuple(_expanded(its) if Path in get_args(item) else msgspec.convert(its, item) for its in items)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(option,))
class Options:
    """Each subclass is a frozen dataclass, whose fields are declared with `option`."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, setting in self.settings().items():
            object.__setattr__(self, name, setting.checked(getattr(self, name)))
        self.check()

    def check(self) -> None:
        """Refuse values that clash with each other."""

    @classmethod
    @cache
    def settings(cls) -> dict[str, Setting]:
        hints = get_type_hints(cls)
        return {f.name: Setting(f.name, hints[f.name], f.default, f.metadata["option"]) for f in fields(cls)}

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """These options from a mapping that may hold others too."""
        return cls(**{name: values[name] for name in cls.settings() if name in values})

    def keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.settings()}

    def decisive(self) -> dict[str, Any]:
        """Those that decide what a command makes, as JSON."""
        chosen = {name: getattr(self, name) for name, setting in self.settings().items() if not setting.option.free}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}


def _expanded(path: Any) -> str:
    """A shell leaves the ~ of `--out=~/x` as it is. `Path` would spoil a URL's two slashes."""
    return os.path.expanduser(path)  # noqa: PTH111
