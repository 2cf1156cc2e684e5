"""The analytic Gaussian mechanism (Balle and Wang, 2018).

Noise of deviation σ on a value of sensitivity 1 is (ε, δ)-private exactly when

    δ ≥ Φ(1/(2σ) − εσ) − e^ε Φ(−1/(2σ) − εσ).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

from vpntk_dist.common.errors import UserError, require_choice

#: One unit adds a vector of norm at most 1, so this is how far a neighbouring data set can move the sums.
SENSITIVITY = {"replace": 2.0, "add-remove": 1.0}
UNITS = ("image", "person")
MIN_EPSILON = 1e-6
MAX_EPSILON = 1e8
WEAK_EPSILON = 20


@dataclass(frozen=True)
class Guarantee:
    """What one release promises."""

    epsilon: float
    delta: float = 1e-5
    unit: str = "image"
    adjacency: str = "replace"

    def __post_init__(self) -> None:
        check_epsilon("--epsilon", self.epsilon)
        if not 0 < self.delta < 1:
            raise UserError(f"--delta must lie strictly between 0 and 1, not {self.delta}. 1e-5 is usual.")
        require_choice("--unit", self.unit, UNITS)
        require_choice("--adjacency", self.adjacency, SENSITIVITY)

    @property
    def sigma(self) -> float:
        return sigma_for(self.epsilon, self.delta)

    @property
    def noise_std(self) -> float:
        return SENSITIVITY[self.adjacency] * self.sigma

    def epsilon_of_group(self, units: float) -> float:
        """For several units together, at the same δ. They move the sums that many times as far, and ε grows faster."""
        return epsilon_for(self.sigma / units, self.delta)

    def most_found(self, false_positive_rate: float) -> float:
        """The share of members that the best test finds at this rate. It tells N(0, σ²) from N(1, σ²)."""
        normal = NormalDist()
        return normal.cdf(1 / self.sigma + normal.inv_cdf(false_positive_rate))


def check_epsilon(flag: str, value: float) -> None:
    if not MIN_EPSILON <= value <= MAX_EPSILON:
        raise UserError(f"{flag} must lie between {MIN_EPSILON:g} and {MAX_EPSILON:g}, not {value}. 1 to 10 is usual.")


def sigma_for(epsilon: float, delta: float) -> float:
    """The least σ that is (ε, δ)-private at sensitivity 1."""
    return _least(lambda sigma: _is_private(sigma, epsilon, delta))


def epsilon_for(sigma: float, delta: float) -> float:
    """The least ε at which noise σ is (ε, δ)-private at sensitivity 1."""
    return 0.0 if _is_private(sigma, 0, delta) else _least(lambda epsilon: _is_private(sigma, epsilon, delta))


def _is_private(sigma: float, epsilon: float, delta: float) -> bool:
    from scipy.special import log_ndtr  # Here, so that --help need not load SciPy.

    # In logarithms, because e^ε overflows long before the product does.
    first = log_ndtr(0.5 / sigma - epsilon * sigma)
    second = epsilon + log_ndtr(-0.5 / sigma - epsilon * sigma)
    return bool(math.exp(first) * -math.expm1(min(second - first, 0)) <= delta)


def _least(holds: Callable[[float], bool]) -> float:
    """Bisect for where a monotone condition starts to hold, and return a value on the side where it does."""
    low, high = 0.0, 1.0
    while not holds(high):
        low, high = high, 2 * high
    while high - low > 1e-14 * high:
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
