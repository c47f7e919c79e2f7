"""Matplotlib figures with one look, drawn without a screen and without global state."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from runner.utils.terminal import warn

_MISSING_GLYPH = re.compile(r"Glyph (\d+) .*missing from")
_MOST_LETTERS_NAMED = 12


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


def render_figure(figure: Figure, format: str) -> bytes:
    output = io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as caught:
        figure.savefig(output, format=format, dpi=110)
    matches = (_MISSING_GLYPH.match(str(warning.message)) for warning in caught)
    letters = list(dict.fromkeys(chr(int(match[1])) for match in matches if match))
    if letters and format != "svg":  # An SVG's text is drawn in the browser's fonts.
        warn(
            f"the font of the plot '{figure.get_suptitle()}' lacks "
            f"{' '.join(letters[:_MOST_LETTERS_NAMED])}, so its labels show boxes. Install a font "
            "that has these letters, and add it to font.family in a matplotlibrc file."
        )
    return output.getvalue()


class _LogTicks(LogLocator):
    """Over a short range, powers of ten alone might give only one label."""

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        self.set_params(subs=(1, 3) if vmax < 300 * vmin else (1,))
        return super().tick_values(vmin, vmax)


def use_log_scale(axes: Axes, which: str) -> None:
    """A log scale whose ticks are plain numbers, since the usual ones are set as mathematics."""
    axis = axes.xaxis if which == "x" else axes.yaxis
    (axes.set_xscale if which == "x" else axes.set_yscale)("log")
    axis.set_major_locator(_LogTicks(numticks=6))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def spans_decades(values: Iterable[float]) -> bool:
    """Whether the values read better on a log scale."""
    finite = [value for value in values if math.isfinite(value)]
    return bool(finite) and 0 < 20 * min(finite) < max(finite)
