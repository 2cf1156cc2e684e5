"""The options of the five steps from images to scores, as `run`, `sweep` and their TOML files give them."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from vpntk_dist.commands.embed_settings import EmbedOptions
from vpntk_dist.commands.evaluate_settings import EvaluateOptions
from vpntk_dist.commands.fit_settings import FitOptions
from vpntk_dist.commands.pack_settings import PackOptions
from vpntk_dist.commands.sample_settings import SampleOptions
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import Options, Setting
from vpntk_dist.release.recipe import NO_EXTRACTOR

#: It does not depend on the private count.
COUNT = 20_000


@dataclass(frozen=True)
class Steps:
    pack: PackOptions
    embed: EmbedOptions
    fit: FitOptions
    sample: SampleOptions
    evaluate: EvaluateOptions

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Steps":
        """`NAME` goes to each step that has it, and `STEP.NAME` to one.

        A bare `batch_size` is `embed`'s alone. A bare `extractor` is the release's, and so is no fair judge; but `none`
        spares the default judge its download too.
        """
        for key in options:
            find_setting(key)
        given = {"count": COUNT} | {key: value for key, value in options.items() if value is not None}
        if "epsilon" not in given and "embed.epsilon" not in given:
            raise UserError("Say what the release may cost with --epsilon. 1 to 10 is usual.")
        names_a_judge = "evaluate.classifier" in given or "classifier" in given
        steps: dict[str, Any] = {}
        for step, kind in STEPS.items():
            values = dict(given)
            if step == "fit":
                values.pop("batch_size", None)
            if step == "evaluate" and (values.get("extractor") != NO_EXTRACTOR or names_a_judge):
                values.pop("extractor", None)
            steps[step] = kind.among(
                values | {key.removeprefix(f"{step}."): value for key, value in given.items() if "." in key}
            )
        return Steps(**steps)


STEPS: dict[str, type[Options]] = get_type_hints(Steps)


def find_setting(key: str) -> Setting:
    """The setting that `NAME` or `STEP.NAME` stands for."""
    wanted, _, name = key.rpartition(".")
    for step, kind in STEPS.items():
        if wanted in ("", step) and name in kind.settings():
            return kind.settings()[name]
    raise UserError(f"There is no option {key!r}. Use those of pack, embed, fit, sample and evaluate.")


def read_toml(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UserError(f"{file} is not a file. Check the path.")
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{file} is not valid TOML in UTF-8: {error}.") from None


def flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """With `_` for `-`, and with a step's own table as `STEP.NAME` keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = value.keywords() if isinstance(value, Options) else value
        pairs = {f"{key}.{name}": v for name, v in inner.items()} if isinstance(inner, Mapping) else {key: value}
        flat |= {_setting_name(name): v for name, v in pairs.items()}
    return flat


def _setting_name(key: str) -> str:
    """The table `[card]` holds the `card_` settings, and takes both spellings of licence."""
    return re.sub(r"^card[._]", "card_", key.replace("-", "_")).replace("card_licence", "card_license")


def beside(file: Path, name: str) -> str:
    """A path that a TOML file gives is relative to that file."""
    return name if "://" in name else str(file.parent / Path(name).expanduser())
