"""Estimates from noisy means whose noise is known. All of it is post-processing."""

import math

import torch
import torch.nn.functional as F
from scipy.optimize import isotonic_regression
from torch import Tensor

#: Up to so many maps are colours, which differ in strength. More are a layer's first and then second moments.
_MOST_COLOURS = 6
#: Frequencies below this share one ring of the spectrum.
_LOWEST_RING = 1.9
#: More half-octaves than any spectrum has.
_RINGS = 64
#: The width to which the pole between two eigenvalues is smoothed, in deviations of one entry's noise.
_POLE_WIDTH = 3
#: No eigenvalue stays below this part of the mean one, unless the noise is small.
_EIGENVALUE_FLOOR = 0.7
#: The least that the eigenvalues are taken to sum to.
_LEAST_TRACE = 0.1


def shrink_classes(means: Tensor, noise: Tensor, proportions: Tensor, groups: Tensor | None = None) -> Tensor:
    """Wiener's filter on class means [classes, dim] with noise [classes, 1].

    The overall mean and the classes' departures from it are filtered apart. `groups` [dim] marks the coordinates
    whose signal is taken to have one variance. A class's noise would otherwise be a watermark that a classifier
    learns in place of the class.
    """
    groups = torch.zeros(means.shape[1], dtype=torch.int64) if groups is None else groups
    overall = (proportions @ means)[None]
    kept = overall * _gains(overall, _overall_noise(noise, proportions), groups)
    return kept + (means - overall) * class_gains(means, noise, proportions, groups)


def class_gains(means: Tensor, noise: Tensor, proportions: Tensor, groups: Tensor) -> Tensor:
    """[classes, dim]: the part of each class's departure that `shrink_classes` keeps."""
    variances = noise.square() * (1 - 2 * proportions[:, None]) + _overall_noise(noise, proportions).square()
    return _gains(means - proportions @ means, variances.clamp_min(1e-30).sqrt(), groups)


def _overall_noise(noise: Tensor, proportions: Tensor) -> Tensor:
    return (proportions @ noise.mul(proportions[:, None]).mul(noise)).sqrt()[None]


def shrink_maps(means: Tensor, noise: Tensor, proportions: Tensor, side: int) -> Tensor:
    """The same for means that are stacks of square maps, in their cosine spectrum. A flat or a mirror-symmetric map
    has few coefficients with any signal, so most of its noise goes."""
    basis = cosine_basis(side).double()
    spectra = basis @ means.view(len(means), -1, side, side) @ basis.T
    stacks = spectra.shape[1]
    kinds = torch.arange(stacks) // (1 if stacks <= _MOST_COLOURS else stacks // 2)
    shrunk = shrink_classes(spectra.flatten(1), noise, proportions, spectral_groups(kinds, side))
    return (basis.T @ shrunk.view_as(spectra) @ basis).flatten(1)


def spectral_groups(kinds: Tensor, side: int) -> Tensor:
    """Groups for spectra [len(kinds), side, side]: by kind, by half-octave, and by symmetry in a mirror."""
    rings = (2 * frequencies(side).clamp_min(_LOWEST_RING).log2()).long() * (frequencies(side) > 0)
    return ((kinds[:, None, None] * _RINGS + rings) * 2 + torch.arange(side) % 2).flatten()


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """Each of `values` [dim] replaced by the mean of its group."""
    _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
    return (values.new_zeros(len(sizes)).index_add_(0, groups, values) / sizes)[groups]


def clean_covariance(noisy: Tensor, noise: float) -> Tensor:
    """A matrix [d, d] with its eigenvalues cleaned. `noise` is that of the packed triangle."""
    values, vectors = torch.linalg.eigh(noisy)
    return vectors * clean_eigenvalues(values, noise) @ vectors.T


def clean_eigenvalues(values: Tensor, noise: float) -> Tensor:
    """Undo what symmetric noise does to a matrix's eigenvalues [d], given in rising order.

    Noise pushes eigenvalues apart. With s² = noise²·d/2, the best value for the eigenvector of λ is
    λ − 2s²·mean 1/(λ − λⱼ), here with the pole smoothed. A floor keeps a classifier from trusting the least of them.
    """
    s = noise * math.sqrt(len(values) / 2)
    gaps = values[:, None] - values
    pushed = 2 * s**2 * (gaps / (gaps.square() + _POLE_WIDTH**2 * s**2 / len(values))).mean(1)
    cleaned = torch.from_numpy(isotonic_regression((values - pushed).numpy()).x)
    floor = min(s / 4, _EIGENVALUE_FLOOR * max(float(values.mean()), _LEAST_TRACE / len(values)))
    return cleaned.clamp_min(floor)


def _gains(values: Tensor, noise: Tensor, groups: Tensor) -> Tensor:
    # Rows with less noise say more about the signal's variance.
    trust = noise.pow(-2) / noise.pow(-2).sum()
    excess = (trust * (values.square() - noise.square())).sum(0)
    signal = group_means(excess, groups).clamp_min(0)
    return signal / (signal + noise.square())


def cosine_basis(side: int) -> Tensor:
    """The orthonormal matrix [frequency, position] of the type-II cosine transform."""
    index = torch.arange(side, dtype=torch.float64)
    return F.normalize(torch.cos(math.pi * index[:, None] * (index + 0.5) / side), dim=1).float()


def frequencies(side: int) -> Tensor:
    index = torch.arange(side).float()
    return index[:, None].hypot(index)
