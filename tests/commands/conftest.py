import json
import shutil

import pytest

from support import pictures
from vpntk_dist.commands.cli import main
from vpntk_dist.common.tensors import read_tensors, write_tensors
from vpntk_dist.evaluation import cnn
from vpntk_shards import write_folders


@pytest.fixture(autouse=True)
def short_cnn(monkeypatch):
    monkeypatch.setattr(cnn, "STEPS", 20)


@pytest.fixture(scope="session")
def small_model(extractor, tmp_path_factory):
    """The folder of a timm model that takes 32 px, and has other weights than `extractor`."""
    folder = shutil.copytree(extractor, tmp_path_factory.mktemp("small") / "model")
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"]["input_size"] = [3, 32, 32]
    (folder / "config.json").write_text(json.dumps(config))
    weights = read_tensors(folder / "model.safetensors")
    write_tensors(folder / "model.safetensors", weights | {"fc.bias": weights["fc.bias"] + 1})
    return str(folder)


@pytest.fixture
def vpntk(capfd):
    """Run a command with --json. Returns its result, or its one message if the status is to be 2."""

    def call(*words, status=0):
        capfd.readouterr()
        try:
            found = main([*map(str, words), "--json"])
        except SystemExit as stop:
            found = stop.code
        out, err = capfd.readouterr()
        assert found == status, err
        if status != 2:
            return out and json.loads(out)
        assert out == "" and "Traceback" not in err
        return err.splitlines()[-1]

    return call


@pytest.fixture
def folders(tmp_path):
    """Class folders whose names a page, a path or a spreadsheet might take for more than text."""
    (tmp_path / "folders").mkdir()
    write_folders(pictures(90), tmp_path / "folders", ["../x", "<script>document.title='run'</script>", "=1+1"])
    return tmp_path / "folders"
