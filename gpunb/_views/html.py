"""Renders parts for a notebook."""

from collections.abc import Sequence

import jinja2

from gpunb._views.parts import Part

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("gpunb._views"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
)


def render(parts: Sequence[Part]) -> str:
    return templates.get_template("report.html").render(parts=[(type(p).__name__, p) for p in parts])
