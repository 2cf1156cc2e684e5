"""The `vpntk` command: parse, call the function of the same name, print."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress

import vpntk_dist
from vpntk_dist.api import commands
from vpntk_dist.cli.parser import make_parser
from vpntk_dist.cli.printing import as_text
from vpntk_dist.common.errors import SharedError


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(argv))
    command, as_json = options.pop("command"), options.pop("json", False)
    is_main = int(os.environ.get("RANK", 0)) == 0
    if not is_main and not commands()[command].on_all_ranks:
        return 0
    try:
        with _messages_on_stderr(is_main):
            result = getattr(vpntk_dist, command)(**options)
    except (vpntk_dist.UserError, vpntk_dist.ShardError, OSError) as error:
        if is_main or not isinstance(error, SharedError):
            advice = " Check the path, its permissions and the free space." if isinstance(error, OSError) else ""
            print(f"vpntk: {error}{'.' * bool(advice)}{advice}", file=sys.stderr, flush=True)
        if isinstance(error, SharedError):
            _leave_ranks()
        return 2
    except KeyboardInterrupt:
        return 130
    if is_main:
        with suppress(BrokenPipeError):
            print(json.dumps(result) if as_json else as_text(result), flush=True)
    _leave_ranks()
    return int(result.get("passed") is False)


@contextmanager
def _messages_on_stderr(is_main: bool) -> Iterator[None]:
    """Libraries print too, some from C. Only the result may reach stdout."""
    logger, handler = logging.getLogger("vpntk"), logging.StreamHandler()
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
