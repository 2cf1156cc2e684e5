"""The figure of docs/explanation/images.md: the same noise, drawn with more and more of the default prompt's steps.

vpntk run eurosat/train --out fields --epsilon 1 --size 32 --classes-are-public
python experiments/drawing_steps.py fields/public/model docs/figures/drawing-steps.png
"""

import argparse
from dataclasses import replace

import torch
from matplotlib.figure import Figure
from torch import Tensor

from vpntk_dist.engine.fitting.model import Model
from vpntk_dist.methods.images import fields
from vpntk_dist.methods.images.steered import Steered

#: Each row's title, and the settings that switch off the steps after it.
STEPS: dict[str, dict[str, float]] = {
    "2, 5. The class's\nGaussian and traits": {"patches": 0, "warp": 0, "diffusion": 0, "reach": 0},
    "3. Patches\nand a warp": {"diffusion": 0, "reach": 0},
    "4. Flattened": {"reach": 0},
    "6. Steered by\nthe classifier": {},
}
MOST_CLASSES = 10


@torch.no_grad()
def draw_steps(prompt: Steered, classes: int, seed: int) -> dict[str, Tensor]:
    """By title, one image of each class after that step."""
    noise = torch.randn(classes, prompt.noise_dim, generator=torch.Generator().manual_seed(seed))
    _, shapes, _, _ = noise.split(prompt.sizes, 1)
    leaves = fields.leaves(shapes, prompt.canvas.channels, prompt.canvas.side)
    # They are on the spectrum's colour axes, at no particular contrast. The first axis is brightness.
    brightness = leaves[:, :1] - leaves[:, :1].amin((2, 3), keepdim=True)
    rows = {"1. Dead leaves\n(brightness)": brightness / brightness.amax((2, 3), keepdim=True)}
    whole = prompt.steering
    for title, switched_off in STEPS.items():
        prompt.steering = replace(whole, **switched_off)
        rows[title] = prompt(torch.arange(classes), noise)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="of --preset images, fitted without a generator")
    parser.add_argument("out", help="the PNG to write")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = Model.load(options.model)
    names = model.description["release"]["classes"][:MOST_CLASSES]
    rows = draw_steps(model.prompt, len(names), options.seed)
    figure = Figure((len(names) + 1.4, len(rows) + 0.25), layout="constrained")
    grid = figure.subplots(len(rows), len(names), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for cells, (title, images) in zip(grid, rows.items(), strict=True):
        cells[0].set_ylabel(title, rotation=0, ha="right", va="center", fontsize=10)
        for cell, image in zip(cells, images, strict=True):
            cell.imshow(image.expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1), interpolation="nearest")
    for cell, name in zip(grid[0], names, strict=True):
        cell.set_title(name, fontsize=7, parse_math=False)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
