"""A forecaster's plots: forecasts against the truth, and how the error grows with the horizon."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from runner.core.source import Array, Batch, ShowRows
from runner.core.task import Prediction
from runner.utils.terminal import printable

_EXAMPLES, _MOST_TARGETS = 4, 3
_HORIZONS_OF_HISTORY, _FEWEST_STEPS_OF_HISTORY = 3, 24


def pictures(
    predictions: Iterable[Prediction], names: Sequence[str], show_rows: ShowRows | None
) -> dict[str, Figure]:
    examples: list[Batch] = []
    totals, seen, stride = np.zeros(()), 0, 1
    for batch, outputs, _ in predictions:
        observed = batch["observed"]
        errors = [np.square(y - batch["targets"]) * observed for y in (outputs, batch["naive"])]
        totals = totals + np.sum([*errors, observed], axis=(1, 3))
        # Every stride-th example is kept, so that they span a split of unknown length.
        for row in range(-seen % stride, len(outputs), stride):
            examples.append(
                {key: one[row].copy() for key, one in (batch | {"outputs": outputs}).items()}
            )
        seen += len(outputs)
        while len(examples) > 8 * _EXAMPLES:
            examples, stride = examples[::2], 2 * stride
    chosen = np.unique(np.linspace(0, len(examples) - 1, _EXAMPLES).round().astype(int))
    return {
        "forecasts": _forecasts([examples[index] for index in chosen], names, show_rows),
        "error_by_step": _error_by_step(totals[:2] / np.maximum(totals[2], 1)),
    }


def _forecasts(
    examples: Sequence[Batch], names: Sequence[str], show_rows: ShowRows | None
) -> Figure:
    names = names[:_MOST_TARGETS]
    figure = Figure((3 + 4 * len(names), 0.8 + 2 * len(examples)), layout="constrained")
    figure.suptitle("Forecasts against the truth")
    figure.supxlabel("steps after the time in the title", fontsize="medium")
    grid = figure.subplots(len(examples), len(names), sharex=True, squeeze=False)
    for row, example in zip(grid, examples, strict=True):
        cells = show_rows(example["index"][None])[0] if show_rows else {}
        origin = ", ".join(f"{name} {value}" for name, value in cells.items())
        for column, (axes, name) in enumerate(zip(row, names, strict=True)):
            _draw(axes, example, column)
            axes.set(title=printable(origin), ylabel=printable(name))
    grid[0, 0].legend()
    grid[0, 0].locator_params("x", integer=True)
    return figure


def _draw(axes: Axes, example: Batch, column: int) -> None:
    history, y_true, y_pred = (
        example[key][:, column] * example["scale"][column] + example["mean"][column]
        for key in ("inputs" if "inputs" in example else "inputs/history", "targets", "outputs")
    )
    history = history[-max(_FEWEST_STEPS_OF_HISTORY, _HORIZONS_OF_HISTORY * len(y_true)) :]
    ahead, marker = np.arange(1, len(y_true) + 1), "." if len(y_true) < 30 else None
    axes.plot(np.arange(1 - len(history), 1), history, color="grey", linewidth=1, label="history")
    y_true = np.where(example["observed"][:, column], y_true, np.nan)
    axes.plot(ahead, y_true, color="black", linewidth=1, marker=marker, label="truth")
    axes.plot(ahead, y_pred, color="C1", marker=marker, label="forecast")


def _error_by_step(errors: Array) -> Figure:
    figure = Figure((6, 3.5), layout="constrained")
    figure.suptitle("Error by step")
    axes = figure.subplots()
    for curve, label, colour in zip(
        errors, ("forecast", "seasonal naive"), ("C1", "grey"), strict=True
    ):
        axes.plot(np.arange(1, len(curve) + 1), curve, ".-", color=colour, label=label)
    axes.set(xlabel="steps ahead", ylabel="mean squared error, standardised", ylim=(0, None))
    axes.legend()
    axes.locator_params("x", integer=True)
    return figure
