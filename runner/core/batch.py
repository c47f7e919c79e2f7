"""A batch is a flat dictionary, so that buffers, shards and padding treat every model alike.

Its parts are `inputs`, `targets` and `weights`. A part that is one array has just that key. One
that is a dictionary or a tuple has a key for each array: `inputs/title`, `targets/0`. The keys
alone tell how to nest the arrays again. `core.composite` makes arrays of ragged and sparse tensors.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np

Nested = Any
"""An array or a tensor, or a tuple or a dictionary of those, as Keras takes them."""

_COMPOSITE = re.compile(r"/<(ragged|sparse) [^/]*>$")


def flatten(part: str, nested: Nested) -> dict[str, Any]:
    """The entries of a batch for one part. A part that is None has none."""
    if isinstance(nested, Mapping):
        children = {_escape(str(name)): child for name, child in nested.items()}
    elif isinstance(nested, tuple | list):
        children = {str(index): child for index, child in enumerate(nested)}
    else:
        return {} if nested is None else {part: nested}
    return {
        key: leaf
        for name, child in children.items()
        for key, leaf in flatten(f"{part}/{name}", child).items()
    }


def nest(batch: Mapping[str, Any], part: str) -> Nested:
    """One part of a batch as it was given, with tuples for lists. None if the batch lacks it."""
    if part in batch:
        return batch[part]
    names = dict.fromkeys(key[len(part) + 1 :].partition("/")[0] for key in select(batch, part))
    if not names:
        return None
    if is_composite(key := f"{part}/{min(names)}") and not isinstance(batch[key], np.ndarray):
        from runner.core.composite import Form  # Late, since it imports TensorFlow.

        return Form.in_key(key).unpack(batch[key])
    if all(map(str.isdecimal, names)):
        count = max(map(int, names)) + 1
        return tuple(nest(batch, f"{part}/{index}") for index in range(count))
    return {unquote(name): nest(batch, f"{part}/{name}") for name in names}


def select(batch: Mapping[str, Any], part: str) -> dict[str, Any]:
    """The entries of one part, still flat."""
    return {key: value for key, value in batch.items() if f"{key}/".startswith(f"{part}/")}


def name_of(key: str) -> str:
    """What a user calls an entry: `title` for `inputs/title`, and `inputs` for `inputs`."""
    key = _COMPOSITE.sub("", key)
    return unquote(key.partition("/")[2] or key)


def is_composite(key: str) -> bool:
    """Whether the entry is a ragged or a sparse tensor, as bytes."""
    return bool(_COMPOSITE.search(key))


def row_count(batch: Mapping[str, Any]) -> int:
    """The number of examples in a batch of arrays."""
    return len(next(iter(select(batch, "inputs").values())))


def _escape(name: str) -> str:
    """So that a name is taken neither for a path nor for a position."""
    if name.isdecimal():
        return "".join(f"%{byte:02X}" for byte in name.encode())
    return name.replace("%", "%25").replace("/", "%2F")
