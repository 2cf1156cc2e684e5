import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPTS = [script for folder in ("benchmarks", "experiments") for script in sorted((ROOT / folder).glob("*.py"))]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_finds_what_it_imports_and_says_how_to_run_it(script, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    assert script.name in runpy.run_path(str(script))["__doc__"]
