import torch

from vpntk_dist.common import seeds
from vpntk_dist.engine.fitting.denoise import clean_covariance, shrink_classes, shrink_maps
from vpntk_kernels import unpack_outer

EVEN = torch.full((4,), 0.25, dtype=torch.float64)
NOISE, LEVEL = seeds.normal((4, 3 * 16 * 16), "noise").double(), torch.ones(4, 1, dtype=torch.float64)


def test_classes_that_differ_only_by_noise_come_out_alike():
    shrunk = shrink_classes(5 + NOISE, LEVEL, EVEN)
    assert shrunk.std(0).mean() < 0.1 and abs(shrunk.mean() - 5) < 0.2


def test_a_strong_signal_passes():
    signal = 100 * seeds.normal(NOISE.shape, "signal").double()
    assert (shrink_classes(signal + NOISE, LEVEL, EVEN) - signal).std() < 1.05


def test_flat_maps_lose_most_of_their_noise():
    signal = torch.arange(4).double()[:, None].expand_as(NOISE)
    assert (shrink_maps(signal + NOISE, LEVEL, EVEN, 16) - signal).std() < 0.25


def test_a_noisy_covariance_comes_back_positive_and_nearer():
    truth = torch.cat([torch.tensor([30.0, 20]), torch.ones(48)]).diag().double()
    noisy = truth + unpack_outer(seeds.normal((50 * 51 // 2,), "noise").double())
    cleaned = clean_covariance(noisy, 1.0)
    assert torch.linalg.eigvalsh(cleaned).min() > 0 and (cleaned - truth).norm() < (noisy - truth).norm() / 2
