"""Finding an extractor's files, on the model hub or in a local folder."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from vpntk_dist.common import local_names
from vpntk_dist.common.errors import UserError
from vpntk_dist.common.storage import Json
from vpntk_dist.common.tensors import write_tensors

LOCAL = "local"
#: For a model that does not say at which side it was trained.
USUAL_SIDE = 224
DINOV2_CROP = 98


@dataclass(frozen=True)
class Weights:
    folder: Path
    name: str  # Safe to publish: the hub's name, or `local`.
    sha256: str

    @property
    def side(self) -> int:
        """The side that the model was trained for, as its own files give it."""
        config = json.loads((self.folder / "config.json").read_bytes())
        if "architecture" in config:
            return int(config.get("pretrained_cfg", {}).get("input_size", [USUAL_SIDE])[-1])
        file = self.folder / "preprocessor_config.json"
        preprocessor = json.loads(file.read_bytes()) if file.exists() else {}
        size = preprocessor.get("crop_size") or preprocessor.get("size") or config.get("image_size") or USUAL_SIDE
        return int(min(size.values()) if isinstance(size, dict) else size)

    @property
    def least_side(self) -> int:
        """The smallest side that it was trained for. DINOv2 also learnt from small crops, and is poor in between."""
        config = json.loads((self.folder / "config.json").read_bytes())
        is_dinov2 = str(config.get("model_type")).startswith("dinov2")
        return min(self.side, DINOV2_CROP) if is_dinov2 else self.side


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


def save_random_extractor(folder: Path, architecture: str = "resnet18", side: int = 32) -> str:
    """Write an untrained timm model that is fed at `side`, for work without a download. Returns its `--extractor`."""
    import timm

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        # A new ResNet's residual branches are zero by default, which would hide most of it.
        model = timm.create_model(architecture, zero_init_last=False if "resnet" in architecture else None)
    folder.mkdir(parents=True, exist_ok=True)
    usual: Json = dict(model.pretrained_cfg)  # type: ignore[arg-type]
    if not usual.get("fixed_input_size"):
        usual["input_size"] = (3, side, side)
    config = {"architecture": architecture, "pretrained_cfg": usual}
    (folder / "config.json").write_text(json.dumps(config))
    write_tensors(folder / "model.safetensors", model.state_dict())
    return str(folder)
