from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from vpntk_dist.generators.diffusion import CachedGenerator


@pytest.fixture
def filled():
    return []


@pytest.fixture
def bank(filled):
    def fill(label, number):
        filled.append(label)
        return (10 * label + torch.arange(4, dtype=torch.uint8))[:, None, None, None].expand(4, 3, 2, 2)

    return lambda classes=5, fill=fill, sizes=(4,): CachedGenerator(
        "key", fill, list(sizes), classes, torch.device("cpu")
    )


def test_classes_are_filled_when_first_asked_for(bank, filled, draw):
    generator = bank()
    assert filled == []
    cold = draw(generator, [3, 1] * 20)
    levels = (cold[:, 0, 0, 0] * 255).round()
    assert set(levels[::2].tolist()) == {30, 31, 32, 33} and set(levels[1::2].tolist()) == {10, 11, 12, 13}
    assert torch.equal(cold, draw(bank(), [3, 1] * 20))
    assert len(draw(generator, [])) == 0
    assert filled == [3, 1]


def test_an_unconditional_bank_is_one_file(bank, filled, draw):
    draw(bank(classes=None), [0, 1, 2])
    assert filled == [0]


def test_concurrent_readers_fill_once(bank, filled, draw):
    start = Barrier(4)

    def read(generator):
        start.wait()
        return draw(generator, [2, 2])

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(read, [bank() for _ in range(4)])
    assert filled == [2] and all(torch.equal(first, other) for other in others)


def test_two_readers_of_one_class_sample_its_batches_at_once(bank, draw):
    both_at_work = Barrier(2, timeout=30)

    def fill(label, number):
        both_at_work.wait()
        return torch.full((4, 3, 2, 2), 1 + number, dtype=torch.uint8)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(draw, [bank(fill=fill, sizes=(4, 4)) for _ in range(2)], [[2] * 20] * 2)
    assert torch.equal(first, second) and len(first.unique()) == 2


def test_a_failed_fill_leaves_no_bank_and_no_held_lock(bank, filled, draw):
    with pytest.raises(ZeroDivisionError):
        draw(bank(fill=lambda *batch: 1 / 0), [2])
    draw(bank(), [2])
    assert filled == [2]


def test_a_damaged_file_is_filled_again(bank, filled, draw, cache):
    first = draw(bank(), [2])
    file = cache / "vpntk/banks/key/2-0.safetensors"
    file.write_bytes(file.read_bytes()[:-5])
    assert torch.equal(first, draw(bank(), [2]))
    assert filled == [2, 2]
