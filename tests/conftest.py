import pytest
import torch
from huggingface_hub import constants

from support import make_shards
from vpntk_dist import embed
from vpntk_dist.engine.weights import find_weights, save_random_extractor
from vpntk_dist.privacy.register import public_data

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def sealed(tmp_path_factory):
    """No test downloads anything, or touches the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        # The hub's client has read the environment already, and other processes have not.
        for name, value in {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub"))}.items():
            patch.setenv(name, value)
            patch.setattr(constants, name, value)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("user-state")))
        patch.setenv("VPNTK_PUBLIC_WEIGHTS", str(tmp_path_factory.getbasetemp()))  # The tests' own weights are random.
        yield


@pytest.fixture(autouse=True)
def own_register(tmp_path_factory, monkeypatch):
    """Tests use the same pictures, and must not find each other's ledgers."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("user-state")))


@pytest.fixture(scope="session")
def extractor(tmp_path_factory):
    """The folder of a very small ResNet with random weights."""
    return save_random_extractor(tmp_path_factory.mktemp("extractor"), "test_resnet")


@pytest.fixture
def shards(tmp_path):
    return make_shards(tmp_path / "shards")


@pytest.fixture(scope="session")
def release_of(tmp_path_factory, extractor):
    """A preset's release of 90 small pictures, with little noise. Each is made once."""
    folder = tmp_path_factory.mktemp("releases")
    source = make_shards(folder / "shards", 90)

    def release(preset):
        find_weights(extractor)  # Other processes look it up in the cache folder, which some tests change.
        if not (folder / preset).exists():
            with public_data():
                extractors = {"extractor": extractor, "second_extractor": extractor if preset == "vpntk" else None}
                embed(source, folder / preset, epsilon=1000, preset=preset, size=8, **extractors)
        return folder / preset

    return release
