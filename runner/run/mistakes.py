"""A table's worst mistakes, as rows that can be looked up in the file."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from runner.core.source import Array, ShowRows
from runner.core.task import Prediction
from runner.serving.outputs import decisions, probabilities, values
from runner.serving.signature import Signature
from runner.utils.terminal import printable

_ROWS_KEPT, _ROWS_DRAWN = 100, 20
_LETTERS_ACROSS, _LETTERS_IN_A_CELL = 190, 48
_INCHES_PER_LETTER, _INCHES_PER_LINE = 0.068, 0.19


def can_rank(signature: Signature) -> bool:
    return signature.decoding["kind"] in ("class", "labels", "value")


def worst_rows(
    predictions: Iterable[Prediction], signature: Signature, show_rows: ShowRows
) -> pd.DataFrame:
    """The worst first: the line, the truth, the prediction, and then the row's cells."""
    decoding = signature.decoding
    parts: list[tuple[Array, ...]] = []
    for batch, outputs, _ in predictions:
        rows = len(outputs)
        parts.append(
            (batch["index"], batch["targets"].reshape(rows, -1), outputs.reshape(rows, -1))
        )
        # There may be thousands of classes. An error in a value depends on all the targets' spread.
        if decoding["kind"] != "value" and len(parts) > 2:
            parts = [_keep_worst(parts, decoding)]
    index, y_true, outputs = _keep_worst(parts, decoding)
    cells = pd.DataFrame(show_rows(index))
    written = pd.DataFrame(_format_cells(*_decode(y_true, outputs, decoding), signature))
    return pd.concat([cells.iloc[:, :1], written, cells.iloc[:, 1:]], axis=1)


def _decode(y_true: Array, outputs: Array, decoding: dict[str, Any]) -> tuple[Array, Array]:
    decode = values if decoding["kind"] == "value" else probabilities
    if decoding["kind"] == "class":
        y_true = y_true.argmax(1) if y_true.shape[1] > 1 else y_true[:, 0].astype(int)
    return y_true, decode(outputs, decoding).astype(float)


def _keep_worst(parts: list[tuple[Array, ...]], decoding: dict[str, Any]) -> tuple[Array, ...]:
    """Each part, like the result, is indices, targets and outputs."""
    index, targets, outputs = map(np.concatenate, zip(*parts, strict=True))
    y_true, y_pred = _decode(targets, outputs, decoding)
    if decoding["kind"] == "class":
        true_probs = np.maximum(y_pred[np.arange(len(index)), y_true], np.finfo(float).tiny)
        errors = -np.log(true_probs) * (decisions(y_pred, decoding).argmax(1) != y_true)
    elif decoding["kind"] == "labels":
        errors = (np.abs(y_pred - y_true) * (decisions(y_pred, decoding) != y_true)).sum(1)
    else:
        errors = np.square((y_pred - y_true) / (y_true.std(0) + np.finfo(np.float32).eps)).sum(1)
    worst = np.argsort(-errors, kind="stable")[: min(_ROWS_KEPT, np.count_nonzero(errors))]
    return index[worst], targets[worst], outputs[worst]


def _format_cells(y_true: Array, y_pred: Array, signature: Signature) -> dict[str, list[str]]:
    kind, classes = signature.decoding["kind"], np.array(signature.classes, object)
    if kind == "class":
        chosen = decisions(y_pred, signature.decoding)
        return {
            "true": list(classes[y_true]),
            "predicted": list(classes[chosen.argmax(1)]),
            "probability": [f"{prob:.0%}" for prob in y_pred[chosen]],
        }

    def cell(row: Array) -> str:
        return "|".join(classes[row > 0.5] if kind == "labels" else (f"{x:.7g}" for x in row))

    y_pred = decisions(y_pred, signature.decoding) if kind == "labels" else y_pred
    return {"true": list(map(cell, y_true)), "predicted": list(map(cell, y_pred))}


def draw(rows: pd.DataFrame) -> Figure:
    """As many of the columns as fit."""
    columns, used = [], 0
    for name, cells in rows.head(_ROWS_DRAWN).items():
        texts = [_shorten(text) for text in (str(name), *cells)]
        if (width := 2 + max(map(len, texts))) + used > _LETTERS_ACROSS:
            break
        columns.append((used, texts))
        used += width
    across, lines = max(used, 90), 4 + len(columns[0][1])
    figure = Figure(((2 + across) * _INCHES_PER_LETTER, lines * _INCHES_PER_LINE))
    figure.suptitle("The worst mistakes")
    for start, texts in columns:
        x, top = (2 + start) / (2 + across), 1 - 2.5 / lines
        style: dict[str, Any] = {"family": "monospace", "fontsize": 8, "va": "top"}
        figure.text(x, top, texts[0], weight="bold", **style)
        figure.text(x, top - 1 / lines, "\n".join(texts[1:]), linespacing=1.6, **style)
    if hidden := rows.shape[1] - len(columns):
        figure.text(0.01, 0.01, f"worst_mistakes.csv has {hidden} more columns.", color="grey")
    return figure


def _shorten(text: str) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= _LETTERS_IN_A_CELL else f"{text[: _LETTERS_IN_A_CELL - 1]}…"
