"""The ε of Gaussian steps that each read a Poisson sample of the units. Every bound is independent of the data.

Steps that read every unit compose in closed form. Otherwise `prv_accountant` (Gopi, Lee and Wutschitz, 2021) composes
privacy losses numerically, and we take its upper bound. It knows only the removal of a unit, so `_Loss` describes to it
the worst pair of outputs for the other neighbours too.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from prv_accountant import PrivacyRandomVariable, PRVAccountant
from prv_accountant.other_accountants import RDP
from scipy.optimize import brentq
from scipy.special import logsumexp, ndtr

from vpntk_dist.common.errors import UserError
from vpntk_dist.privacy.calibration import SENSITIVITY, Guarantee, epsilon_for, sigma_for

#: How far the differing unit pulls the output up in one data set, and down in its neighbour.
PULLS = {"replace": [(1, 1)], "add-remove": [(1, 0), (0, 1)]}
#: The numerical bound lies about this fraction above the exact ε.
SLACK = 0.01
#: Past these, floating point would decide the numerical bound, and the looser one from Rényi divergences stands.
MOST_EPSILON = 200
DELTAS = (1e-10, 1e-2)
ORDERS = [1 + 2 ** (half / 2) for half in range(-10, 21)]
#: The ε for which sampled steps can be calibrated, at any δ from `LEAST_DELTA`.
EPSILONS = (0.1, 1000)
LEAST_DELTA = 1e-20
_BISECTIONS = 10
#: In log σ: the stride of the search for a bracket, and the precision of the result.
_STRIDE = 0.2
_PRECISION = 2e-3
#: An integral reaches so many deviations beyond its peaks, with so many points in each.
_TAIL = 12
_POINTS = 8


@dataclass(frozen=True, order=True)
class Spend:
    """`steps` noisy values, each computed from a fresh secret sample that holds a unit with probability `rate`.

    If one more unit in the sample moves the value by at most `b`, its noise is `sigma × b × SENSITIVITY[adjacency]`.
    """

    sigma: float
    rate: float = 1.0
    steps: int = 1


def total_epsilon(spends: Sequence[Spend], delta: float, adjacency: str) -> float:
    """An ε at which all of the spends together are (ε, δ)-private. It is exact if none of them samples."""
    precision = sum(spend.steps / spend.sigma**2 for spend in spends if spend.rate == 1)
    sampled = tuple(sorted(spend for spend in spends if spend.rate < 1))
    if not sampled:
        return epsilon_for(precision**-0.5, delta) if precision > 1e-15 else 0.0
    return _composed(sampled + ((Spend(precision**-0.5),) if precision else ()), delta, adjacency)


def epsilon_left(spends: Sequence[Spend], budget: float, delta: float, adjacency: str) -> float:
    """The largest ε of one more Gaussian release that keeps the total within the budget."""
    room = sigma_for(budget, delta) ** -2
    if all(spend.rate == 1 for spend in spends):
        room -= sum(spend.steps / spend.sigma**2 for spend in spends)
    else:
        low, high = 0.0, room
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fits = total_epsilon([*spends, Spend(middle**-0.5)], delta, adjacency) <= budget
            low, high = (middle, high) if fits else (low, middle)
        room = low
    return total_epsilon([Spend(room**-0.5)] if room > 0 else [], delta, adjacency)


def calibrate(guarantee: Guarantee, rate: float, steps: int, beside: Sequence[Spend] = ()) -> Spend:
    """The steps with the least noise, to half a percent, that meet the guarantee together with `beside`."""
    left = guarantee.sigma**-2 - sum(spend.steps / spend.sigma**2 for spend in beside)
    unsampled = math.sqrt(steps / left) * (1 + 1e-12)
    if rate == 1:
        return Spend(unsampled, rate, steps)
    if not (EPSILONS[0] <= guarantee.epsilon <= EPSILONS[1] and LEAST_DELTA <= guarantee.delta <= DELTAS[1]):
        raise UserError(
            f"A method that samples needs --epsilon from {EPSILONS[0]:g} to {EPSILONS[1]:g}, and --delta from "
            f"{LEAST_DELTA:g} to {DELTAS[1]:g}. Choose those, or other --methods."
        )

    def excess(log_sigma: float) -> float:
        spends = [*beside, Spend(math.exp(log_sigma), rate, steps)]
        return math.log(total_epsilon(spends, guarantee.delta, guarantee.adjacency) / guarantee.epsilon)

    # Many steps with much noise would need the first. Little noise costs far more than that suggests.
    low = high = math.log(max(rate * unsampled, 0.5 / SENSITIVITY[guarantee.adjacency]))
    while excess(high) > 0:
        low, high = high, high + _STRIDE
    while excess(low) <= 0:
        low, high = low - _STRIDE, low
    found = brentq(excess, low, high, xtol=_PRECISION)
    while excess(found) > 0:
        found += _PRECISION
    return Spend(math.exp(found), rate, steps)


@lru_cache(maxsize=256)
def _composed(spends: tuple[Spend, ...], delta: float, adjacency: str) -> float:
    steps = [spend.steps for spend in spends]
    worst = 1e-9
    for up, down in PULLS[adjacency]:
        losses = [_Loss(spend.sigma * SENSITIVITY[adjacency], spend.rate, up, down) for spend in spends]
        bound = RDP(losses, ORDERS).compute_epsilon(delta, steps)[2]
        if bound <= MOST_EPSILON and DELTAS[0] <= delta <= DELTAS[1]:
            with suppress(RuntimeError, ValueError):  # It refuses what it cannot compute soundly.
                accountant = PRVAccountant(losses, SLACK * max(bound, 0.1), delta / 1000, steps)
                bound = min(bound, accountant.compute_epsilon(delta, steps)[2])
        worst = max(worst, float(bound))
    return worst


class _Loss(PrivacyRandomVariable):
    """log P/Q under P, for P = (1 − q) N(0, s²) + q N(up, s²) and Q = (1 − q) N(0, s²) + q N(−down, s²)."""

    def __init__(self, s: float, q: float, up: int, down: int) -> None:
        self.s = s
        self.q = q
        self.up = up
        self.down = down

    def cdf(self, t: np.ndarray) -> np.ndarray:
        x = self._output(np.asarray(t, np.longdouble)).astype(np.float64)
        return np.longdouble(1 - self.q) * ndtr(x / self.s) + np.longdouble(self.q) * ndtr((x - self.up) / self.s)

    def rdp(self, alpha: float) -> float:
        s = self.s
        q = self.q
        if q == 1:
            return alpha * (self.up + self.down) ** 2 / (2 * s**2)
        # The integrand is smooth, and its peaks, of width s, lie between 0 and 2α.
        points = int(_POINTS * (2 * _TAIL + 2 * alpha / s))
        x, step = np.linspace(-_TAIL * s, 2 * alpha + _TAIL * s, points, retstep=True)
        up, down = (
            np.logaddexp(math.log1p(-q), math.log(q) + (2 * x * mean - mean**2) / (2 * s**2))
            for mean in (self.up, -self.down)
        )
        moment = logsumexp(alpha * up + (1 - alpha) * down - x**2 / (2 * s**2))
        return float(moment + math.log(step / (s * math.sqrt(2 * math.pi)))) / (alpha - 1)

    def _output(self, t: np.ndarray) -> np.ndarray:
        """The output at which the loss, which rises with it, is t."""
        variance = np.longdouble(self.s**2)
        q = self.q
        if q == 1:
            return variance * t / (self.up + self.down) + (self.up - self.down) / 2
        if self.up and self.down:
            return variance * (t / 2 + np.arcsinh(np.sinh(t / 2) * (1 - q) / q * np.exp(0.5 / variance)))
        sign = self.up - self.down
        with np.errstate(divide="ignore"):
            return sign * (variance * np.log(np.maximum(1 + np.expm1(sign * t) / q, 0)) + 0.5)
