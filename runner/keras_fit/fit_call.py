"""A call of Keras's `fit`, and its data as a source that gives the batches which `fit` would."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import GeneratorType
from typing import Any, cast

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from scipy import sparse

from runner.core.batch import row_count, select
from runner.core.composite import Composite
from runner.core.source import Batch, Context, Source, Split
from runner.datasets.arrays import Batching
from runner.datasets.forms import arrays_of, is_pipeline
from runner.datasets.generators import FitGenerator, use_up, with_kept_batches
from runner.datasets.labelled import Labelled, from_arrays, require_valid
from runner.datasets.live import live_source
from runner.datasets.pipelines import MOST_BATCHES, Batched, Pipeline, Weighted
from runner.datasets.planned import Planned
from runner.datasets.py_dataset import FitPyDataset
from runner.datasets.reseeding import OpSeeds
from runner.datasets.tf_data import DatasetPipeline
from runner.datasets.users import options_for
from runner.errors import ConfigError, DataError

_DEFAULT_BATCH_SIZE = 32
_FEWEST_COUNTED = 256
_OWN_BATCHES = GeneratorType | keras.utils.PyDataset


@dataclass(frozen=True, eq=False)
class FitCall:
    """The arguments of `fit`, by their names and with their defaults."""

    x: Any = None
    y: Any = None
    batch_size: int | None = None
    epochs: int = 1
    verbose: Any = "auto"
    callbacks: Any = None
    validation_split: float = 0.0
    validation_data: Any = None
    shuffle: Any = True
    class_weight: Any = None
    sample_weight: Any = None
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    validation_freq: Any = 1

    @property
    def epochs_to_train(self) -> int:
        last = min(self.epochs, keras.config.max_epochs() or self.epochs)
        return max(0, int(last - self.initial_epoch))

    @property
    def has_arrays(self) -> bool:
        """Whether `fit` makes the training batches itself."""
        return not is_pipeline(self.x)

    def open_source(self, context: Context, op_seeds: OpSeeds) -> Source:
        """Raises a `ConfigError` or a `DataError` for data that only Keras takes exactly."""
        context = replace(context, pinned={**context.pinned, "may_draw": []}, split_codes=None)
        return cast(Source, self._open(context, op_seeds))

    def leave_data(self, seed: int, epochs: int, steps_per_epoch: int) -> None:
        """Leave the opened generators and PyDatasets as they are after so many epochs.

        It makes no difference how many of them this process has trained. `seed` is the context's.
        """
        if isinstance(self.x, GeneratorType):
            use_up(self.x, epochs * steps_per_epoch)
        for data in (self.x, self._validation[0]):
            if isinstance(data, keras.utils.PyDataset):
                self._open_py_dataset(data, seed).end(epochs)

    def for_keras(self) -> "FitCall":
        """The call for Keras's own `fit`, with the batches that were looked at put back."""
        call, (val, *rest) = self, self._validation
        if isinstance(val, GeneratorType) and val is not self.x:
            call = replace(call, validation_data=(with_kept_batches(val), *rest))
        if isinstance(self.x, GeneratorType):
            call = replace(call, x=with_kept_batches(self.x))
        for data in (self.x, val):
            if isinstance(data, keras.utils.PyDataset):
                self._open_py_dataset(data, 0).end(0)
        return call

    @property
    def _validation(self) -> tuple[Any, Any, Any]:
        return cast(
            tuple[Any, Any, Any], keras.utils.unpack_x_y_sample_weight(self.validation_data)
        )

    def _open(self, context: Context, op_seeds: OpSeeds) -> Planned:
        if keras.config.floatx() != "float32":
            raise ConfigError(f"Keras's floatx is {keras.config.floatx()}, and not float32.")
        given: dict[Split, Any] = {"train": (self.x, self.y, self.sample_weight)}
        if self.validation_data is not None:
            given["val"] = self._validation
        options = replace(
            options_for(given, context),
            scale=False,
            is_fit=True,
            reopen=partial(self._open, op_seeds=op_seeds),
        )
        options = replace(options, pins={**options.pins, "may_draw": []})
        arrays = self._read_arrays(given, keeps_sparse="sparse" in options.pins)
        batchings = {split: self._batching(split, part, context) for split, part in arrays.items()}
        if "val" in arrays and (steps := _capped(self.validation_steps)):
            arrays["val"] = _rows(arrays["val"], slice(steps * batchings["val"].size))
        if "state_rows" in options.pins:
            for split, part in arrays.items():
                if row_count(part) % batchings[split].size:
                    raise DataError(f"The last {split} batch is too short for the stateful RNN.")

        shapes = [
            {key: each.shape[1:] for key, each in _without_weights(part).items()}
            for part in arrays.values()
        ]
        if given.keys() <= arrays.keys() and shapes[0] == shapes[-1]:
            length = math.ceil(row_count(arrays["train"]) / batchings["train"].size)
            epoch = self._epoch_steps(length, context, is_length_known=True)
            options = replace(options, batchings=batchings, epoch=epoch)
            parts = {split: Labelled(part) for split, part in arrays.items()}
            return from_arrays(parts, context, {}, options)

        pipelines: dict[Split, Pipeline] = {}
        for split, part in arrays.items():
            require_valid(split, Labelled(part))
            pipelines[split] = Batched(part, batchings[split])
        if "val" in given.keys() - arrays.keys():
            pipelines["val"] = self._open_held_out(given["val"][0], context.seed, op_seeds)
        train = pipelines.pop("train", None) or self._open_training(context, op_seeds)
        is_length_known = train.length is not None and not isinstance(train, FitGenerator)
        if isinstance(train, DatasetPipeline) and not (is_length_known or train.is_endless):
            train.length = self._count(train, context)
        epoch = self._epoch_steps(train.length, context, is_length_known=is_length_known)
        if isinstance(train, FitPyDataset):
            train.epoch = epoch or (None if train.length else context.steps)
        if self.class_weight and "train" not in arrays:
            train = Weighted(train, _weigher(self.class_weight))
        if context.is_batch_size_given and not isinstance(self.x, _OWN_BATCHES):
            options = replace(options, batch_size=context.batch_size)  # The data may have fewer.
        return live_source({"train": train, **pipelines}, context, options, epoch)

    def _read_arrays(self, given: dict[Split, Any], *, keeps_sparse: bool) -> dict[Split, Batch]:
        """The splits that are arrays, with the tail split off and the classes weighted."""
        arrays = {}
        for split, (x, y, weights) in given.items():
            if not is_pipeline(x):
                arrays[split] = _arrays(x, y, weights, keeps_sparse=keeps_sparse)
                counts = {len(array) if array.ndim else 0 for array in arrays[split].values()}
                if x is None or len(counts) != 1 or 0 in counts:
                    raise DataError(f"The {split} arrays must have the same number of rows.")
            elif y is not None or weights is not None:
                raise ConfigError(f"The {split} data is a {type(x).__name__}, with y or weights.")
        if self.validation_split and self.validation_data is None:
            count = row_count(arrays["train"]) if arrays else 0
            if not 0 < (cut := math.floor(count * (1.0 - self.validation_split))) < count:
                raise DataError(f"validation_split={self.validation_split} cannot split this data.")
            whole = arrays["train"]
            arrays = {"train": _rows(whole, slice(cut)), "val": _rows(whole, slice(cut, None))}
        if self.class_weight is not None and "train" in arrays:
            arrays["train"] = _weigher(self.class_weight)(arrays["train"])
        return arrays

    def _batching(self, split: Split, arrays: Batch, context: Context) -> Batching:
        size = context.batch_size if context.is_batch_size_given else self.batch_size
        if split == "val":
            size = self.validation_batch_size or size
        steps = _capped(self.steps_per_epoch if split == "train" else self.validation_steps)
        size = size or (math.ceil(row_count(arrays) / steps) if steps else _DEFAULT_BATCH_SIZE)
        return Batching(int(size), split == "train" and self.shuffle)

    def _open_training(self, context: Context, op_seeds: OpSeeds) -> Pipeline:
        data, rows = self.x, context.batch_size
        if isinstance(data, keras.utils.PyDataset):
            return self._open_py_dataset(data, context.seed)
        if isinstance(data, GeneratorType) and self.class_weight is None:
            return self._open_generator(context.seed, context.steps)
        if not isinstance(data, tf.data.Dataset):
            raise ConfigError(f"Only Keras reads a {type(data).__name__} with these arguments.")
        pipeline = DatasetPipeline(data, op_seeds, rows, is_batched=True)
        if not context.is_batch_size_given:
            return pipeline
        if row_count(next(pipeline.held_out(0, rows))) == rows:
            return pipeline
        data = data.unbatch().batch(rows, drop_remainder=pipeline.has_full_batches)
        return DatasetPipeline(data, op_seeds, rows, is_batched=True)

    def _open_py_dataset(self, data: keras.utils.PyDataset, seed: int) -> FitPyDataset:
        validations = None if data is self.x else self._count_validations
        return FitPyDataset(data, seed, shuffles=bool(self.shuffle), validations=validations)

    def _count_validations(self, epochs: int) -> int:
        first, every = self.initial_epoch, self.validation_freq
        if isinstance(every, int):
            return (first + epochs) // every - first // every
        return sum(first < number <= first + epochs for number in set(every))

    def _open_generator(self, seed: int, total: int | None) -> FitGenerator:
        if steps := _capped(self.steps_per_epoch) or total:
            # The batches after the first epoch tell whether it ends with that.
            return FitGenerator(self.x, seed, steps + 2, is_all=False)
        if self.epochs_to_train > 1:
            raise ConfigError("A generator without steps_per_epoch is used up by the first epoch.")
        return FitGenerator(self.x, seed, MOST_BATCHES, is_all=True)

    def _open_held_out(self, data: Any, seed: int, op_seeds: OpSeeds) -> Pipeline:
        """With `validation_steps`, each validation has the same first batches."""
        steps = _capped(self.validation_steps)
        if isinstance(data, GeneratorType):
            return FitGenerator(data, seed, steps or MOST_BATCHES, is_all=True)
        if isinstance(data, tf.data.Dataset):
            data = data.take(steps) if steps else data
            return DatasetPipeline(data, op_seeds, 1, is_batched=True)
        if not isinstance(data, keras.utils.PyDataset):
            raise ConfigError(f"Only Keras reads a {type(data).__name__}.")
        pipeline = self._open_py_dataset(data, seed)
        if steps:
            pipeline.length, pipeline.is_endless = min(steps, pipeline.length or steps), False
        return pipeline

    def _count(self, pipeline: Pipeline, context: Context) -> int | None:
        """The length of a dataset that does not tell it, if it ends soon after the first epoch."""
        if not (steps := _capped(self.steps_per_epoch)):
            return None  # The source counts it all.
        most = min(context.steps or steps * self.epochs_to_train, max(steps + 2, _FEWEST_COUNTED))
        count = sum(1 for _ in itertools.islice(pipeline.batches(0, 0, 1), most))
        return count if count < most else None

    def _epoch_steps(
        self, length: int | None, context: Context, *, is_length_known: bool
    ) -> int | None:
        """The steps of each epoch, if the call states them. `length` is that of one pass.

        Keras cuts short the epoch in which the data runs out. Unless it knew the length, it takes
        an epoch without any batch to find the end, and a generator does not start again.
        """
        steps = _capped(self.steps_per_epoch)
        if not (steps and length):
            return steps
        epoch = min(steps, length)
        is_one_pass = (context.steps or epoch * self.epochs_to_train) <= length
        is_even = length % epoch == 0 if is_length_known else length < steps
        if is_one_pass or (is_even and not isinstance(self.x, GeneratorType)):
            return epoch
        raise ConfigError(
            f"The data runs out after {length} batches, so with steps_per_epoch={steps} the epochs "
            "differ in length. Leave out steps_per_epoch, or repeat the data."
        )


def _capped(steps: int | None) -> int | None:
    """As `KERAS_MAX_STEPS_PER_EPOCH` has it."""
    limits = [int(limit) for limit in (steps, keras.config.max_steps_per_epoch()) if limit]
    return min(limits, default=None)


def _arrays(x: Any, y: Any, weights: Any, *, keeps_sparse: bool) -> Batch:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, pd.Series | pd.DataFrame):
            return pd.DataFrame(leaf).to_numpy()  # A series is a column, as in Keras.
        if leaf is None or isinstance(leaf, Composite) or sparse.issparse(leaf):
            return leaf
        if not hasattr(leaf, "__array__") or np.isscalar(leaf):
            raise ConfigError(f"The data holds a {type(leaf).__name__}, where fit takes arrays.")
        return leaf

    if weights is not None and keras.tree.is_nested(y) and not keras.tree.is_nested(weights):
        weights = keras.tree.map_structure(lambda _: weights, y)
    return arrays_of(keras.tree.map_structure(convert, (x, y, weights)), keeps_sparse=keeps_sparse)


def _rows(arrays: Batch, rows: slice) -> Batch:
    return {key: array[rows] for key, array in arrays.items()}


def _without_weights(arrays: Batch) -> Batch:
    return select(arrays, "inputs") | select(arrays, "targets")


def _weigher(class_weight: Any) -> Callable[[Batch], Batch]:
    """Gives each example of a batch the weight of its class, or 1 if that has none."""
    try:
        by_class = {int(name): float(weight) for name, weight in class_weight.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError("class_weight must be a dictionary of numbers, by class.") from error

    def weigh(batch: Batch) -> Batch:
        classes = batch.get("targets")
        if classes is None or classes.dtype == object or select(batch, "weights"):
            raise ConfigError("class_weight needs one array of targets, and no sample weights.")
        if classes.ndim > 1:
            classes = classes[..., 0] if classes.shape[-1] == 1 else classes.argmax(-1)
        classes, weights = classes.astype(np.float64).round(), np.ones(classes.shape, np.float32)
        for number, weight in by_class.items():
            weights[classes == number] = weight
        return batch | {"weights": weights}

    return weigh
