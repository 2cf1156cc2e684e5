"""Finding an extractor's files, on the model hub or in a local folder."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from vpntk_dist.common import local_names
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.tensors import write_tensors

LOCAL = "local"
SECOND_FLAG = "--second-extractor"


@dataclass(frozen=True)
class Weights:
    folder: Path
    name: str  # Safe to publish: the hub's name, or `local`.
    sha256: str


def find_weights(name: str, sha256: str | None = None, flag: str = "--extractor") -> Weights:
    """Resolve a folder, a hub name or a timm architecture. With `sha256`, insist on exactly those weights."""
    if name == LOCAL and sha256:
        if (known := local_names.recall(sha256)) is None or not Path(known).is_dir():
            raise UserError(f"This needs local weights with SHA-256 {sha256}. Give their folder with {flag}.")
        name = known
    if Path(name).is_dir():
        folder = Path(name).resolve()
        name = LOCAL
    else:
        folder, name = _from_hub(name, flag)
    files = sorted(folder.glob("*.safetensors"))
    if not files or not (folder / "config.json").is_file():
        raise UserError(f"{folder} is not an extractor: it needs config.json and weights as .safetensors.")
    hasher = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: hasher)
    found = hasher.hexdigest()
    if sha256 not in (None, found):
        raise UserError(
            f"The weights in {folder} have SHA-256 {found}, but the release was made with {sha256}. "
            f"Give a folder with those weights as {flag}."
        )
    if name == LOCAL:
        local_names.remember(found, str(folder))
    return Weights(folder, name, found)


def is_downloaded(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return all(isinstance(try_to_load_from_cache(name, file), str) for file in ("config.json", "model.safetensors"))


def _from_hub(name: str, flag: str) -> tuple[Path, str]:
    from huggingface_hub import snapshot_download

    if "/" not in name:
        import timm

        if name in timm.list_pretrained() or timm.is_model_pretrained(name):
            name = getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None) or name
    try:
        cached = is_downloaded(name)
        folder = snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"], local_files_only=cached)
    except Exception as error:  # The hub's client raises its transport's errors as well as its own.
        raise UserError(
            f"The extractor {name!r} is not a folder, and the model hub did not supply it ({type(error).__name__}). "
            f"Check the name, or give a folder with its config.json and model.safetensors as {flag}."
        ) from None
    return Path(str(folder)), name


def save_random_extractor(folder: Path, architecture: str = "resnet18") -> str:
    """Write an untrained timm model, for work that must not need a download. Returns its `--extractor`."""
    import timm

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        # A new ResNet's residual branches are zero by default, which would hide most of it.
        model = timm.create_model(architecture, zero_init_last=False if "resnet" in architecture else None)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"architecture": architecture, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    write_tensors(folder / "model.safetensors", model.state_dict())
    return str(folder)
