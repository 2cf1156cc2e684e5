import pytest
import torch

from vpntk_dist.generators import load_generator


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load():
    return lambda name, size=8: load_generator(str(name), torch.device("cpu"), size)


@pytest.fixture
def draw():
    """Generate images, and check what every generator promises about them."""

    def checked(generator, labels, seed=0):
        images = generator.generate(torch.tensor(labels, dtype=torch.int64), torch.Generator().manual_seed(seed))
        assert images.shape == (len(labels), 3, images.shape[3], images.shape[3])
        assert images.dtype == torch.float32 and not images.requires_grad
        assert ((images >= 0) & (images <= 1)).all()
        return images

    return checked
