"""The folder of a sweep. Each output is found by what decides it, so cells, reruns and other files share it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vpntk_dist.commands.fit import check_fit
from vpntk_dist.commands.run.chain import MODEL, RELEASE, SCORES, SHARDS, STATE, SYNTHETIC, TEST
from vpntk_dist.commands.run.inputs import Inputs, absolute, is_packed
from vpntk_dist.commands.steps import Steps
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.options import Options
from vpntk_dist.common.storage import Json, digest, read_json, write_json
from vpntk_dist.engine.presets import load_preset
from vpntk_dist.engine.prompts import load_prompt
from vpntk_dist.release.recipe import NO_EXTRACTOR

RECORD, KIND = "sweep.json", "sweep record"
_STEP_OF = {SHARDS: "pack", RELEASE: "embed", MODEL: "fit", SYNTHETIC: "sample", SCORES: "evaluate"}
_PUBLIC = (RELEASE, MODEL, SYNTHETIC)
#: Under format 1, an output's name was a digest of the source's path and of these options.
_FORMAT_1 = {
    "pack": ("task", "split", "labels", "classes", "persons", "shard_size", "test_fraction"),
    "embed": ("epsilon", "delta", "preset", "size", "extractor", "seed", "unit", "adjacency"),
    "fit": ("steps", "seed", "generator", "prompt", "kappa", "lr", "alpha", "loss", "optimizer", "bank", "extractor"),
    "sample": ("count", "seed", "format", "generator"),
    "evaluate": ("classifier", "size", "extractor", "fidelity", "fidelity_extractor", "seed"),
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
            return self.private / f"test-{shards if self.steps.pack.test_fraction else digest([shards, given])[:16]}"
        if (older := self._path(made, self._format_1_keys[made])).exists():
            return older
        if made not in _PUBLIC:
            return self._path(made, self.keys[made])
        numbers = self._read().get(made, [])
        return self._path(
            made, str((numbers.index(self.keys[made]) if self.keys[made] in numbers else len(numbers)) + 1)
        )

    def is_due(self, made: str, options: Json) -> bool:
        place, record = self.place(made), self._read()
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
        steps, preset = self.steps, load_preset(self.steps.embed.preset)
        prompt, settings = check_fit(steps.fit, steps.embed.preset)
        size, extractor = steps.embed.size or preset.size, steps.embed.extractor or preset.extractor or NO_EXTRACTOR
        judge = "linear" if load_prompt(prompt).output == "features" else "cnn"
        filled: dict[str, Json] = {
            "pack": {"split": steps.pack.split or "train"},
            "embed": {"size": size, "extractor": extractor, "unit": steps.embed.unit or "image", "repeat": self.repeat},
            "fit": {**vars(settings), "prompt": prompt, "extractor": None},
            "evaluate": {
                "size": steps.evaluate.size or size,
                "classifier": steps.evaluate.classifier or judge,
                "test": self.inputs.test and absolute(self.inputs.test),
            },
        }
        keys, key = {}, absolute(self.inputs.source)
        for made, step in _STEP_OF.items():
            key = keys[made] = digest([key, _changed(getattr(steps, step)) | filled.get(step, {})])[:16]
        return keys

    @cached_property
    def _format_1_keys(self) -> dict[str, str]:
        """An option that format 1 lacked changes the key, so that nothing made without it is taken."""
        steps, keys, key = self.steps, {}, absolute(self.inputs.source)
        preset = "painter" if steps.embed.preset == "images" else steps.embed.preset
        prompt = load_prompt(steps.fit.prompt or load_preset(preset).prompt)
        defaults = {"size": load_preset(preset).size, **vars(prompt.defaults)}
        more = {"embed": self.repeat, "evaluate": self.inputs.test and absolute(self.inputs.test)}
        for made, step in _STEP_OF.items():
            options = getattr(steps, step)
            given = {name: options.decisive()[name] for name in _FORMAT_1[step]} | _changed(options)
            spelt = {name: str(defaults.get(name) if value is None else value) for name, value in given.items()}
            key = keys[made] = digest([key, spelt, more.get(step)])[:16]
        return keys

    def _path(self, made: str, name: str) -> Path:
        if made == SCORES:
            return self.private / "scores" / f"{name}.json"
        return (self.inputs.out / "public" if made in _PUBLIC else self.private) / f"{made}-{name}"

    def _read(self) -> Json:
        file = self.private / RECORD
        return {k: v for k, v in read_json(file, KIND).items() if k != "format_version"} if file.exists() else {}


def _changed(options: Options) -> Json:
    """The decisive options that are not at their defaults, so that a new option renames nothing."""
    settings = options.settings()
    return {name: v for name, v in options.decisive().items() if name != "ledger" and v != settings[name].default}
