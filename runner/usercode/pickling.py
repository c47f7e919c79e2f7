"""Pickling a caller's objects for a worker, with the kinds that TensorFlow's own cannot do."""

import importlib
import io
import sys
from types import ModuleType
from typing import Any

import cloudpickle

_IGNORE_EXTERNAL_STATE = 1


def pickled(value: Any) -> bytes:
    _Pickler(stream := io.BytesIO()).dump(value)
    return stream.getvalue()


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # Such as `tf.keras`.
            return importlib.import_module, (value.__name__,)
        if tf := sys.modules.get("tensorflow"):
            if isinstance(value, tf.data.Dataset):
                return _dataset, (_graph_of(value), value.element_spec)
            if isinstance(value, tf.types.experimental.PolymorphicFunction):
                options = {
                    "input_signature": value.input_signature,
                    "jit_compile": getattr(value, "_jit_compile", None),
                    "autograph": getattr(value, "_autograph", True),
                }
                return _tf_function, (value.python_function, options)
        return super().reducer_override(value)


def _graph_of(dataset: Any) -> bytes:
    tf = sys.modules["tensorflow"]
    variant = tf.data.experimental.to_variant(dataset)
    graph: bytes = tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=_IGNORE_EXTERNAL_STATE
    ).numpy()
    if not graph or b"PyFunc" in graph:
        raise ValueError("a tf.data.Dataset runs Python functions, or holds more than 2 GB")
    return graph


def _dataset(graph: bytes, element_spec: Any) -> Any:
    tf = sys.modules["tensorflow"]
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    return tf.data.experimental.from_variant(variant, element_spec)


def _tf_function(function: Any, options: dict[str, Any]) -> Any:
    return sys.modules["tensorflow"].function(function, **options)
