"""What every encoder is: the step from raw input to a network's inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from runner.core.batch import Nested, flatten, nest
from runner.serving.outputs import decoder_of
from runner.serving.signature import Signature

Network = Callable[[Nested], Nested]
Warn = Callable[[str], None]
Frames = Iterator[pd.DataFrame]

_ROWS_IN_A_FRAME, _VALUES_IN_A_FRAME = 8192, 1 << 19


class Inputs(NamedTuple):
    values: Nested
    beside: pd.DataFrame
    """For each example, what identifies it in the output."""
    sizes: Sequence[tuple[int, int]] = ()
    """The width and height of each example before it was resized."""


@dataclass(frozen=True)
class Request:
    """What comes with the raw input."""

    warn: Warn
    keep: Sequence[str] = ()
    """The columns to copy to the output."""
    stated: Mapping[str, Any] = field(default_factory=dict)
    """What the user says of a file's format."""

    def for_views(self, count: int) -> list["Request"]:
        """One for each view of an ensemble. Only the first warns, as all find much the same."""
        return [self, *[replace(self, warn=lambda _: None)] * (count - 1)]


class Encoder:
    """Turns raw input into batches, as a signature's `encoding` describes."""

    reads_columns = False
    """Whether its training data came from files of columns, whose format a user may state."""
    keeps_rows = True
    """Whether each row of the input gets one row of predictions."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    @property
    def serves_tensors(self) -> bool:
        """Whether a logged model takes and gives the network's own arrays."""
        return bool(self.signature.encoding["kind"] == "tensors")

    def batches(self, raw: Any, request: Request) -> Iterator[Inputs]:
        """`raw` is a path, a data frame, an array, or a list of paths or of files' contents."""
        raise NotImplementedError

    def predict(self, network: Network, raw: Any, request: Request) -> Frames:
        for frame in self.predict_batches(network, self.batches(raw, request)):
            yield frame.reset_index(drop=True)

    def predict_batches(self, network: Network, batches: Iterable[Inputs]) -> Frames:
        """Small batches share a frame, since making one takes longer than a small network does."""
        waiting: list[Inputs] = []
        rows = size = 0
        for batch in batches:
            outputs = flatten("outputs", self._run(network, batch))
            if waiting and _example_shapes(outputs) != _example_shapes(waiting[0].values):
                yield self._decode(waiting)
                waiting, rows, size = [], 0, 0
            waiting.append(batch._replace(values=outputs))
            rows += len(batch.beside)
            size += sum(map(np.size, (flatten("inputs", batch.values) | outputs).values()))
            if rows >= _ROWS_IN_A_FRAME or size >= _VALUES_IN_A_FRAME:
                yield self._decode(waiting)
                waiting, rows, size = [], 0, 0
        if waiting:
            yield self._decode(waiting)

    def _run(self, network: Network, batch: Inputs) -> Nested:
        count, rows = len(batch.beside), self.signature.encoding.get("state_rows", 0)
        if count >= rows:
            return network(batch.values)
        # A stateful RNN takes only whole batches.
        return _rows_of(network(_rows_of(batch.values, np.arange(rows) % count)), np.arange(count))

    def _decode(self, batches: Sequence[Inputs]) -> pd.DataFrame:
        """Their `values` are the network's outputs, by key."""
        outputs, besides, sizes = zip(*batches, strict=True)
        joined = {key: np.concatenate([each[key] for each in outputs]) for key in outputs[0]}
        frame = decoder_of(self.signature).decode(nest(joined, "outputs"), [*chain(*sizes)])
        beside = pd.concat(besides) if len(besides) > 1 else besides[0]
        frame.index = beside.index
        return pd.concat([beside, frame], axis=1) if len(beside.columns) else frame

    def parse_request(self, data: Any) -> Any:
        """Raw input from what MLflow's server passes on: rows, columns or a single row.

        It must never be a path, or a client could read the server's files.
        """
        if isinstance(data, pd.DataFrame):
            return data
        is_one_row = isinstance(data, dict) and not any(map(np.ndim, data.values()))
        frame = pd.DataFrame([data] if is_one_row else data)
        return frame.map(lambda cell: cell.item() if isinstance(cell, np.ndarray) else cell)

    def column_widths(self) -> Iterator[tuple[str, str, int | None]]:
        """Each column's name, an input's key, and how much of its last axis the column fills.

        They are in the order of that axis. None is the whole input.
        """
        fields = self.signature.input_fields
        if len(fields) > 1:
            yield from ((one["name"], key, None) for key, one in fields.items())
            return
        ((key, only),) = fields.items()
        shape, is_real = only["shape"], only["dtype"].startswith("float")
        if "names" in self.signature.encoding:
            yield from ((name, key, 1) for name in self.signature.encoding["names"])
        elif is_real and len(shape) in (1, 2) and shape[-1]:  # Features, perhaps at many steps.
            yield from ((str(index), key, 1) for index in range(shape[-1]))

    def can_share_input_with(self, other: Signature) -> bool:
        """Whether an ensemble can feed one raw input to both, though they encode it differently."""
        return False


def _example_shapes(arrays: Mapping[str, Any]) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in arrays.values()]


def _rows_of(arrays: Nested, rows: Any) -> Nested:
    return nest({key: array[rows] for key, array in flatten("all", arrays).items()}, "all")


def join_views(values: Sequence[Nested]) -> Nested:
    """The network's inputs, from those of each of its views."""
    return tuple(values) if len(values) > 1 else values[0]
