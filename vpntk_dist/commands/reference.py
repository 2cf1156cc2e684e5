"""The page of settings: python -m vpntk_dist.commands.reference > docs/reference/settings.md"""

from dataclasses import MISSING

from vpntk_dist.commands import commands
from vpntk_dist.commands.cli import default_text, flags, summary
from vpntk_dist.commands.steps import STEPS
from vpntk_dist.common.options import Setting

_HEAD = """# Settings

Each flag is also a keyword of the command's Python function, with `_` for `-`. Every command takes `--json`.
This page is written from the classes in `vpntk_dist/commands/` by `python -m vpntk_dist.commands.reference`.
"""


def reference() -> str:
    parts = [_HEAD]
    inherited = [setting for step in STEPS.values() for setting in step.settings().values()]
    for name, kind in commands().items():
        rows = flags(kind)
        text = summary(kind)
        if name == "run":
            rows = [setting for setting in rows if setting not in inherited]
            text += " It also takes the settings of those five."
        table = "".join(f"{_row(setting)}\n" for setting in rows)
        parts.append(f"## {name}\n\n{text}\n\n| setting | default | meaning |\n|---|---|---|\n{table}")
    return "\n".join(parts)


def _row(setting: Setting) -> str:
    about = setting.option
    form = setting.flag if about.form == "argument" else f"{setting.flag} {about.metavar}".strip()
    cells = [f"`{form}`", "required" if setting.default is MISSING else default_text(setting), about.text]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    print(reference(), end="")
