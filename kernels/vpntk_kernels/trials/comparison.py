"""Whether a device computes the sums rightly: each twin against its reference, and each kernel against its twin."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vpntk_kernels import reference
from vpntk_kernels.backend import uses_triton
from vpntk_kernels.dispatch import Call, Choice
from vpntk_kernels.layers import layer_positions, layer_statistics
from vpntk_kernels.pixels import modulus, stretch
from vpntk_kernels.trials.trial import TOLERANCE, Trial

# These sizes span several of a GPU's tiles, and end inside one.
_ROWS = Call("mean", torch.float32, 70, 272, 3, backward=True)
_SHALLOW = replace(_ROWS, op="ntk", widths=(144, 3))
FULL = (
    _SHALLOW,
    replace(_SHALLOW, dtype=torch.bfloat16, surrogate=4.0),
    replace(_SHALLOW, dtype=torch.bfloat16, backward=False),
    replace(_SHALLOW, dtype=torch.float16, backward=False),
    replace(_SHALLOW, dtype=torch.bfloat16, layer_norm=True),
    replace(_SHALLOW, widths=(144, 20, 3), layer_norm=True, surrogate=4.0),
    _ROWS,
    replace(_ROWS, op="moments"),
    replace(_ROWS, op="moments", dtype=torch.float16),
    replace(_ROWS, op="outer"),
    replace(_ROWS, op="residual", backward=False),
    replace(_ROWS, op="residual", dtype=torch.float16, classes=130, backward=False),
)
_FEW = Call("mean", torch.float32, 6, 48, 3)
QUICK = (
    *(replace(_FEW, op="ntk", dtype=dtype, widths=(48, 3)) for dtype in (torch.float32, torch.bfloat16)),
    *(replace(_FEW, op=op) for op in ("mean", "moments", "outer", "residual")),
)


class Verdict(NamedTuple):
    name: str
    ok: bool
    detail: str


def compare(device: torch.device, *, backend: str = "auto", quick: bool = False) -> list[Verdict]:
    """Check every operation on made-up rows, forward and backward, and its norm bound. An error is a failed verdict.

    On a CPU, "auto" checks the kernels too, in Triton's interpreter. `quick` checks only the forward pass, on a few
    rows, and only the code that `backend` runs.
    """
    triton = uses_triton(backend, device)
    if not quick and backend == "auto" and device.type == "cpu":
        triton = importlib.util.find_spec("triton") is not None
    ways = ["torch", "triton"] if triton else ["torch"]
    verdicts = [_verdict(str(call), partial(_sums, call, device, ways)) for call in (QUICK if quick else FULL)]
    checks: dict[str, Callable[..., list[tuple[bool, str]]]] = {"stretch": _stretch, "modulus": _modulus}
    statistics = partial(_layers, layer_statistics, reference.layer_statistics, backward=not quick)
    checks["statistics fp32"] = partial(statistics, dtype=torch.float32, bounded=True)
    checks["positions fp16"] = partial(_layers, layer_positions, reference.layer_positions, backward=not quick)
    if not quick:
        checks["statistics fp16 standardised"] = partial(statistics, bounded=True, standardise=True)
    return verdicts + [_verdict(name, partial(check, device, ways)) for name, check in checks.items()]


def _verdict(name: str, check: Callable[[], list[tuple[bool, str]]]) -> Verdict:
    try:
        with torch.inference_mode(False):
            findings = check()
    except Exception as error:
        return Verdict(name, False, " ".join(f"{type(error).__name__}: {error}".split()))
    failures = [text for ok, text in findings if not ok]
    return Verdict(name, not failures, "; ".join(failures or [text for _, text in findings]))


def _sums(call: Call, device: torch.device, ways: list[str]) -> list[tuple[bool, str]]:
    trial = Trial(call, device)
    findings = []
    for way in ways:
        name, other, standard = ("kernel", "twin", Choice("torch")) if way == "triton" else ("twin", "reference", None)
        error = trial.error(Choice(way), trial.results(standard))
        norm = trial.largest_norm(Choice(way))
        findings.append((error <= TOLERANCE[call.dtype], f"the {name} is {error:.0e} from the {other}"))
        findings.append((norm <= 1, f"a row of the {name} adds {norm:.7f} of its weight"))
    return findings


def _stretch(device: torch.device, ways: list[str]) -> list[tuple[bool, str]]:
    canvas = torch.randint(256, (3, 24, 24, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    sides = torch.tensor([0, 13, 24], dtype=torch.int32)
    found = {way: stretch(canvas.to(device), sides.to(device), torch.float32, backend=way) for way in ways}
    return _against(reference.stretch(canvas, sides), found)


def _modulus(device: torch.device, ways: list[str]) -> list[tuple[bool, str]]:
    generator = torch.Generator().manual_seed(0)
    maps = torch.rand(2, 3, 10, 10, generator=generator)
    filters = torch.rand(12, 1, 5, 5, generator=generator) - 0.5
    found = {way: modulus(maps.to(device), filters.to(device), 2, backend=way) for way in ways}
    return _against(reference.modulus(maps, filters, 2), found)


def _layers(
    fast: Callable[..., Tensor],
    exact: Callable[..., Tensor],
    device: torch.device,
    ways: list[str],
    backward: bool,
    dtype: torch.dtype = torch.float16,
    bounded: bool = False,
    **options: bool,
) -> list[tuple[bool, str]]:
    """On a transformer's tokens without the first. They span several pieces, and end inside one."""
    generator = torch.Generator().manual_seed(0)
    tokens = (torch.randn(3, 1 + 13 * 13, 272, generator=generator) + 1).to(device, dtype)
    maps = tokens[:, 1:].mT.unflatten(2, (13, 13)).requires_grad_()

    @torch.enable_grad()
    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        rows = function(maps, **options).flatten(1)
        pull = torch.arange(rows.shape[1], device=device).sin().expand_as(rows)
        gradients = torch.autograd.grad(rows, maps, pull) if backward else ()
        return [tensor.detach().double() for tensor in (rows, *gradients)]

    expected = results(exact)
    findings = []
    for way in ways:
        name = "kernel" if way == "triton" else "twin"
        found = results(partial(fast, backend=way))
        error = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]).max())
        norm = float(found[0].norm(dim=1).max())
        findings.append((error <= TOLERANCE[dtype], f"the {name} is {error:.0e} from the reference"))
        if bounded:
            findings.append((norm <= 1, f"a row of the {name} has the norm {norm:.7f}"))
    return findings


def _against(expected: Tensor, found: dict[str, Tensor]) -> list[tuple[bool, str]]:
    findings = []
    for way, result in found.items():
        error = float((result.cpu() - expected).abs().max())
        name = "kernel" if way == "triton" else "twin"
        findings.append((error <= TOLERANCE[torch.float32], f"the {name} is {error:.0e} from the reference"))
    return findings
