"""The folder of a sweep. Each output is found by what decides it, so cells, reruns and other files share it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vpntk_dist.commands.fit import check_fit, keyed
from vpntk_dist.commands.run.chain import MODEL, RELEASE, SCORES, SHARDS, STATE, SYNTHETIC, TEST
from vpntk_dist.commands.run.inputs import Inputs, absolute, is_packed
from vpntk_dist.commands.run.rehearsal import makes_images
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import Options
from vpntk_dist.common.storage import Json, digest, read_json, write_json
from vpntk_dist.engine.releasing.presets import load_preset
from vpntk_dist.release.older import DEFAULT_PRESET, DEFAULT_SIZES
from vpntk_dist.release.recipe import NO_EXTRACTOR

RECORD = "sweep.json"
KIND = "sweep record"
_STEP_OF = {SHARDS: "pack", RELEASE: "embed", MODEL: "fit", SYNTHETIC: "sample", SCORES: "evaluate"}
_PUBLIC = (RELEASE, MODEL, SYNTHETIC)
_KEY_LENGTH = 16

# A name that changes has its release paid for again, so these stay as versions before 0.4 had them.
#: It marks a folder that was begun since.
EMPTY: Json = {"defaults": "0.4"}
#: Format 1 named shards and releases by these options, and by any other that is not at its default.
_FORMAT_1_OPTIONS = {
    SHARDS: ("task", "split", "labels", "classes", "persons", "shard_size", "test_fraction"),
    RELEASE: ("epsilon", "delta", "preset", "size", "extractor", "seed", "unit", "adjacency"),
}


@dataclass(frozen=True)
class SweepFolder:
    """Public outputs are numbered in the order made, and the private record says which is which."""

    inputs: Inputs
    steps: Steps
    repeat: int

    @property
    def private(self) -> Path:
        return self.inputs.out / "private"

    @property
    def ledger(self) -> Path | None:
        return None if is_packed(self.inputs.source) else self.private / "ledger.json"

    def place(self, made: str) -> Path:
        if made == TEST:
            shards = self.place(SHARDS).name.removeprefix("shards-")
            given = [path and absolute(path) for path in (self.inputs.test, self.inputs.test_labels)]
            name = shards if self.steps.pack.test_fraction else digest([shards, given])[:_KEY_LENGTH]
            return self.private / f"test-{name}"
        if made in _FORMAT_1_OPTIONS and (older := self._path(made, self._format_1_keys[made])).exists():
            return older
        if made not in _PUBLIC:
            return self._path(made, self.keys[made])
        keys = [*self._read().get(made, []), self.keys[made]]
        return self._path(made, str(keys.index(self.keys[made]) + 1))

    def is_due(self, made: str, options: Json) -> bool:
        place = self.place(made)
        record = self._read()
        states = record.get("states", {})
        if place.exists():
            if states.get(place.name, options.get(STATE)) != options.get(STATE):
                raise UserError(
                    f"{place} was made before the images, their labels or their persons changed. Put them back, or "
                    "sweep into another --out, whose releases then add to the cost of these."
                )
            return False
        if made in _PUBLIC and self.keys[made] not in record.setdefault(made, []):
            record[made].append(self.keys[made])
        write_json(self.private / RECORD, KIND, record | {"states": states | {place.name: options.get(STATE)}})
        return True

    @cached_property
    def keys(self) -> dict[str, str]:
        """Each covers those before it. A default and the same value spelt out give one key."""
        steps = self.steps
        preset = load_preset(self.steps.embed.preset)
        prompt, settings = check_fit(steps.fit, steps.embed.preset)
        size = steps.embed.size or preset.size
        extractor = steps.embed.extractor or preset.extractor or NO_EXTRACTOR
        filled: dict[str, Json] = {
            "pack": {"split": steps.pack.split or "train"},
            "embed": {"size": size, "extractor": extractor, "unit": steps.embed.unit or "image", "repeat": self.repeat},
            "fit": keyed(settings) | {"prompt": prompt, "extractor": None},
            "evaluate": {"size": steps.evaluate.size or size, "test": self.inputs.test and absolute(self.inputs.test)},
        }
        keys = {}
        key = absolute(self.inputs.source)
        for made, step in _STEP_OF.items():
            key = keys[made] = digest([key, _changed(getattr(steps, step)) | filled.get(step, {})])[:_KEY_LENGTH]
        return keys

    @cached_property
    def _format_1_keys(self) -> dict[str, str]:
        keys = {}
        key = absolute(self.inputs.source)
        defaults = {"size": load_preset(self.steps.embed.preset).size}
        for made, names in _FORMAT_1_OPTIONS.items():
            options = getattr(self.steps, _STEP_OF[made])
            given = {name: options.decisive()[name] for name in names} | _changed(options)
            spelt = {name: str(defaults.get(name) if value is None else value) for name, value in given.items()}
            key = keys[made] = digest([key, spelt, self.repeat if made == RELEASE else None])[:_KEY_LENGTH]
        return keys

    def _path(self, made: str, name: str) -> Path:
        if made == SCORES:
            return self.private / "scores" / f"{name}.json"
        return (self.inputs.out / "public" if made in _PUBLIC else self.private) / f"{made}-{name}"

    def _read(self) -> Json:
        file = self.private / RECORD
        return {k: v for k, v in read_json(file, KIND).items() if k != "format_version"} if file.exists() else {}


def is_older(out: Path) -> bool:
    record = out / "private" / RECORD
    return record.exists() and "defaults" not in read_json(record, KIND)


def with_older_defaults(options: Json) -> Steps:
    """What these options meant when an older folder was begun."""
    options = {"preset": DEFAULT_PRESET} | options
    steps = Steps.of(options)
    size = steps.embed.size or DEFAULT_SIZES.get(steps.embed.preset)
    judge = steps.evaluate.classifier or ("cnn" if makes_images(steps) else "linear")
    return Steps.of(options | {"embed.size": size, "evaluate.classifier": judge})


def _changed(options: Options) -> Json:
    """The decisive options that are not at their defaults, so that a new option renames nothing."""
    defaults = {name: setting.default for name, setting in options.settings().items()} | {"preset": DEFAULT_PRESET}
    return {name: value for name, value in options.decisive().items() if name != "ledger" and value != defaults[name]}
