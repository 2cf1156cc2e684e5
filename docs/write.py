"""Write the parts of the docs that are made from elsewhere: python docs/write.py

The page of settings comes from the commands' settings classes. Each table under a line `<!--measured:NAME-->`
comes from the table of that name in `measured.toml`.
"""

import re
import tomllib
from dataclasses import MISSING
from pathlib import Path

from vpntk_dist.commands import COMMANDS
from vpntk_dist.commands.parser import default_text, grouped, spelt, summary
from vpntk_dist.commands.steps import STEPS

DOCS = Path(__file__).parent
MEASURED = DOCS / "measured.toml"
MARKED_TABLE = re.compile(r"^<!--measured:([\w-]+)-->\n+(?:\|.*\n)*", re.MULTILINE)
SETTINGS_HEAD = """# Settings

Each flag is also a keyword of the command's Python function, with `_` for `-`. Every command takes `--json`.
This page is written from the classes in `vpntk_dist/commands/` by `python docs/write.py`.
"""


def pages() -> dict[Path, str]:
    """What each page should hold."""
    tables = tomllib.loads(MEASURED.read_text("utf-8"))

    def marked(match: re.Match[str]) -> str:
        table = tables[match[1]]
        return f"<!--measured:{match[1]}-->\n\n{markdown(table['columns'], table['rows'])}"

    files = [DOCS.parent / "README.md", *DOCS.rglob("*.md")]
    texts = {file: MARKED_TABLE.sub(marked, file.read_text("utf-8")) for file in files}
    return texts | {DOCS / "reference" / "settings.md": settings_page()}


def settings_page() -> str:
    parts = [SETTINGS_HEAD]
    inherited = [setting for step in STEPS.values() for setting in step.settings().values()]
    for name in COMMANDS.names():
        kind = COMMANDS.load(name)
        settings = [setting for group in grouped(kind).values() for setting in group]
        text = summary(kind)
        if name == "run":
            settings = [setting for setting in settings if setting not in inherited]
            text += " It also takes the settings of those five."
        rows = [
            [
                f"`{spelt(setting)}`",
                "required" if setting.default is MISSING else default_text(setting),
                setting.option.text,
            ]
            for setting in settings
        ]
        parts.append(f"## {name}\n\n{text}\n\n{markdown(['setting', 'default', 'meaning'], rows)}")
    return "\n".join(parts)


def markdown(columns: list[str], rows: list[list[object]]) -> str:
    def line(cells: list[str] | list[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |\n"

    return line(columns) + "|---" * len(columns) + "|\n" + "".join(map(line, rows))


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, "utf-8")
