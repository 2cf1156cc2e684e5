import pytest

from support import CLASSES, make_shards
from vpntk_dist import embed, plan
from vpntk_dist.privacy.register import public_data


@pytest.fixture(scope="session")
def sites(tmp_path_factory):
    """A folder with a plan of the preset `images`, and the releases `0` and `1` that two sites made by it."""
    folder = tmp_path_factory.mktemp("sites")
    plan(folder / "plan.json", classes=CLASSES, epsilon=50, preset="images", size=16)
    with public_data():
        for site in range(2):
            embed(make_shards(folder / f"shards{site}", 90, seed=site), folder / str(site), plan=folder / "plan.json")
    return folder
