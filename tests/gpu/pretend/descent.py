"""What a step of the descent asks of a GPU outside its extractors: `python -m gpu.pretend.descent MODEL [IMAGES]`.

The extractors' passes of that step are run again by themselves, and taken off. The bytes grow evenly with the images,
so they are counted for two small blocks and given for a block of IMAGES. No kernel's values are computed.
"""

import json
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch

from gpu.pretend import device
from vpntk_dist import sample
from vpntk_dist.common.monitor import Progress
from vpntk_dist.common.ranks import Ranks
from vpntk_dist.engine.extractors import Extractor
from vpntk_kernels import launch

#: Ops that add with atomics on CUDA, in an order that changes from run to run.
UNORDERED = {
    *("index_add", "index_add_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_", "put", "put_"),
    *("grid_sampler_2d_backward", "_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "bincount", "histc"),
    *("upsample_bilinear2d_backward", "_upsample_bilinear2d_aa_backward", "upsample_bicubic2d_backward"),
    *("_upsample_bicubic2d_aa_backward", "reflection_pad2d_backward", "replication_pad2d_backward"),
}
BLOCKS = (2, 4)


def tallies():
    return device.launched.copy(), device.moved.copy(), device.counts.copy()


def since(before):
    return [now - then for now, then in zip(tallies(), before, strict=True)]


def steps_of(model, card, images, **options):
    """For each step but the first: its tallies, and the extractors' passes in it."""
    marks, passes = [], [[]]
    update = Progress.update

    def note_step(progress, *arguments, **figures):
        if "loss" in figures:
            marks.append(tallies())
            passes.append([])
        update(progress, *arguments)

    def noting(run):
        return lambda *arguments: passes[-1].append((run, *arguments)) or run(*arguments)

    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        stack.enter_context(mock.patch.object(Ranks, "alone", lambda: Ranks(0, 1, card)))
        stack.enter_context(mock.patch.object(Progress, "update", note_step))
        for kind in Extractor.__subclasses__():
            stack.enter_context(mock.patch.object(kind, "run", noting(kind.run)))
        sample(model, Path(folder) / "synthetic", count=images, backend="triton", **options)
    spent = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(marks)]
    return list(zip(spent, passes[1:], strict=False))


def outside_extractors(step):
    """Its launches and bytes by op, and the extractors' own."""
    (launched, moved, _), passes = step
    own = [Counter(), Counter()]
    for run, extractor, x, *rest in passes:
        x = x.detach().requires_grad_()
        before = tallies()
        pooled, maps = run(extractor, x, *rest)
        outputs = [output for output in (pooled, *maps) if output is not None]
        torch.autograd.grad(outputs, x, [output.detach() for output in outputs])
        own = [total + part for total, part in zip(own, since(before), strict=False)]
    return launched - own[0], moved - own[1], *own


def main(model, images=256, effort=0.02):
    def count_only(kernel, programs, *args, **constants):
        device.note_launch(kernel.__name__, args)

    launch.run_compiled = count_only
    card = device.install()
    steps = [steps_of(model, card, block, effort=float(effort), precision="bf16")[-1] for block in BLOCKS]
    few, more = map(outside_extractors, steps)
    reach = (int(images) - BLOCKS[0]) / (BLOCKS[1] - BLOCKS[0])

    def megabytes(place):
        return Counter(
            {op: (few[place][op] + (size - few[place][op]) * reach) / 1e6 for op, size in more[place].items()}
        )

    found = {
        "launches": more[0].total(),
        "megabytes": round(megabytes(1).total()),
        "extractors": {"launches": more[2].total(), "megabytes": round(megabytes(3).total())},
        "with_atomics": {op: count for op, count in steps[1][0][0].items() if op in UNORDERED},
        "by_op": {op: [more[0][op], round(size)] for op, size in megabytes(1).most_common(20)},
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
