"""A page is one HTML file, with no script and nothing to fetch."""

import base64
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.utils.plots import rendered
from runner.utils.redaction import redact

_LEFT_MARGIN, _TOP_MARGIN, _RIGHT_MARGIN = 0.75, 0.3, 0.15


def page(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: (
            redact(value) if type(value) is str and not value.startswith("data:") else value
        ),
    )
    return environment.get_template(template).render(values)


def image(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(rendered(figure, 'svg')).decode()}"


def chart(
    width: float, height: float, *, panels: int = 1, bottom: float = 0.55
) -> tuple[Figure, list[Axes]]:
    """Panels side by side, on one y axis. Sizes are in inches."""
    figure = Figure((width, height))
    # Fixed margins, because Matplotlib's layout engines draw everything twice.
    margins = {
        "left": _LEFT_MARGIN / width,
        "right": 1 - _RIGHT_MARGIN / width,
        "bottom": bottom / height,
        "top": 1 - _TOP_MARGIN / height,
        "wspace": 0.06,
    }
    row = figure.subplots(1, panels, sharex=True, sharey=True, squeeze=False, gridspec_kw=margins)
    return figure, list(row[0])
