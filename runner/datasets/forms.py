"""Data in the forms that Keras's `fit` takes, as splits of flat dictionaries of arrays."""

import math
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from scipy import sparse

from runner.core.batch import Nested, flatten
from runner.core.composite import Composite, Form, from_scipy
from runner.core.source import SPLITS, Array, Batch, Split
from runner.core.spec import Field
from runner.errors import ConfigError, DataError

PARTS = ("inputs", "targets", "weights")
TWO_PAIRS = (
    "((a, b), (c, d)) is read as (train, test). If you meant two inputs and two targets, return "
    '{"train": ((a, b), (c, d))}.'
)
_ALIASES = {"validation": "val", "valid": "val"}
_EXPECTED = (
    "It must return (inputs, targets), a tf.data.Dataset, a keras.utils.PyDataset, a generator, a "
    "dictionary of those with the keys train, val and test, or a trialrun.Source."
)
_PAD = "Pad them, with keras.utils.pad_sequences or a dataset's padded_batch."
_MOST_UNNAMED_INPUTS = 64


def by_split(given: Any) -> dict[Split, Any]:
    if is_train_and_test(given):
        given = {"train": given[0], "test": given[1]}  # As `keras.datasets` has it.
    named = given if isinstance(given, Mapping) else {"train": given}
    named = {_ALIASES.get(key, key): part for key, part in named.items() if part is not None}
    if "train" not in named or named.keys() - set(SPLITS):
        found = f"the keys {', '.join(map(str, named))}" if named else "nothing"
        raise ConfigError(
            f"data._target_ returned {found}. {_EXPECTED} Named inputs go in a dictionary of "
            "their own, as in ({'title': a, 'body': b}, targets)."
        )
    return {split: named[split] for split in SPLITS if split in named}


def is_train_and_test(given: Any) -> bool:
    def is_split(part: Any) -> bool:
        return is_pipeline(part) or (isinstance(part, tuple) and len(part) in (2, 3))

    return isinstance(given, tuple | list) and len(given) == 2 and all(map(is_split, given))


def is_pipeline(value: Any) -> bool:
    return isinstance(value, tf.data.Dataset | keras.utils.PyDataset | Iterator) or callable(value)


def parts_of(given: Any) -> dict[str, Nested]:
    """`inputs`, and `targets` and `weights` if they are there."""
    if not isinstance(given, tuple | list):
        return {"inputs": given}
    if not 1 <= len(given) <= len(PARTS):
        raise ConfigError(
            f"The data is a {type(given).__name__} of {len(given)} items. Give (inputs, targets) "
            "or (inputs, targets, weights), with several inputs in a tuple or a dictionary."
        )
    return {name: part for name, part in zip(PARTS, given, strict=False) if part is not None}


def flat(parts: Mapping[str, Nested]) -> dict[str, Any]:
    return {key: leaf for name in parts for key, leaf in flatten(name, parts[name]).items()}


def arrays_of(given: Any, *, keeps_sparse: bool = False) -> Batch:
    """A split or a batch, by the keys of a batch. `keeps_sparse` is for SciPy matrices."""
    if not isinstance(given, tuple | list | Mapping) and not hasattr(given, "shape"):
        raise ConfigError(f"data._target_ returned a {type(given).__name__}. {_EXPECTED}")
    parts = parts_of(given)
    if any(map(is_pipeline, parts.values())):
        raise ConfigError(
            "The data is a tuple that holds datasets. Name each one's split, as in {'train': a, "
            "'val': b, 'test': c}, or join inputs and targets with tf.data.Dataset.zip."
        )
    rows = next(filter(None, map(_certain_rows, parts.values())), None)
    leaves = flat({name: _nested(part, rows) for name, part in parts.items()})
    arrays = {}
    for key, leaf in leaves.items():
        if sparse.issparse(leaf):
            leaf = from_scipy(leaf) if keeps_sparse and key.startswith("inputs") else leaf.toarray()
        if isinstance(leaf, Composite):
            form = Form.of(leaf)
            arrays[f"{key}/{form.name}"] = form.pack(leaf)
        else:
            arrays[key] = _array(key, leaf)
    return arrays


def batch_of(item: Any) -> Batch:
    """A copy of what a generator or a PyDataset gave, since it may fill the same arrays again."""
    return {key: array.copy() for key, array in arrays_of(item).items()}


def largest_sparse_matrix(given: Any) -> int:
    """The number of values that the largest SciPy matrix in the data would have, were it dense."""
    if isinstance(given, Mapping):
        given = tuple(given.values())
    if isinstance(given, tuple | list):
        return max(map(largest_sparse_matrix, given[:_MOST_UNNAMED_INPUTS]), default=0)
    return math.prod(given.shape) if sparse.issparse(given) else 0


def column_names(given: Any) -> list[str] | None:
    """The columns of a data frame that is the only input."""
    inputs = None if is_pipeline(given) else parts_of(given).get("inputs")
    return list(map(str, inputs.columns)) if isinstance(inputs, pd.DataFrame) else None


def field_of(array: Array) -> Field:
    return Field(array.shape[1:], "string" if array.dtype == object else array.dtype.name)


def made_alike(split: Split, arrays: Batch, fields: Mapping[str, Field]) -> Batch:
    """With the keys of the training split, for splits that say the same thing in another way."""
    rows, alike = len(next(iter(arrays.values()))), {}
    for key, (shape, dtype) in fields.items():
        array = arrays.get(key)
        if array is None and key.startswith("weights"):
            like = arrays.get(key.replace("weights", "targets", 1))
            sizes: Any = (rows, *shape) if like is None else like.shape[: 1 + len(shape)]
            array = np.ones(sizes, dtype)
        if array is None:
            raise DataError(f"The {split} split has no {describe(key)}, which the others have.")
        if key == "targets" and _are_numbers_of_rows(array, shape):
            array = (array[:, None] == np.arange(shape[0] or 0)).astype(dtype)
        if key == "targets" and {array.shape[1:], shape} == {(), (1,)}:
            array = array.reshape(rows, *shape)
        if (array.dtype == object) != (dtype == "string"):
            raise DataError(
                f"The {split} {describe(key)} are {field_of(array).dtype}, not {dtype}."
            )
        alike[key] = array
    if extra := arrays.keys() - fields.keys():
        raise DataError(f"The {split} split has {describe(min(extra))}, which the others lack.")
    return alike


def _are_numbers_of_rows(targets: Array, shape: tuple[int | None, ...]) -> bool:
    """Whether they are class numbers, where another split has rows, such as mixup's."""
    classes = (shape[0] or 0) if len(shape) == 1 else 0
    are_numbers = targets.ndim == 1 and targets.dtype.kind in "iu"
    return classes > 1 and are_numbers and 0 <= targets.min() <= targets.max() < classes


def as_keras_would(array: Array) -> Array:
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def describe(key: str) -> str:
    part = key.partition("/")[0]
    return key if key == part else f"{part} {unquote(key.partition('/')[2])}"


def _certain_rows(part: Nested) -> int | None:
    """The number of examples, unless the part is a list that may be examples or inputs."""
    if isinstance(part, Mapping):
        return next(filter(None, map(_certain_rows, part.values())), None)
    if isinstance(part, tuple | list):
        return len(part) if part and np.isscalar(part[0]) else None
    return next(iter(getattr(part, "shape", ())), None)


def _nested(part: Nested, rows: int | None) -> Nested:
    """Lists of examples become `_Examples`, so that the lists that are left are of arrays."""
    if isinstance(part, pd.DataFrame) and not all(map(pd.api.types.is_numeric_dtype, part.dtypes)):
        return {str(name): column for name, column in part.items()}
    if isinstance(part, Mapping):
        return {name: _nested(child, rows) for name, child in part.items()}
    if not isinstance(part, tuple | list):
        return part
    are_arrays = all(child is None or isinstance(child, Mapping) or _ndim(child) for child in part)
    is_plain = isinstance(part, list) and all(isinstance(child, list) for child in part)
    lengths = {_certain_rows(child) for child in part if child is not None} if are_arrays else {0}
    if rows is None:
        are_several = are_arrays and not is_plain and len(part) <= _MOST_UNNAMED_INPUTS
    else:
        are_several = are_arrays and (len(part) != rows or (lengths == {rows} and not is_plain))
    return (
        tuple(_nested(child, rows) for child in part) if part and are_several else _Examples(part)
    )


def _ndim(value: Any) -> int:
    return 1 if isinstance(value, tuple | list) else len(getattr(value, "shape", ()))


class _Examples:
    def __init__(self, items: Any) -> None:
        self.items = items


def _array(key: str, leaf: Any) -> Array:
    if isinstance(leaf, pd.DataFrame) and leaf.dtypes.nunique() > 1:
        leaf = leaf.astype(np.float64)
    try:
        array = np.asanyarray(leaf.items if isinstance(leaf, _Examples) else leaf)
        if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
            array = np.array(array.tolist())
    except ValueError as error:
        raise DataError(f"The examples of the {describe(key)} differ in shape. {_PAD}") from error
    return array if array.dtype.kind in "biuf" else _text(key, array)


def _text(key: str, array: Array) -> Array:
    items = array.ravel().tolist()
    for position, item in enumerate(items):
        if not isinstance(item, str | bytes):
            raise DataError(
                f"Example {position * len(array) // array.size} of the {describe(key)} is "
                f"{item!r}, of {array.dtype}. Give numbers or text, with no missing values."
            )
    encoded = [item.encode() if isinstance(item, str) else item for item in items]
    return np.array(encoded, object).reshape(array.shape)
