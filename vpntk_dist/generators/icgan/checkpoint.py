"""From an IC-GAN checkpoint to a frozen network."""

import re
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from vpntk_dist.common.errors import UserError

from .network import Architecture, BigGAN

_FIX = "Name the G_ema*.pth file of a cc_icgan_biggan_* model from https://github.com/facebookresearch/ic_gan."
#: Spectral normalisation's state: a singular vector, and a logged singular value.
_SPECTRAL_STATE = re.compile(r".*\.(u|sv)\d+")


def load_network(path: Path) -> BigGAN:
    """Read the checkpoint at `path` (a file, or a folder with one `G_ema*.pth`) into a frozen network on the CPU."""
    file = _find(path)
    state = _read(file)
    try:
        sizes = _architecture(state)
        condition_dim = state["blocks.0.0.bn1.gain.weight"].shape[1]
        weights = _fold_spectral_norm(state)
    except KeyError as error:
        raise _wrong(file, f"it has no tensor {error}") from error
    except (IndexError, ValueError, RuntimeError) as error:
        raise _wrong(file, f"a tensor has the wrong shape ({error})") from error
    # Models trained without one of the two conditions still store its unused embedding.
    if condition_dim == sizes.chunk + sizes.instance_dim:
        raise _wrong(file, "it was trained without classes")
    if condition_dim == sizes.chunk + sizes.class_dim:
        raise _wrong(file, "it was trained without instances")
    with torch.device("meta"):
        network = BigGAN(sizes)
    expected = {key: tensor.shape for key, tensor in network.state_dict().items()}
    if misfits := set(expected.items()) ^ {(key, tensor.shape) for key, tensor in weights.items()}:
        raise _wrong(file, f"the tensor {min(misfits)[0]!r} is missing, unknown or of the wrong shape")
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise _wrong(file, "some of its weights are not finite")
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)


def _wrong(file: Path, cause: str) -> UserError:
    return UserError(f"{file} is not a class-conditional IC-GAN generator: {cause}. {_FIX}")


def _find(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"The IC-GAN checkpoint {path} does not exist. {_FIX}")
    if not path.is_dir():
        return path
    files = sorted(path.glob("G_ema*.pth"))
    if len(files) != 1:
        found = " and ".join(file.name for file in files) or "no G_ema*.pth"
        raise UserError(f"The folder {path} holds {found}, and one checkpoint is needed. {_FIX}")
    return files[0]


def _read(file: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise _wrong(file, f"it cannot be read ({error})") from error
    except Exception as error:  # Unpickling a foreign file can raise anything.
        raise _wrong(file, "it is damaged, still an archive, or holds objects that are unsafe to load") from error
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise _wrong(file, "it is not a dictionary of tensors")
    # Distributed training saves its keys under "module.".
    return {key.removeprefix("module."): tensor.float() for key, tensor in state.items()}


def _architecture(state: dict[str, Tensor]) -> Architecture:
    classes, class_dim = state["shared.weight"].shape
    instance_dim, feature_dim = state["shared_feat.weight"].shape
    widths = [state["blocks.0.0.conv1.weight"].shape[1]]
    while (key := f"blocks.{len(widths) - 1}.0.conv1.weight") in state:
        widths.append(state[key].shape[0])
    attention = frozenset(index for index in range(len(widths) - 1) if f"blocks.{index}.1.gamma" in state)
    chunk = state["linear.weight"].shape[1]
    return Architecture(classes, class_dim, feature_dim, instance_dim, chunk, tuple(widths), attention)


def _fold_spectral_norm(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Divide each weight `W` that has a stored vector `u` by `‖W v‖`, where `v = Wᵀu / ‖Wᵀu‖`.

    The network was trained with this one-step estimate of the largest singular value, not with the exact one.
    """
    weights = {key: tensor for key, tensor in state.items() if not _SPECTRAL_STATE.fullmatch(key)}
    for layer in (key.removesuffix(".u0") for key in state if key.endswith(".u0")):
        weight = state[f"{layer}.weight"]
        matrix = weight.flatten(1)
        right = functional.normalize(state[f"{layer}.u0"].flatten() @ matrix, dim=0)
        weights[f"{layer}.weight"] = weight / (matrix @ right).norm()
    return weights
