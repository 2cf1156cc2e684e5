"""A trained prompt with its public description."""

import logging
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, new_folder, read_json, write_json
from vpntk_dist.common.tensors import Tensors, checksum, read_tensors, write_tensors
from vpntk_dist.engine.prompts import Prompt, Settings, load_prompt
from vpntk_dist.privacy.statement import write_statement
from vpntk_dist.release.older import model_tensors, upgraded_model
from vpntk_dist.release.release import Release, parse_description

logger = logging.getLogger("vpntk")
DESCRIPTION = "model.json"
TENSORS = "model.safetensors"
#: What only `fit --resume` reads, and the description's key for its checksum.
TRAINING = "training.safetensors"
_TRAINING_CHECKSUM = "training_sha256"
#: The folder of the release, in a model whose prompt needs it.
RELEASE = "release"
_KEYS = ("prompt", "config", "proportions", "release", "settings", "losses")


@dataclass(frozen=True)
class Model:
    prompt: Prompt
    #: The prompt's name, the classes' noisy `proportions`, the `release`'s description, `settings` and `losses`.
    description: Json

    @property
    def settings(self) -> Settings:
        stored = self.description["settings"]
        kind = type(self.prompt.defaults)
        return kind(**{field.name: stored[field.name] for field in fields(kind) if field.name in stored})

    @property
    def holds_public_images(self) -> bool:
        return bool(self.description["holds_public_images"])

    def is_of(self, release: Release) -> bool:
        """A release of format 1 has no id, but the noise in its proportions is its own."""
        identity = self.description["release"].get("record", {}).get("id")
        if identity is not None:
            return bool(identity == release.record.get("id"))
        same_classes = self.description["release"]["classes"] == list(release.classes)
        return same_classes and bool(np.allclose(self.description["proportions"], release.proportions(), 0, 1e-12))

    def save(self, out: Path, release: Release, training: Tensors) -> None:
        """`training` is the state of the optimiser and the objective."""
        description = {**self.description, "config": self.prompt.config}
        with new_folder(out) as folder:
            write_tensors(folder / TENSORS, self.prompt.state_dict())
            if training:
                write_tensors(folder / TRAINING, training)
                description[_TRAINING_CHECKSUM] = checksum(training)
            if self.prompt.needs_release:
                release.save(folder / RELEASE)
            write_json(folder / DESCRIPTION, "model", description, covers=[TENSORS])
            write_statement(folder, self.description["release"], "model", self.holds_public_images)

    @staticmethod
    def load(folder: str | Path) -> "Model":
        description = read_description(Path(folder))
        kind = load_prompt(description["prompt"])
        tensors = read_tensors(Path(folder) / TENSORS)
        try:
            prompt = kind(description["config"])
            prompt.load_state_dict(model_tensors(description, tensors, prompt.state_dict()))
        except (KeyError, TypeError, RuntimeError):
            raise UserError(f"The tensors in {folder} do not match its description. Restore it from a copy.") from None
        return Model(prompt.eval(), description)

    def read_release(self, folder: Path) -> Release:
        """The copy that a model keeps for a prompt that needs it."""
        release = Release.load(folder / RELEASE)
        if not self.is_of(release):
            raise UserError(f"{folder / RELEASE} is not the release that this model was fitted to. Put that one back.")
        return release

    def read_training(self, folder: Path) -> Tensors:
        if not (folder / TRAINING).exists():
            logger.info("%s holds no state of its optimiser, which therefore starts afresh.", folder)
            return {}
        training = read_tensors(folder / TRAINING)
        if checksum(training) != self.description.get(_TRAINING_CHECKSUM):
            raise UserError(f"{folder / TRAINING} fails its checksum. Restore it, or remove it to go on without.")
        return training


def read_description(folder: Path) -> Json:
    description = read_json(folder / DESCRIPTION, "model", _KEYS)
    parse_description(description["release"], folder)
    return upgraded_model(description)
