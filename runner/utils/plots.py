"""Matplotlib figures with one look, drawn without a screen and without global state."""

import io
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter


@contextmanager
def house_style() -> Iterator[None]:
    with matplotlib.rc_context(
        {
            "text.parse_math": False,  # A $ in a user's text is a dollar.
            "axes.formatter.use_mathtext": False,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": "medium",
            "font.size": 9,
            "legend.frameon": False,
            "svg.fonttype": "none",
        }
    ):
        yield


def rendered(figure: Figure, format: str) -> bytes:
    output = io.BytesIO()
    figure.savefig(output, format=format, dpi=110)
    return output.getvalue()


def use_log_scale(axes: Axes, which: str) -> None:
    """A log scale whose ticks are plain numbers, since the usual ones are set as mathematics."""
    axis = axes.xaxis if which == "x" else axes.yaxis
    (axes.set_xscale if which == "x" else axes.set_yscale)("log")
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def spans_decades(values: Iterable[float]) -> bool:
    """Whether the values read better on a log scale."""
    finite = [value for value in values if math.isfinite(value)]
    return bool(finite) and 0 < 20 * min(finite) < max(finite)
