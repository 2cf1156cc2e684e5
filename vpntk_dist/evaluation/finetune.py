"""Fine-tune any timm model on a synthetic set. It needs torch and timm, and no vpntk.

    python finetune.py synthetic --out tuned --test REAL

REAL has a folder of real images for each class. `timm.create_model("local-dir:tuned", pretrained=True)` loads the
result. vpntk's `finetune` judge trains by this very file, so its score is the one that you can expect.
"""

import argparse
import io
import json
import math
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

MODEL = "timm/resnet50.a1_in1k"
SEED = 0
EPOCHS = 4
LEAST_STEPS = 50
MOST_STEPS = 600
BATCH = 32
HEAD_RATE = 1e-2
#: Batch norm makes a network indifferent to the scale of its filters, so it bears far larger steps.
BATCH_NORM_RATE = 3e-3
BODY_RATE = 1e-4
#: The share of the steps over which the rates rise.
WARM_UP = 0.2
WEIGHT_DECAY = 0.05
SMOOTHING = 0.1


def new_model(name: str, classes: int) -> Any:
    """`name` is that of a folder or of a model on the hub. A random head would push the body about, so it is zero."""
    import timm

    source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}" if "/" in name else name
    model: Any = timm.create_model(source, pretrained=True, num_classes=classes)
    for weight in model.get_classifier().parameters():
        nn.init.zeros_(weight)
    return model


def usual_transform(config: dict[str, Any]) -> Callable[[Image.Image], Tensor]:
    """From an RGB image to uint8 [3, side, side], resized and cropped as a model's `pretrained_cfg` says."""
    from timm.data import create_transform, resolve_data_config

    return create_transform(**resolve_data_config(pretrained_cfg=config), normalize=False)


def logits_of(model: Any, pixels: Tensor) -> Tensor:
    """For uint8 images [n, side, side, 3]."""
    device = next(model.parameters()).device
    mean, std = (torch.tensor(model.pretrained_cfg[name], device=device) for name in ("mean", "std"))
    return model(((pixels.to(device) / 255 - mean) / std).permute(0, 3, 1, 2))


def steps_for(count: int) -> int:
    return min(max(math.ceil(EPOCHS * count / BATCH), LEAST_STEPS), MOST_STEPS)


def training(model: Any, pixels_of: Callable[[Tensor], Tensor], labels: Tensor, seed: int) -> Iterator[float]:
    """Train in place, and yield each step's loss. `pixels_of` gives the images of some rows, as `logits_of` wants."""
    torch.manual_seed(seed)
    model.train().to(memory_format=torch.channels_last)
    head = list(model.get_classifier().parameters())
    body = [weight for weight in model.parameters() if all(weight is not own for own in head)]
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    rates = [BATCH_NORM_RATE if has_batch_norm else BODY_RATE, HEAD_RATE]
    steps = steps_for(len(labels))
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}], weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, steps, pct_start=WARM_UP, cycle_momentum=False)
    order = torch.cat([torch.randperm(len(labels)) for _ in range(math.ceil(steps * BATCH / len(labels)))])
    for rows in order.split(BATCH)[:steps]:
        pixels = pixels_of(rows)
        logits = logits_of(model, torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, pixels.flip(2), pixels))
        loss = nn.functional.cross_entropy(logits, labels[rows].to(logits.device), label_smoothing=SMOOTHING)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        yield loss.item()
    model.eval().to(memory_format=torch.contiguous_format)


def read_set(folder: Path) -> tuple[dict[str, Any], list[tuple[bytes, int]]]:
    """The description of the set's release, and each sample's PNG and class, from tars or from class folders."""
    if (folder / "folders.json").exists():
        release = json.loads((folder / "folders.json").read_bytes())["release"]
        paths = sorted(folder.glob("*/[!.]*.png"), key=lambda path: path.name)
        return release, [(path.read_bytes(), release["classes"].index(unquote(path.parent.name))) for path in paths]
    release = json.loads((folder / "manifest.json").read_bytes())["extra"]["release"]
    samples = []
    for path in sorted(folder.glob("shard-*.tar")):
        with tarfile.open(path) as tar:
            files = {member.name: stream.read() for member in tar if (stream := tar.extractfile(member))}
        keys = [name.removesuffix(".png") for name in files if name.endswith(".png")]
        samples += [(files[f"{key}.png"], int(files[f"{key}.cls"])) for key in keys]
    return release, samples


def real_images(folder: Path, classes: list[str]) -> list[tuple[Path, int]]:
    """Each image below the folders of the classes, with its class."""
    found = []
    for path in sorted(folder.glob("[!.]*/**/[!.]*")):
        if path.suffix.lower() in Image.registered_extensions():
            name = unquote(path.relative_to(folder).parts[0])
            if name not in classes:
                raise SystemExit(f"{path} is in no folder of a class. The classes are {classes}.")
            found.append((path, classes.index(name)))
    if not found:
        raise SystemExit(f"{folder} holds no images in class folders.")
    return found


def decoded(data: bytes, reading: dict[str, Any]) -> Image.Image:
    """Upright, with three channels, and grey or padded to a square if the private images were."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode.startswith("I;16"):
        image = image.point(lambda level: level / 257 + 0.5)
    image = image.convert("L" if reading.get("grey") else "RGB").convert("RGB")
    fit = reading.get("fit", "crop")
    if fit == "pad" or (fit == "auto" and 5 * min(image.size) < 4 * max(image.size)):
        square = Image.new("RGB", (max(image.size), max(image.size)))
        square.paste(image, ((square.width - image.width) // 2, (square.height - image.height) // 2))
        return square
    return image


def main() -> None:
    from timm.models._hub import save_for_hf
    from tqdm import tqdm

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("synthetic", type=Path, nargs="?", default=Path(__file__).with_name("synthetic"))
    parser.add_argument("--model", default=MODEL, help="a timm model's name or folder (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="tuned", help="a new folder (default: %(default)s)")
    parser.add_argument("--test", type=Path, help="real images to score on, in a folder for each class")
    parser.add_argument("--seed", type=int, default=SEED)
    options = parser.parse_args()
    release, samples = read_set(options.synthetic)
    classes = release["classes"]
    real = real_images(options.test, classes) if options.test else []
    if options.out.exists():
        parser.error(f"{options.out} already exists: give a new --out")
    model = new_model(options.model, len(classes)).to("cuda" if torch.cuda.is_available() else "cpu")
    transform = usual_transform(model.pretrained_cfg)

    def prepared(data: bytes) -> Tensor:
        return transform(decoded(data, release.get("reading", {}))).permute(1, 2, 0)

    def pixels_of(rows: Tensor) -> Tensor:
        return torch.stack([prepared(samples[row][0]) for row in rows])

    labels = torch.tensor([label for _, label in samples])
    losses = list(tqdm(training(model, pixels_of, labels, options.seed), total=steps_for(len(labels)), disable=None))
    save_for_hf(model, options.out, {"label_names": classes}, safe_serialization=True)
    with torch.no_grad():
        right = [logits_of(model, prepared(path.read_bytes())[None]).argmax().item() == label for path, label in real]
    accuracy = sum(right) / len(right) if right else None
    print(json.dumps({"model": str(options.out), "last_loss": losses[-1], "accuracy": accuracy}))


if __name__ == "__main__":
    main()
