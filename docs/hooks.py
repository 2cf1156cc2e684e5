"""MkDocs hooks: the menu, and the commands' part of the Python reference.

A command's signature is built from its settings class at import, so it is read from the live function.
"""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig

import vpntk_dist

SECTIONS = {"tutorial": "Tutorial", "how-to": "How-to guides", "explanation": "Explanation", "reference": "Reference"}
COMMANDS_GO_HERE = "<!-- commands -->"


def on_config(config: MkDocsConfig) -> None:
    """The menu lists each section's pages in the order of `index.md`, and then any others."""
    docs = Path(config.docs_dir)
    listed = re.findall(r"\]\(([\w/-]+\.md)\)", (docs / "index.md").read_text())
    found = sorted(page.relative_to(docs).as_posix() for page in docs.glob("*/*.md"))
    pages = dict.fromkeys([*listed, *found])
    menu = [{title: [page for page in pages if page.startswith(f"{folder}/")]} for folder, title in SECTIONS.items()]
    config.nav = [{"Home": "index.md"}, *menu]


def on_page_markdown(markdown: str, **_: Any) -> str:
    if COMMANDS_GO_HERE not in markdown:
        return markdown
    public = (getattr(vpntk_dist, name) for name in sorted(vpntk_dist.__all__))
    return markdown.replace(COMMANDS_GO_HERE, "\n".join(map(_entry, filter(inspect.isfunction, public))))


def _entry(command: Callable[..., Any]) -> str:
    name = command.__name__
    signature = inspect.signature(command)
    result = signature.return_annotation
    # The settings page has each argument's meaning.
    summary = inspect.cleandoc(command.__doc__ or "").partition("\n\nArgs:")[0]
    parameters = "".join(f"    {line},\n" for line in _parameters(signature))
    return f"""### `{name}`

```python
vpntk_dist.{name}(
{parameters}) -> {result.__name__}
```

{summary}

[Its arguments](settings.md#{name}) are the command's settings.

::: {result.__module__}.{result.__name__}
    options: {{heading_level: 4, show_root_heading: false, show_root_toc_entry: false, show_bases: false,
              show_if_no_docstring: true}}
"""


def _parameters(signature: inspect.Signature) -> list[str]:
    """One line for each, with types by their bare names."""
    lines = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in lines:
            lines.append("*")
        lines.append(re.sub(r"\b(pathlib(\._local)?|collections\.abc|typing)\.", "", str(parameter)))
    return lines
