"""HTML pages that hold their own pictures, and load nothing."""

import base64
import io
from collections.abc import Callable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def render(template: str, **values: Any) -> str:
    pages = Environment(loader=PackageLoader("vpntk_dist.evaluation", ""), autoescape=True, undefined=StrictUndefined)
    return pages.get_template(template).render(**values)


def data_url(save: Callable[..., object], format: str = "png", **options: Any) -> str:
    """`save` is Pillow's or Matplotlib's method for writing a picture."""
    buffer = io.BytesIO()
    save(buffer, format=format, **options)
    return f"data:image/{format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
