"""A classifier's plots: its confusion matrix and its worst mistakes."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from runner.core.source import Array
from runner.core.task import Prediction
from runner.serving.outputs import decisions
from runner.utils.terminal import printable

_MISTAKES_ACROSS, _MISTAKES_DOWN = 6, 3
_MOST_CLASSES_WITH_COUNTS = 20
_MOST_CLASSES_WITH_NAMES = 50
_MOST_CELLS_ACROSS = 1000  # About one for each pixel.


@dataclass(frozen=True, order=True)
class _Mistake:
    loss: float
    index: int
    inputs: Array = field(compare=False)
    caption: str = field(compare=False)


def pictures(
    predictions: Iterable[Prediction],
    classes: Sequence[str],
    decoding: dict[str, Any] | None = None,
) -> dict[str, Figure]:
    """The outputs are probabilities."""
    classes = list(map(printable, classes))
    classes_in_a_cell = -(-len(classes) // _MOST_CELLS_ACROSS)
    cells = -(-len(classes) // classes_in_a_cell)
    confusion = np.zeros((cells, cells), np.int64)
    worst: list[_Mistake] = []
    for batch, outputs, losses in predictions:
        y_true = batch["targets"]
        y_pred = decisions(outputs, decoding or {"kind": "class"}).argmax(-1)
        np.add.at(confusion, (y_true // classes_in_a_cell, y_pred // classes_in_a_cell), 1)
        can_be_drawn = "inputs" in batch and batch["inputs"].dtype != object
        for row in np.flatnonzero((y_true != y_pred) & can_be_drawn):
            confidence, index = outputs[row, y_pred[row]], int(batch["index"][row])
            actual, predicted = classes[y_true[row]], classes[y_pred[row]]
            caption = f"#{index}: {actual}\ntaken for {predicted} ({confidence:.0%})"
            worst.append(_Mistake(losses[row], index, batch["inputs"][row], caption))
        worst = heapq.nlargest(_MISTAKES_ACROSS * _MISTAKES_DOWN, worst)
    figures = {"confusion_matrix": _confusion_matrix(confusion, classes)}
    return figures | ({"worst_mistakes": _mistakes(worst)} if worst else {})


def _confusion_matrix(confusion: Array, classes: Sequence[str]) -> Figure:
    side = min(12, 3.5 + 0.22 * len(classes))
    figure = Figure((side, side), layout="constrained")
    figure.suptitle("Confusion matrix")
    axes = figure.subplots()
    shares = confusion / np.maximum(1, confusion.sum(axis=1, keepdims=True))
    end = len(classes) - 0.5
    # The root lets rare mistakes show.
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, extent=(-0.5, end, end, -0.5))
    if len(confusion) < len(classes):
        axes.set_title("each cell sums neighbouring classes")
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MOST_CLASSES_WITH_NAMES:
        rotation = 90 if max(map(len, classes)) > 2 else 0
        axes.set_xticks(range(len(classes)), classes, rotation=rotation)
        axes.set_yticks(range(len(classes)), classes)
    if len(classes) > _MOST_CLASSES_WITH_COUNTS:
        return figure
    for row, column in np.argwhere(confusion):
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, str(confusion[row, column]), ha="center", va="center", color=colour)
    return figure


def _mistakes(worst: Sequence[_Mistake]) -> Figure:
    rows = -(-len(worst) // _MISTAKES_ACROSS)
    figure = Figure((1.9 * _MISTAKES_ACROSS, 0.5 + 1.9 * rows), layout="constrained")
    figure.suptitle("The mistakes with the highest loss")
    grid = figure.subplots(rows, _MISTAKES_ACROSS, squeeze=False).ravel()
    for axes in grid:
        axes.set_axis_off()
    for axes, mistake in zip(grid, worst, strict=False):
        axes.set_title(mistake.caption, fontsize=8)
        values = mistake.inputs.astype(np.float32)
        if values.ndim == 3 and values.shape[-1] in (1, 3):
            axes.imshow((values - values.min()) / (np.ptp(values) or 1), cmap="gray_r")
        else:
            axes.plot(values.ravel(), linewidth=0.8)
    return figure
