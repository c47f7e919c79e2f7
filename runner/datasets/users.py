"""A source from whatever a user's function returns: arrays or datasets, whole or by split."""

import tempfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import tensorflow as tf

from runner.core.source import SPLITS, Array, Context, Source, Split
from runner.datasets.labelled import Labelled, from_arrays
from runner.datasets.splits import Splitting
from runner.errors import ConfigError, DataError
from runner.nn.tensorflow_internals import has_batch_step

_ALIASES = {"validation": "val", "valid": "val"}
_EXAMPLES_AT_A_TIME = 256
_EXPECTED = (
    "It must return (inputs, targets), a tf.data.Dataset of those, a dictionary of either with the "
    "keys train, val and test, or a trialrun.Source."
)


def as_source(given: Any, context: Context, splitting: Splitting) -> Source:
    if isinstance(given, Source):
        return given
    if _is_sequence(given) and len(given) == 2 and all(map(_is_part, given)):
        given = {"train": given[0], "test": given[1]}  # As `keras.datasets` has it.
    named = given if isinstance(given, Mapping) else {"train": given}
    named = {_ALIASES.get(key, key): part for key, part in named.items()}
    if "train" not in named or named.keys() - set(SPLITS):
        raise ConfigError(
            f"data._target_ returned the keys {', '.join(map(str, named))}. {_EXPECTED}"
        )
    parts: dict[Split, Labelled] = {
        split: _part(named[split]) for split in SPLITS if split in named
    }
    return from_arrays(parts, context, splitting)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _is_part(value: Any) -> bool:
    return isinstance(value, tf.data.Dataset) or (isinstance(value, tuple) and len(value) in (2, 3))


def _part(given: Any) -> Labelled:
    if isinstance(given, tf.data.Dataset):
        return Labelled(*_spooled(given))
    if not (_is_sequence(given) and len(given) in (2, 3)):
        raise ConfigError(f"data._target_ returned a {type(given).__name__}. {_EXPECTED}")
    return Labelled(*map(np.asanyarray, given))


def _spooled(dataset: tf.data.Dataset) -> list[Array]:
    """Read the dataset once, keeping its inputs on disk, so that it can be split and resumed."""
    specs = dataset.element_spec
    is_flat = isinstance(specs, tuple) and not any(map(tf.nest.is_nested, specs))
    if not (is_flat and len(specs) in (2, 3)):
        raise ConfigError(f"The dataset's elements are {specs}. Each must be (inputs, targets).")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ConfigError("The dataset never ends. Leave out repeat(): trialrun makes the epochs.")
    if _is_batched(dataset):
        dataset = dataset.unbatch()
    spool: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
    others, shapes = [], set()
    with spool:
        try:
            for inputs, *rest in dataset.batch(_EXAMPLES_AT_A_TIME).as_numpy_iterator():
                spool.write(inputs.tobytes())
                others.append(rest)
                shapes.add(inputs.shape[1:])
        except tf.errors.OpError as error:
            raise DataError(f"The dataset cannot be read: {error.message[:500]}") from error
        if len(shapes) != 1 or inputs.dtype == object:
            raise DataError("The dataset must have examples, all of them numbers of one shape.")
        spool.flush()
        mapped = np.memmap(spool, inputs.dtype, "r").reshape(-1, *shapes.pop())
    return [mapped, *map(np.concatenate, zip(*others, strict=True))]


def _is_batched(dataset: tf.data.Dataset) -> bool:
    inputs, targets, *_ = (spec.shape for spec in dataset.element_spec)
    if not (inputs.rank and targets.rank and inputs[0] == targets[0]):
        return False
    # A fixed first size could be a batch's or an example's. The pipeline's steps tell which.
    return inputs[0] is None or has_batch_step(dataset)
