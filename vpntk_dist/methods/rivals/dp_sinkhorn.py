"""DP-Sinkhorn (Cao, Bie, Vahdat, Fidler and Kreis, 2021).

A generator descends the semi-debiased Sinkhorn loss 2 W(X[:n], Y) − W(X[:n], X[m:]), for a Poisson sample Y and n + m
generated images X. The gradient at the first n is clipped as one vector and released. One real image can change the
whole coupling, and so move that vector across the ball: by 2.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vpntk_dist.common.ranks import Ranks
from vpntk_dist.methods.rivals.generator import Generator, half_side, signed
from vpntk_dist.methods.rivals.mechanism import Mechanism, Rival, clipped

#: The most generated images in a step.
BATCH = 50
#: m / n.
DEBIAS = 0.2
#: The cost is the squared distance of pixels and of one-hot labels times this.
LABEL = 15
#: For each pixel.
ENTROPY = 0.01
ITERATIONS = 10
#: The gradient is measured in this norm for each image and pixel, which nearly always clips it.
CLIP = 0.1
#: Adam's first rate, times the root of the number of steps: how far noise alone would carry a weight.
REACH = 0.6
NETWORK_REACH = 0.25
#: From this side the noisy gradient is smoothed, as a convolutional generator would smooth it.
SMOOTH_FROM = 16
#: Floors that keep the iteration from dividing by zero, and fp32 from slow subnormal numbers.
_LEAST_EXPONENT = -100
_LEAST_MASS = 1e-20


def train(mechanism: Mechanism) -> Callable[[Tensor], Tensor]:
    steps = mechanism.spend.steps
    counts = mechanism.counts
    generator = Generator(mechanism.rows.classes, mechanism.rows.values.shape[1:]).to(mechanism.device)
    pictures, *network = generator.parameters()
    groups = [{"params": [pictures], "lr": REACH / steps**0.5}, {"params": network, "lr": NETWORK_REACH / steps**0.5}]
    optimizer = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    n = min(BATCH, max(2 * len(counts), round(float(counts.sum()) * mechanism.spend.rate)))
    m = round(DEBIAS * n)
    with Ranks.alone().progress("dp-sinkhorn", steps, "step") as bar:
        for _ in range(steps):
            labels = torch.multinomial(counts, n, replacement=True)
            labels = torch.cat([labels, labels[:m]])
            images = generator(labels)
            x = images.detach()
            real, real_labels = mechanism.sample()
            gradient = torch.zeros_like(x)
            coupling = _coupling(x[:n], labels[:n], x[m:], labels[m:])
            gradient[:n] -= _pull(coupling, x[:n], x[m:])
            gradient[m:] -= _pull(coupling.T, x[m:], x[:n])
            if len(real):
                y = signed(real.flatten(1))
                gradient[:n] += 2 * _pull(_coupling(x[:n], labels[:n], y, real_labels), x[:n], y)
            gradient *= (n / x.shape[1]) ** 0.5 / CLIP
            crossed = mechanism.release(clipped(gradient[:n].view(1, -1)), bound=2).view(n, *generator.shape)
            if generator.shape[-1] >= SMOOTH_FROM:
                crossed = _smoothed(crossed)
            # The other m never meet a real image, so they need no noise.
            uncrossed = clipped(gradient[n:].view(1, -1)).view_as(x[n:]).float() * DEBIAS
            images.backward(torch.cat([crossed.flatten(1), uncrossed]))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.update()
    return generator.draw


def _smoothed(maps: Tensor) -> Tensor:
    """A binomial filter. A box of three would reverse the highest frequencies, and training would make them grow."""
    return F.avg_pool2d(F.avg_pool2d(maps, 2, 1, 1), 2, 1)


def _coupling(x: Tensor, x_labels: Tensor, y: Tensor, y_labels: Tensor) -> Tensor:
    """The entropic optimal coupling [len(x), len(y)] between two uniform sets."""
    cost = (-2 * x @ y.T).add_(y.square().sum(1)) + 2 * LABEL**2 * (x_labels[:, None] != y_labels)
    cost = cost - cost.amin(1, keepdim=True)  # A constant in a row or a column does not change the coupling.
    kernel = ((cost.amin(0) - cost).double() / (ENTROPY * x.shape[1])).clamp_min(_LEAST_EXPONENT).exp()
    u = kernel.new_ones(len(x))
    for _ in range(ITERATIONS):
        v = (u @ kernel).reciprocal()
        u = (kernel @ v).reciprocal()
    return (u[:, None] * kernel * v / len(x)).clamp_min(_LEAST_MASS).float()


def _pull(coupling: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Half the gradient of the coupling's cost at x."""
    return coupling.sum(1, keepdim=True) * x - coupling @ y


RIVAL = Rival(train, steps=3000, rate=0.004, side=half_side)
