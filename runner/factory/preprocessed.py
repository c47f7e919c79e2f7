"""The data of a model that preprocesses its own input. It is stored as a model of the raw data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from runner.config.targets import as_config_error
from runner.core.batch import flatten, nest, select
from runner.core.source import Batch, Context, ModelNeeds, Source, Split, Stream, source_extras
from runner.core.spec import Field, Spec
from runner.core.task import Tensors
from runner.datasets.forms import PARTS
from runner.datasets.input_plan import WHITE, InputPlan
from runner.nn.graphs import Graphs
from runner.nn.preprocessing import preprocesses
from runner.nn.tensorflow_internals import dataset_before_map
from runner.serving.signature import Json
from runner.utils.digests import digest_of


@dataclass(frozen=True)
class RawData:
    """The examples as they were before the model's preprocessing."""

    spec: Spec
    encoding: Json
    keeps_targets: bool
    """Whether the targets and the weights pass through it unchanged."""


class _OfRawData:
    """A source of preprocessed examples that knows what they were made from."""

    def __init__(self, source: Source, raw: RawData) -> None:
        self._source, self.before_preprocessing = source, raw
        self.first_spec = raw.spec

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


class _Preprocessed(_OfRawData):
    """A source of raw examples, with the model's preprocessing applied to each batch."""

    def __init__(self, source: Source, model: keras.Model, rows: int) -> None:
        extras = source_extras(source)
        first = _only_batch(source.stream(step=0, batch_size=rows, seed=0))
        fields = {
            key: source.spec.fields.get(
                key, Field(values.shape[1:], tf.as_dtype(values.dtype).name)
            )
            for part in PARTS
            for key, values in select(first, part).items()
        }
        with as_config_error("The model's preprocessing does not take this data"):
            made, keeps_targets = _trace(model, fields)
        encoding = _with_pixels(extras.encoding or {"kind": "tensors"}, first.get("inputs"))
        super().__init__(source, RawData(source.spec, encoding, keeps_targets))
        self.first_spec = extras.first_spec or source.spec
        self._keys = list(fields)
        free = {key: (None, *field.shape) for key, field in fields.items()}
        self._graphs = Graphs(lambda batch: _preprocess(model, batch), free=free)
        self.spec = _with_fields(source.spec, made)
        self.has_varying_shapes = extras.has_varying_shapes or any(
            None in field.shape for field in made.values()
        )
        self.notes = [*extras.notes, "the model's own preprocessing is applied, as under fit"]
        if digest_of(*self.apply(first).values()) != digest_of(*self.apply(first).values()):
            self.inexact = [*extras.inexact, "the model's preprocessing draws random numbers"]

    def apply(self, batch: Batch) -> Batch:
        made = self._graphs({key: batch[key] for key in self._keys})
        others = {key: batch[key] for key in batch if key.partition("/")[0] not in PARTS}
        return others | {key: np.asarray(tensor) for key, tensor in made.items()}

    def stream(self, *, step: int, batch_size: int, seed: int) -> Stream:
        return _Stream(self, self._source.stream(step=step, batch_size=batch_size, seed=seed))

    def batches(self, split: Split, batch_size: int) -> Iterator[Batch]:
        return map(self.apply, self._source.batches(split, batch_size))


@dataclass(frozen=True)
class _Stream:
    source: _Preprocessed
    raw: Stream

    def take(self, count: int) -> Batch:
        taken = self.raw.take(count)
        batches = [self.source.apply({key: taken[key][at] for key in taken}) for at in range(count)]
        join: Any = list if self.source.has_varying_shapes else np.stack
        return {key: join([batch[key] for batch in batches]) for key in batches[0]}


def raw_data_of(source: Source) -> RawData | None:
    return getattr(source, "before_preprocessing", None)


def apply_preprocessing(source: Source, model: keras.Model, batch_size: int) -> Source:
    """The source as the model's own `fit` would pass it on to Keras's."""
    return cast(Source, _Preprocessed(source, model, batch_size)) if preprocesses(model) else source


def note_raw_data(source: Source, model: keras.Model, given: Any, batch_size: int) -> Source:
    """For a source of the data, `given`, that the model's own `fit` has passed on to Keras's."""
    is_mapped = preprocesses(model) and isinstance(given, tf.data.Dataset)
    if not is_mapped or (raw := dataset_before_map(given, model.preprocess_samples)) is None:
        return source
    fields = _fields_of(_by_key(raw.element_spec))
    plan = InputPlan.of(fields, Context(), "auto", ModelNeeds(is_compiled=True))
    others = {key: field for key, field in source.spec.fields.items() if key not in plan.inputs}
    spec = plan.applied_to(source.spec, select(others, "targets") | select(others, "weights"))
    encoding = plan.encoding
    if encoding["kind"] == "arrays":
        first = _only_batch(source.stream(step=0, batch_size=batch_size, seed=0))
        encoding = _with_pixels(encoding, _undo_scaling(model, first, fields["inputs"]))
    return cast(Source, _OfRawData(source, RawData(spec, encoding, _trace(model, fields)[1])))


def _only_batch(stream: Stream) -> Batch:
    return {key: values[0] for key, values in stream.take(1).items()}


def _by_key(element: Any) -> dict[str, Any]:
    parts = zip(PARTS, keras.utils.unpack_x_y_sample_weight(element), strict=True)
    return {key: leaf for part, value in parts for key, leaf in flatten(part, value).items()}


def _fields_of(tensors: Tensors) -> dict[str, Field]:
    return {key: Field(tuple(one.shape[1:]), one.dtype.name) for key, one in tensors.items()}


def _with_fields(spec: Spec, fields: Mapping[str, Field]) -> Spec:
    shape: Any
    shape, dtype = next(iter(fields.values()))
    return replace(spec, input_shape=shape, input_dtype=dtype, fields=fields)


def _preprocess(model: keras.Model, batch: Tensors) -> Tensors:
    return _by_key(model.preprocess_samples(*(nest(batch, part) for part in PARTS)))


def _trace(model: keras.Model, fields: Mapping[str, Field]) -> tuple[dict[str, Field], bool]:
    """The fields after preprocessing, and whether only the inputs are changed by it."""
    found = []

    def run(batch: Tensors) -> None:
        made = _preprocess(model, batch)
        others = {*batch, *made} - {*select(batch, "inputs"), *select(made, "inputs")}
        found.append((_fields_of(made), all(batch.get(key) is made.get(key) for key in others)))

    specs = {key: tf.TensorSpec((None, *shape), dtype) for key, (shape, dtype) in fields.items()}
    tf.function(run, autograph=False).get_concrete_function(specs)
    return found[-1]


def _undo_scaling(model: keras.Model, batch: Batch, raw: Field) -> Any:
    """The values that a batch of images had, given that preprocessing only resizes and scales."""
    if "inputs" not in batch or len(raw.shape) != 3:
        return None
    shape: Any = (1, *raw.shape)
    zeros, ones = (
        np.asarray(_preprocess(model, {"inputs": tf.cast(plain, raw.dtype)})["inputs"], float)
        for plain in (np.zeros(shape), np.full(shape, WHITE))
    )
    with np.errstate(all="ignore"):
        return np.where(ones == zeros, 0, WHITE * (batch["inputs"] - zeros) / (ones - zeros))


def _with_pixels(encoding: Json, values: Any) -> Json:
    """Images from 0 to 255 that the model itself prepares may as well be given as files."""
    if encoding["kind"] != "arrays" or values is None or values.ndim != 4:
        return encoding
    # Bicubic resizing overshoots at edges.
    are_pixels = values.min() > -WHITE / 2 and WHITE / 8 < values.max() < 1.5 * WHITE
    return encoding | {"raw_pixels": True} if are_pixels else encoding
