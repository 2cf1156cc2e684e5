"""Code that was written for commits 5469099 and b43dc63 keeps working, and so does a method from outside."""

import importlib
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import pytest

from vpntk_dist import UserError, embed, fit, moved, sample
from vpntk_dist.common import registry
from vpntk_dist.release.release import Release

PLUGINS_5469099 = {
    "embedding/presets/old_preset.py": """
from vpntk_dist.embedding.recipe import Preset, ViewSpec

def views(size):
    first = ViewSpec("first", "mean", 1, source="pixels", radius=size + 4, by_class=False)
    return [ViewSpec("second", "old-view", 3, radius=6, centre="first"), first]

PLUGIN = Preset(views=views, prompt="old-prompt", size=4)
""",
    "embedding/views/old_view.py": """
from vpntk_dist.embedding.views import View
from vpntk_dist.errors import UserError
from vpntk_kernels import mean_sums

class Old(View):
    def __init__(self, spec, shape, seed):
        super().__init__(spec, shape, seed)
        assert spec.source == "pixels"
        self.dim = self.width

    def sums(self, rows, target):
        return mean_sums(self.scaled(rows), target.groups, target.weights, target.count, backend=target.backend)

PLUGIN = Old
""",
    "synthesis/prompts/old_prompt.py": """
from vpntk_dist.embedding.feature_map import source_names
from vpntk_dist.synthesis.prompts.convnet import Convnet
from vpntk_dist.synthesis.settings import Settings

class Old(Convnet):
    defaults = Settings(steps=2, batch_size=12, lr=0.01)
    calls = 0

    def sources(self, output, feature_map, specs):
        Old.calls += 1
        return feature_map.sources(output, source_names(specs))

PLUGIN = Old
""",
}
PLUGINS_B43DC63 = {
    "embedding/presets/old_preset.py": """
from vpntk_dist.embedding.presets.pearl import PLUGIN as PEARL
from vpntk_dist.embedding.recipe import Preset, ViewSpec

def rounds(setup):
    first = ViewSpec("first", "mean", 1, "old-signal", radius=setup.size + 4, by_class=False)
    return [[first], [ViewSpec("second", "old-view", 3, "old-signal", radius=6, centre="first")]]

PLUGIN = Preset(rounds, prompt="old-prompt", size=4, count_share=PEARL.count_share)
""",
    "embedding/signals/old_signal.py": """
from vpntk_dist.embedding.signals import Signal

class Old(Signal):
    def forward(self, pixels):
        return pixels.square()

PLUGIN = Old
""",
    "embedding/views/old_view.py": "from vpntk_dist.embedding.views.mean import Mean as PLUGIN",
    "synthesis/prompts/old_prompt.py": PLUGINS_5469099["synthesis/prompts/old_prompt.py"]
    .replace("sources", "signals")
    .replace("source_names", "signal_names"),
}


@pytest.fixture
def own_registry(monkeypatch):
    """What a test registers or imports from its files is forgotten after it."""

    def forget():
        old = ("vpntk_dist.embedding", "vpntk_dist.synthesis", "vpntk_method_")
        for name in [name for name in sys.modules if name.startswith(old)]:
            del sys.modules[name]

    for table in moved.PLUGIN_FOLDERS.values():
        monkeypatch.setattr(table, "entries", dict(table.entries))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    forget()
    yield
    forget()


def all_steps(shards, folder, preset):
    embed(shards, folder / "release", epsilon=1, preset=preset, size=4, workers=0)
    fit(folder / "release", folder / "model", steps=2)
    assert sample(folder / "model", folder / "synthetic", count=3).count == 3
    return [(view.name, view.kind, view.round) for view in Release.load(folder / "release").recipe.views[1:]]


@pytest.mark.parametrize("old", moved.MOVED)
def test_an_old_module_leads_to_modules_that_exist(old):
    module = importlib.import_module(f"vpntk_dist.{old}")
    homes = [importlib.import_module(f"vpntk_dist.{home}") for home in moved.MOVED[old].split()]
    assert set(module.__all__) >= {name for name in vars(homes[0]) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("cli:main", "commands.cli:main"),
        ("synthesis.generators:Generator", "generators:Generator"),
        ("synthesis.generators.base:DifferentiableGenerator", "generators:DifferentiableGenerator"),
        ("teacher.model:Teacher", "methods.classifier.model:Classifier"),
        ("teacher.plan:teacher_rounds", "methods.classifier.rounds:classifier_rounds"),
        ("embedding.release:Release", "release.release:Release"),
        ("embedding.recipe:SignalSpec", "release.recipe:SignalSpec"),
        ("embedding.embed:embed", "commands.embed:embed"),
        ("synthesis.model:Model", "engine.model:Model"),
        ("synthesis.objective:Objective", "engine.objective:Objective"),
        ("api.fit:FitOptions", "commands.fit_settings:FitOptions"),
        ("sweeps.sweep:sweep", "commands.sweeps.sweep:sweep"),
        ("errors:UserError", "common.errors:UserError"),
    ],
)
def test_an_old_path_gives_the_same_object(old, new):
    assert pkgutil.resolve_name(f"vpntk_dist.{old}") is pkgutil.resolve_name(f"vpntk_dist.{new}")


def test_the_old_folders_still_list_their_choices():
    plugins = importlib.import_module("vpntk_dist.plugins")
    assert "paper" in plugins.choices("vpntk_dist.embedding.presets")
    assert plugins.load("vpntk_dist.embedding.presets", "paper", "--preset").prompt == "shift"


def test_a_path_that_never_was_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("vpntk_dist.embedding.nonsense")
    assert not hasattr(importlib.import_module("vpntk_dist.errors"), "nonsense")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_old_command_writes_the_page_of_settings(capsys):
    runpy.run_module("vpntk_dist.cli.reference", run_name="__main__")
    assert capsys.readouterr().out.startswith("# Settings")


@pytest.mark.parametrize("files", [PLUGINS_5469099, PLUGINS_B43DC63], ids=["5469099", "b43dc63"])
def test_plugin_files_work_from_the_old_folders(files, own_registry, shards, tmp_path, monkeypatch):
    package = tmp_path / "vpntk_dist"
    for name, text in files.items():
        (package / name).parent.mkdir(parents=True)
        (package / name).write_text(text)
    place = moved._place
    monkeypatch.setattr(
        moved,
        "_place",
        lambda name: str(package / name.replace(".", "/")) if name in moved.PLUGIN_FOLDERS else place(name),
    )
    moved.install()
    assert all_steps(shards, tmp_path, "old-preset") == [("first", "mean", 0), ("second", "old-view", 1)]
    assert registry.PROMPTS.load("old-prompt").calls >= 2


def test_one_file_outside_the_package_adds_a_method(own_registry, shards, tmp_path, monkeypatch):
    """The file is the example in the docs."""
    page = Path(__file__).parents[2] / "docs/how-to/add-a-method.md"
    file = tmp_path / "two_means.py"
    monkeypatch.setenv("VPNTK_METHODS", str(file))
    with pytest.raises(UserError, match="not a Python file"):
        registry.PRESETS.names()
    file.write_text(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1])
    assert all_steps(shards, tmp_path, "two-means") == [("overall", "mean", 0), ("own", "softened", 1)]
    with pytest.raises(UserError, match="exists already"):
        registry.VIEWS.add({"mean": object})
