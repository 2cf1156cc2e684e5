"""The `vpntk` command: a call of the function of the same name, and its result in a terminal."""

import json
import logging
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from tabulate import tabulate

from vpntk_dist.commands import COMMANDS
from vpntk_dist.commands.parser import MISTAKE, make_parser
from vpntk_dist.common.errors import SharedError, UserError
from vpntk_dist.common.launcher import own_rank
from vpntk_shards import ShardError

# Exit statuses, besides 0 and that of a mistake.
_FAILED_CHECK = 1
_INTERRUPTED = 130
#: A longer list is cut short in a terminal.
_LONGEST_LIST = 12


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(argv))
    settings = COMMANDS.load(options.pop("command"))
    as_json = options.pop("json", False)
    is_main = own_rank() == 0
    if not is_main and not settings.on_all_ranks:
        return 0
    try:
        with _messages_on_stderr(is_main):
            result = pkgutil.resolve_name(settings.function)(**options)
    except (UserError, ShardError, OSError) as error:
        _report(error, is_main)
        return MISTAKE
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


def as_text(result: dict[str, Any]) -> str:
    """A result that has a `summary` shows those lines alone."""
    return "\n".join(map(_shown, result["summary"]) if "summary" in result else _lines(result, ""))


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
