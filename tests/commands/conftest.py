import json

import pytest

from support import pictures
from vpntk_dist.commands.cli import main
from vpntk_dist.evaluation import cnn
from vpntk_shards import write_folders


@pytest.fixture(autouse=True)
def short_cnn(monkeypatch):
    monkeypatch.setattr(cnn, "STEPS", 20)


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
