"""The `vpntk` command: flags from each settings class, a call of the function of the same name, and its result."""

import argparse
import csv
import inspect
import json
import logging
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import MISSING
from importlib.metadata import version
from typing import Any, NoReturn, get_args

from tabulate import tabulate

from vpntk_dist.commands import Command, commands
from vpntk_dist.common.errors import SharedError, UserError
from vpntk_dist.common.options import Setting
from vpntk_shards import ShardError

# Exit statuses, besides 0.
_FAILED_CHECK = 1
_MISTAKE = 2
_INTERRUPTED = 130
#: A longer list is cut short in a terminal.
_LONGEST_LIST = 12


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(argv))
    settings = commands()[options.pop("command")]
    as_json = options.pop("json", False)
    is_main = int(os.environ.get("RANK", 0)) == 0
    if not is_main and not settings.on_all_ranks:
        return 0
    try:
        with _messages_on_stderr(is_main):
            result = pkgutil.resolve_name(settings.function)(**options)
    except (UserError, ShardError, OSError) as error:
        _report(error, is_main)
        return _MISTAKE
    except KeyboardInterrupt:
        return _INTERRUPTED
    if is_main:
        with suppress(BrokenPipeError):
            print(json.dumps(result) if as_json else as_text(result), flush=True)
    _leave_ranks()
    return _FAILED_CHECK if result.get("passed") is False else 0


def _report(error: Exception, is_main: bool) -> None:
    """An error that all ranks share is printed once."""
    is_shared = isinstance(error, SharedError)
    if is_main or not is_shared:
        advice = ". Check the path, its permissions and the free space." if isinstance(error, OSError) else ""
        print(f"vpntk: {error}{advice}", file=sys.stderr, flush=True)
    if is_shared:
        _leave_ranks()


@contextmanager
def _messages_on_stderr(is_main: bool) -> Iterator[None]:
    """Libraries print too, some from C. Only the result may reach stdout."""
    logger = logging.getLogger("vpntk")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("vpntk: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_main else logging.ERROR)
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
        logger.removeHandler(handler)


def _leave_ranks() -> None:
    """torchrun kills the other ranks when one exits with an error, so all wait until rank 0 has printed."""
    if "vpntk_dist.common.ranks" in sys.modules:
        sys.modules["vpntk_dist.common.ranks"].leave()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"{self.prog}: {message}. See {self.prog} --help.\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vpntk", description="Differentially private synthetic images from one noisy embedding.")
    parser.add_argument("--version", action="version", version=f"vpntk {version('vpntk')}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, kind in commands().items():
        text = summary(kind)
        sub = subparsers.add_parser(
            name, help=text, description=text, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub._negative_number_matcher = re.compile(r"-\.?\d")  # So that -1000,1000 is a value, and not a flag.
        for setting in flags(kind):
            _add(sub, setting)
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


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
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _add(parser: argparse.ArgumentParser, setting: Setting) -> None:
    about = setting.option
    kind = setting.kinds[0]
    default = default_text(setting)
    text = f"{about.text} (default {default})" if default else about.text
    common: dict[str, Any] = {"help": text.replace("%", "%%")}
    if kind is bool:
        parser.add_argument(setting.flag, action="store_true", **common)
    elif about.repeated:
        parser.add_argument(setting.flag, metavar=about.metavar, action="append", **common)
    elif about.form == "argument":
        count: Any = None if setting.default is MISSING else "?"
        if get_args(kind):
            count = "+"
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


def as_text(result: dict[str, Any]) -> str:
    return "\n".join(_lines(result, ""))


def _lines(mapping: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in mapping.items():
        if value is None or value in ([], {}):
            continue
        if isinstance(value, dict):
            yield f"{indent}{_shown(key)}:"
            yield from _lines(value, indent + "  ")
        elif isinstance(value, list) and isinstance(value[0], dict):
            yield f"{indent}{_shown(key)}:"
            table = tabulate([_cells(row) for row in value], "keys", disable_numparse=True)
            yield from (f"{indent}  {line}" for line in table.splitlines())
        else:
            yield f"{indent}{_shown(key)}: {_shown(value)}"


def _cells(row: dict[str, Any]) -> dict[str, str]:
    """A table's row, with the entries of a nested object as columns of their own. Rates keep their unit."""
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if not isinstance(value, dict):
            cells[key] = value
            continue
        unit = f"\n{key.removesuffix('_per_s')}/s" if key.endswith("_per_s") else ""
        cells |= {f"{name}{unit}": inner for name, inner in value.items()}
    return {key: _shown(value) for key, value in cells.items()}


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, list | tuple):
        left_out = len(value) - _LONGEST_LIST
        more = f", and {left_out} more (see --json)" if left_out > 0 else ""
        return ", ".join(f"[{_shown(v)}]" if isinstance(v, list) else _shown(v) for v in value[:_LONGEST_LIST]) + more
    # Class and file names are the user's text, and may hold a terminal's control codes.
    text = "" if value is None else str(value)
    return text if text.isprintable() else ascii(text)
