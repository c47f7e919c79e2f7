"""The plots that every run can have, whatever its task."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from runner.store.histograms import Stored
from runner.utils.plots import spans_decades, use_log_scale

Curves = Mapping[str, Mapping[int, float]]

_NOT_DRAWN = (
    "train/reg_loss",
    "train/steps_per_second",
    "train/examples_per_second",
    "train/input_wait",
)
_MOST_PANELS_IN_A_ROW = 4
_TENSORS_PER_PAGE = 6
_MOST_NAMED_LINES = 20
# Everything, and the shares of a normal distribution within 2, 1 and 1/2 standard deviations.
_BANDS = (1.0, 0.954, 0.683, 0.383)


def curves(found: Curves) -> Iterator[tuple[str, Figure]]:
    if any(name.startswith("train/") for name in found) and (panels := _panels(list(found))):
        rows = math.ceil(len(panels) / _MOST_PANELS_IN_A_ROW)
        columns = math.ceil(len(panels) / rows)
        figure = Figure((3.7 * columns, 3 * rows), layout="constrained")
        for number, (title, names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            _draw_lines(axes, title, {name: found[name] for name in names})
            axes.legend()
        yield "curves", figure
    sections = {
        section: {
            name.partition("/")[2]: curve
            for name, curve in found.items()
            if name.startswith(f"{section}/")
        }
        for section in ("update_ratio", "gradient_norm")
    }
    if any(sections.values()):
        yield (
            "updates",
            _draw_per_tensor({name: lines for name, lines in sections.items() if lines}),
        )


def _panels(names: Sequence[str]) -> dict[str, list[str]]:
    """A panel for each metric, in which training's curve and validation's lie side by side."""
    panels: dict[str, list[str]] = {"loss": []}
    rates = [name for name in names if f"{name}/".startswith("train/lr/")]
    # `val/loss` leaves out the regularisation, so it is compared with the loss that does too.
    hidden = {*rates, *_NOT_DRAWN, *(["train/loss"] if "train/data_loss" in names else [])}
    for name in sorted(names, key=lambda name: not name.startswith("train/")):
        section, _, title = name.partition("/")
        if section in ("train", "val") and name not in hidden and not name.endswith("_average"):
            panels.setdefault("loss" if title == "data_loss" else title, []).append(name)
    return {title: lines for title, lines in (panels | {"learning rate": rates}).items() if lines}


def _draw_per_tensor(sections: Mapping[str, Curves]) -> Figure:
    figure = Figure((4.2 * len(sections) + 2.5, 3.8), layout="constrained")
    names = list(dict.fromkeys(name for lines in sections.values() for name in lines))
    colours = dict(zip(names, _colours(len(names)), strict=True)) | {"global": "black"}
    for axes, (section, lines) in zip(
        figure.subplots(1, len(sections), squeeze=False)[0], sections.items(), strict=True
    ):
        _draw_lines(axes, section.replace("_", " "), lines, colours)
        if any(value > 0 for curve in lines.values() for value in curve.values()):
            use_log_scale(axes, "y")
    named = names[:: 1 + len(names) // _MOST_NAMED_LINES]
    handles = [Line2D([], [], color=colours[name]) for name in named]
    figure.legend(handles, named, loc="outside right upper", fontsize=8)
    return figure


def _colours(count: int) -> list[Any]:
    """Distinct ones for a few tensors. For many, a scale from the first layer to the last."""
    if count <= 10:
        return [f"C{index}" for index in range(count)]
    return list(colormaps["viridis"](np.linspace(0, 1, count)))


def _draw_lines(
    axes: Axes, title: str, lines: Curves, colours: Mapping[str, Any] | None = None
) -> None:
    for name, curve in lines.items():
        marker = "o" if len(curve) == 1 else None
        colour = (colours or {}).get(name)
        axes.plot(list(curve), list(curve.values()), label=name, marker=marker, color=colour)
    values = (value for curve in lines.values() for value in curve.values())
    if title == "loss" and spans_decades(values):
        use_log_scale(axes, "y")
    axes.set(title=title, xlabel="step")


def distributions(history: Iterable[tuple[int, Stored]]) -> Iterator[tuple[str, Figure]]:
    """Pages with a row for each tensor: how its weights and its gradients are spread, over time."""
    by_tensor: dict[str, dict[int, Sequence[Any]]] = {}
    for step, histograms in history:
        for name, histogram in histograms.items():
            by_tensor.setdefault(name, {})[step] = histogram
    variables = list(dict.fromkeys(name.partition("/")[2] for name in by_tensor))
    for page, start in enumerate(range(0, len(variables), _TENSORS_PER_PAGE), 1):
        shown = variables[start : start + _TENSORS_PER_PAGE]
        figure = Figure((9, 0.7 + 1.4 * len(shown)), layout="constrained")
        figure.suptitle("The median, in bands that hold 38%, 68%, 95% and all of the values")
        figure.supxlabel("step", fontsize="medium")
        for row, variable in zip(
            figure.subplots(len(shown), 2, sharex=True, squeeze=False), shown, strict=True
        ):
            for axes, kind, colour in zip(row, ("weights", "gradients"), ("C0", "C1"), strict=True):
                _draw_bands(axes, by_tensor.get(f"{kind}/{variable}", {}), colour)
                axes.set_title(f"{variable}: {kind}")
        yield f"distributions_{page:02}", figure


def _draw_bands(axes: Axes, by_step: Mapping[int, Sequence[Any]], colour: str) -> None:
    def quantile(share: float) -> list[float]:
        values = []
        for low, high, counts in by_step.values():
            edges = np.linspace(low, high, len(counts) + 1)
            values.append(float(np.interp(share * sum(counts), np.cumsum([0, *counts]), edges)))
        return values

    for band in _BANDS:
        lower, upper = quantile(0.5 - band / 2), quantile(0.5 + band / 2)
        axes.fill_between(list(by_step), lower, upper, color=colour, alpha=0.2, linewidth=0)
    axes.plot(list(by_step), quantile(0.5), color=colour, linewidth=1)
