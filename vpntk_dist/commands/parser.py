"""The command line and its `--help`, from each command's settings class."""

import argparse
import csv
import inspect
import re
from collections.abc import Callable
from dataclasses import MISSING
from importlib.metadata import version
from typing import Any, NoReturn, get_args

from vpntk_dist.commands import COMMANDS, Command
from vpntk_dist.commands.steps import STEPS
from vpntk_dist.common.options import Setting

#: The exit status.
MISTAKE = 2
_ABOUT = """Differentially private synthetic images, and a classifier, from one noisy release.

A first study:
  vpntk run scans --classes benign,malignant --test-fraction 0.2 --epsilon 1 --out study"""
_PRESETS = """vpntk     the default: pictures with detail to 256 px and a strong classifier; wants a GPU
images    for little time, or no pretrained weights: many rough pictures in minutes on a CPU
features  for those who need a classifier and feature vectors, and no pictures
paper     for reproducing VP-NTK as it was published; it yields feature vectors
The rival methods are listed by vpntk compare --help."""
#: Groups of flags, in the order shown. The other flags of `run` stand under their steps.
_GROUPS = {
    "to begin with": "out epsilon classes task labels test test_fraction methods preset size grey count dry_run",
    "privacy": "unit persons budget ledger fresh_ledger delta adjacency classes_are_public publish_scores",
    "speed and hardware": "backend precision batch_size micro_batch workers compile engine deepspeed_config cache",
}
_OF_STEP = "the step {}"
_OTHERS = "more"
#: A command with no more flags than this lists them all together.
_FEW = 12


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(MISTAKE, f"{self.prog}: {message}. See {self.prog} --help.\n")


def make_parser() -> argparse.ArgumentParser:
    style = argparse.RawDescriptionHelpFormatter
    parser = _Parser(prog="vpntk", description=_ABOUT, formatter_class=style)
    parser.add_argument("--version", action="version", version=f"vpntk {version('vpntk')}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS.names():
        kind = COMMANDS.load(name)
        sub = subparsers.add_parser(
            name,
            help=summary(kind),
            description=summary(kind),
            usage=" ".join(["%(prog)s", *map(spelt, _needed(kind)), "[flags]"]),
            formatter_class=style,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
            add_help=False,
        )
        sub._negative_number_matcher = re.compile(r"-\.?\d")  # So that -1000,1000 is a value, and not a flag.
        for title, settings in grouped(kind).items():
            group = sub.add_argument_group(title)
            for setting in settings:
                _add(group, setting)
            if any(setting.name == "preset" for setting in settings):
                sub.add_argument_group("which --preset suits whom", _PRESETS)
        group.add_argument("--json", action="store_true", help="print one JSON object")
        group.add_argument("-h", "--help", action="help", help="show this text")
    return parser


def summary(kind: type[Command]) -> str:
    return str(inspect.getdoc(kind)).splitlines()[0]


def grouped(kind: type[Command]) -> dict[str, list[Setting]]:
    """A command's arguments and flags, by the title of their group."""
    settings = {name: setting for name, setting in kind.settings().items() if setting.option.form != "python"}
    needed = [setting.name for setting in _needed(kind)]
    groups = {title: names.split() for title, names in _GROUPS.items()}
    first = next(iter(groups))
    groups[first] = [*needed, *groups[first]]
    if len(settings) <= _FEW:
        groups = {"flags": [*groups[first], *settings]}
    if "source" in settings:
        groups |= {_OF_STEP.format(step): list(own.settings()) for step, own in STEPS.items() if issubclass(kind, own)}
    groups[_OTHERS] = list(settings)
    found = {title: [settings.pop(name) for name in names if name in settings] for title, names in groups.items()}
    return {title: own for title, own in found.items() if own}


def spelt(setting: Setting) -> str:
    """As it is typed, such as `--epsilon E`."""
    return setting.flag if setting.option.form == "argument" else f"{setting.flag} {setting.option.metavar}".strip()


def default_text(setting: Setting) -> str:
    value = setting.default
    if value is MISSING or value is None or value is False:
        return ""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _needed(kind: type[Command]) -> list[Setting]:
    """Its arguments, and then the flags that a usual call gives."""
    settings = kind.settings()
    arguments = [name for name, setting in settings.items() if setting.option.form == "argument"]
    usual = [name for name in ("out", "epsilon") if name in settings and settings[name].default in (None, MISSING)]
    required = [name for name, setting in settings.items() if setting.default is MISSING]
    return [settings[name] for name in dict.fromkeys([*arguments, *usual, *required])]


def _add(group: argparse._ArgumentGroup, setting: Setting) -> None:
    about = setting.option
    kind = setting.kinds[0]
    default = default_text(setting)
    text = f"{about.text} (default {default})" if default else about.text
    common: dict[str, Any] = {"help": text.replace("%", "%%")}
    if kind is bool:
        group.add_argument(setting.flag, action="store_true", **common)
    elif about.repeated:
        group.add_argument(setting.flag, metavar=about.metavar, action="append", **common)
    elif about.form == "argument":
        count: Any = None if setting.default is MISSING else "?"
        if get_args(kind):
            count = "+"
        group.add_argument(setting.name, metavar=about.metavar, nargs=count, **common)
    else:
        read = _list_of(get_args(kind)[0]) if get_args(kind) else kind
        required = setting.default is MISSING
        group.add_argument(setting.flag, metavar=about.metavar, type=read, required=required, **common)


def _list_of(kind: Any) -> Callable[[str], list[Any]]:
    read = kind if kind in (int, float) else str

    def values(text: str) -> list[Any]:
        return [read(item.strip()) for item in next(csv.reader([text], skipinitialspace=True), [])]

    return values
