"""The folder that `run` fills, with a record of the options behind each output."""

import json
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from vpntk_dist.commands.steps import find_setting
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, read_json, write_json

logger = logging.getLogger("vpntk")
RECORD = "private/run.json"
KIND = "run record"
#: The record's key for the outputs, as format 1 named it.
EMPTY: Json = {"stages": {}}
PLACES = {
    "shards": "private/shards",
    "test": "private/test",
    "release": "public/release",
    "model": "public/model",
    "synthetic": "public/synthetic",
    "scores": "private/scores.json",
    "counts": "public/test-counts.json",
    "classifier": "public/classifier",
}
#: The outputs that are made from each output.
_LATER = {
    "shards": ("release", "classifier", "model", "synthetic", "scores", "counts"),
    "test": ("scores", "counts"),
    "release": ("classifier", "model", "synthetic", "scores", "counts"),
    "model": ("synthetic", "scores", "counts"),
    "synthetic": ("scores", "counts"),
    "classifier": (),
    "scores": (),
    "counts": (),
}
_DESCRIPTIONS = {"release": ("release.json", "release"), "model": ("model.json", "model")}
#: What earlier versions recorded for an option that was left out.
_FORMER_DEFAULTS = [("fit", "crop")]
_ELSEWHERE = "A run into another --out makes a second release, and its ε adds to the first."


@dataclass(frozen=True)
class RunFolder:
    out: Path
    ledger: Path | None = None
    #: The outputs that were paid for and may not exist yet. Their options are settled, as if they did.
    paid: tuple[str, ...] = ()

    @property
    def private(self) -> Path:
        return self.out / "private"

    def place(self, made: str) -> Path:
        return self.out / PLACES[made]

    def describe(self) -> Json:
        done = [place for place in PLACES.values() if (self.out / place).exists()]
        return {"kind": "run", "format_version": self._read()["format_version"], "done": done}

    def made_with(self, made: str) -> Json:
        """The options of an output that is settled."""
        return self.tried_with(made) if self._is_settled(made) else {}

    def tried_with(self, made: str) -> Json:
        return self._read()["stages"].get(PLACES[made], {})

    def is_due(self, made: str, options: Json) -> bool:
        """Whether an output is still to be made. Once it is settled, other options are refused, not ignored."""
        records = self._read()["stages"]
        options = json.loads(json.dumps(options, default=str))
        later = [str(self.place(name)) for name in _LATER[made] if self._is_settled(name)]
        if self._is_settled(made):
            fault = self._difference(made, records.get(PLACES[made], {}), options)
            if fault is None:
                return not self.place(made).exists()
            if made not in ("shards", "test") or later or self._has_spent(made):
                raise UserError(f"{self.place(made)} {fault}. {_advice(made)}")
            logger.info("%s %s, and nothing was made from it yet. It is packed again.", self.place(made), fault)
            for name in ("shards", "test") if made == "shards" else (made,):
                shutil.rmtree(self.place(name), ignore_errors=True)
        elif later:
            raise UserError(
                f"{self.place(made)} is missing, and a new one would not match what was made from it. "
                f"Restore it, or remove {', '.join(later)}."
            )
        write_json(self.out / RECORD, KIND, {"stages": records | {PLACES[made]: options}})
        return True

    def _difference(self, made: str, before: Json, options: Json) -> str | None:
        """How an output differs from what is asked for: by the record, and by its own description."""
        if not self.place(made).exists():  # A paid job may have to go on with its ledger in another place.
            before = before | {"ledger": options.get("ledger")}
        elif made == "release":
            release = self._description("release")
            before = before | {name: release[name] for name in ("epsilon", "delta", "adjacency", "seed")}
        for name, value in options.items():
            if name == "state" or (name == "source" and "state" in before):
                continue
            was = before[name] if name in before else _default(name)
            if was != value and not _same_path(was, value) and not self._is_former_default(name, was, value):
                shown = "the default" if was is None else repr(was)
                return f"was made with another value of {name.replace('_', '-')} ({shown})"
        if made == "model":
            fitted_to = self._description("model")["release"]
            if _identity(fitted_to) != _identity(self._description("release")):
                return "was fitted to another release"
        if "state" not in options:
            return None
        if before["state"] != options["state"] if "state" in before else self._is_older(made, options):
            return "was made before the images, their labels or their persons changed"
        return None

    def _is_settled(self, made: str) -> bool:
        return made in self.paid or self.place(made).exists()

    def _is_former_default(self, name: str, was: object, value: object) -> bool:
        """Shards that were paid for stay as they are. Any others are packed again, by today's defaults."""
        return (name, was) in _FORMER_DEFAULTS and value == _default(name) and self._is_settled("release")

    def _is_older(self, made: str, options: Json) -> bool:
        """A record of format 1 has no digest of the source, so the times of change have to do."""
        if made not in ("shards", "test"):
            return False
        packed = (self.place(made) / "manifest.json").stat().st_mtime
        named = [Path(options[name]) for name in ("source", "labels", "persons") if options.get(name)]
        files = (file for path in named if path.exists() for file in ([path] if path.is_file() else path.rglob("*")))
        own = [] if named[0].is_relative_to(self.out.resolve()) else [self.out.resolve()]
        return any(
            file.is_file() and file.stat().st_mtime > packed for file in files if not any(map(file.is_relative_to, own))
        )

    def _has_spent(self, made: str) -> bool:
        return (self.place(made) / "ledger.json").exists() or any(self.place(made).glob(".partial-*"))

    def _description(self, made: str) -> Json:
        file, kind = _DESCRIPTIONS[made]
        return read_json(self.place(made) / file, kind)

    def _read(self) -> Json:
        return read_json(self.out / RECORD, KIND, EMPTY)


def _advice(made: str) -> str:
    if made in ("shards", "release"):
        return f"Repeat the first command on the first data. {_ELSEWHERE}"
    if made == "counts":
        return "Repeat the first command. Scores that are removed and published again are charged again."
    return "Repeat the first command, or remove it and what was made from it: that costs no privacy."


def _default(name: str) -> object:
    """What an option was before there was a record of it."""
    return None if name in ("source", "test", "publish_scores") else find_setting(name).default


def _same_path(was: object, value: object) -> bool:
    """Format 1 recorded a path as it was typed."""
    return isinstance(was, str) and was.startswith("~") and str(Path(was).expanduser()) == value


def _identity(release: Json) -> object:
    return release["epsilon"], release.get("record", {}).get("id")
