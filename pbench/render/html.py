"""Loads the templates of the pages, which escape whatever is filled in."""

import base64
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pbench.text import one_line

if TYPE_CHECKING:
    from jinja2 import Template


@cache
def template(name: str) -> "Template":
    import jinja2  # too slow to import for a command that prints text

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_url"] = lambda svg: f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    environment.filters["one_line"] = one_line
    return environment.get_template(name)
