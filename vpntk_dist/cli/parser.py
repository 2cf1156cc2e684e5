"""The flags of each command, from its settings class. A flag that is not given is not passed."""

import argparse
import csv
import inspect
import re
from collections.abc import Callable
from dataclasses import MISSING
from importlib.metadata import version
from typing import Any, NoReturn, get_args

from vpntk_dist.api import Command, commands
from vpntk_dist.common.options import Setting

#: These are listed first, in the order in which a new user meets them.
_FIRST = ("demo", "run", "pack", "embed", "fit", "sample", "evaluate")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vpntk", description="Differentially private synthetic images from one noisy embedding.")
    parser.add_argument("--version", action="version", version=f"vpntk {version('vpntk')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, kind in ordered_commands().items():
        text = summary(kind)
        sub = subparsers.add_parser(
            name, help=text, description=text, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub._negative_number_matcher = re.compile(r"-\.?\d")  # So that -1000,1000 is a value, and not a flag.
        for setting in flags(kind):
            _add(sub, setting)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def ordered_commands() -> dict[str, type[Command]]:
    found = commands()
    return {name: found[name] for name in _FIRST} | found


def summary(kind: type[Command]) -> str:
    return str(inspect.getdoc(kind)).splitlines()[0]


def flags(kind: type[Command]) -> list[Setting]:
    """Arguments, the output and ε first. The rest are in the order of the classes that declare them."""
    settings = kind.settings()
    declared = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]
    arguments = [name for name, setting in settings.items() if setting.option.form == "argument"]
    names = dict.fromkeys([*arguments, "out", "epsilon", *declared])
    return [settings[name] for name in names if name in settings and settings[name].option.form != "python"]


def default_text(setting: Setting) -> str:
    value = setting.default
    if value is MISSING or value is None or value is False:
        return ""
    return (
        ",".join(map(str, value))
        if isinstance(value, tuple)
        else f"{value:g}"
        if isinstance(value, float)
        else str(value)
    )


def _add(parser: argparse.ArgumentParser, setting: Setting) -> None:
    about, kind, default = setting.option, setting.kinds[0], default_text(setting)
    text = f"{about.text} (default {default})" if default else about.text
    common: dict[str, Any] = {"help": text.replace("%", "%%")}
    if kind is bool:
        parser.add_argument(setting.flag, action="store_true", **common)
    elif about.form == "argument":
        count: Any = "+" if get_args(kind) else None if setting.default is MISSING else "?"
        parser.add_argument(setting.name, metavar=about.metavar, nargs=count, **common)
    else:
        read = _list_of(get_args(kind)[0]) if get_args(kind) else kind
        parser.add_argument(
            setting.flag, metavar=about.metavar, type=read, required=setting.default is MISSING, **common
        )


def _list_of(kind: Any) -> Callable[[str], list[Any]]:
    read = kind if kind in (int, float) else str

    def values(text: str) -> list[Any]:
        return [read(item.strip()) for item in next(csv.reader([text], skipinitialspace=True), [])]

    return values
