"""A trained prompt with its public description."""

from dataclasses import dataclass
from pathlib import Path

from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json, new_folder, read_json, write_json
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_dist.engine.prompts import Prompt, load_prompt
from vpntk_dist.privacy.statement import write_statement
from vpntk_dist.release.older import upgraded_model
from vpntk_dist.release.release import parse_description

DESCRIPTION, TENSORS = "model.json", "model.safetensors"
_KEYS = ("prompt", "config", "proportions", "release", "settings", "losses")


@dataclass(frozen=True)
class Model:
    prompt: Prompt
    #: The prompt's name, the classes' noisy `proportions`, the `release`'s description, `settings` and `losses`.
    description: Json

    def save(self, out: Path) -> None:
        with new_folder(out) as folder:
            write_tensors(folder / TENSORS, self.prompt.state_dict())
            write_json(
                folder / DESCRIPTION, "model", {"config": self.prompt.config, **self.description}, covers=[TENSORS]
            )
            write_statement(
                folder, self.description["release"], "model", self.description.get("holds_public_images", False)
            )

    @staticmethod
    def load(folder: str | Path) -> "Model":
        description = read_description(Path(folder))
        kind, tensors = load_prompt(description["prompt"]), read_tensors(Path(folder) / TENSORS)
        try:
            prompt = kind(description["config"])
            prompt.load_state_dict(tensors)
        except (KeyError, TypeError, RuntimeError):
            raise UserError(f"The tensors in {folder} do not match its description. Restore it from a copy.") from None
        return Model(prompt.eval(), description)


def read_description(folder: Path) -> Json:
    description = read_json(folder / DESCRIPTION, "model", _KEYS)
    parse_description(description["release"], folder)
    return upgraded_model(description)
