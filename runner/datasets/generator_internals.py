"""Reading `Dataset.from_generator` without the checks that take longer than most generators do."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tensorflow as tf

from runner.core.source import Array
from runner.nn.internals import find

_REGISTRY = "tensorflow.python.ops.script_ops:_py_funcs"
_NEEDED = {"generator_state", "output_types", "flattened_types", "flattened_shapes"}


def speed_up_generator(node: Any) -> object:
    """Point a generator's `PyFunc` node at a faster function, which the caller must keep alive.

    Any other node stays as it is, and so does this one if TensorFlow has changed.
    """
    registry = find(_REGISTRY)
    stock = registry and node.op == "PyFunc" and registry.get(node.attr["token"].s.decode())
    if not (stock and str(stock.__module__).endswith(".from_generator_op")):
        return None
    known = inspect.getclosurevars(inspect.unwrap(stock)).nonlocals
    if not known.keys() >= _NEEDED:
        return None
    state, form = known["generator_state"], known["output_types"]
    convert, iterators = find("_convert", registry), find("_iterators", state)
    if convert is None or iterators is None:
        return None
    dtypes = [dtype.as_numpy_dtype for dtype in known["flattened_types"]]
    shapes = [None if shape.rank is None else list(shape) for shape in known["flattened_shapes"]]

    def read(key: Array) -> Any:
        elements = state.get_iterator(key)
        element = next(elements)
        with suppress(TypeError, ValueError):
            arrays = [convert(*pair) for pair in zip(_leaves(form, element), dtypes, strict=True)]
            if all(map(_fits, arrays, dtypes, shapes)):
                return arrays
        # TensorFlow takes some other forms too, and has the words for those that it does not.
        iterators[int(key)] = iter([element])
        try:
            return stock(key)
        finally:
            iterators[int(key)] = elements

    node.attr["token"].s = registry.insert(read).encode()
    return read


def _leaves(form: Any, element: Any) -> Iterator[Any]:
    if isinstance(form, tf.DType):
        yield element
    elif type(form) is type(element) is tuple:
        for parts in zip(form, element, strict=True):
            yield from _leaves(*parts)
    elif type(form) is type(element) is dict and form.keys() == element.keys():
        for name in sorted(form):
            yield from _leaves(form[name], element[name])
    else:
        raise TypeError


def _fits(array: Array, dtype: type, shape: list[int | None] | None) -> bool:
    pairs = zip(shape, array.shape, strict=True) if shape is not None else ()
    return array.dtype == dtype and all(declared in (None, size) for declared, size in pairs)
