"""A second TensorFlow runtime with one thread for each op, since the first one's are fixed."""

import os
from functools import cache
from typing import Any

import tensorflow as tf

from runner.nn.internals import require
from runner.utils.environment import OWN_THREAD_POOLS

_CONTEXT = "tensorflow.python.eager.context"
_WHOLE = "trialrun_whole_variable"


@cache
def can_limit_threads() -> bool:
    """Whether the second runtime would have threads of its own. Ask before the first op."""
    return os.environ.get(OWN_THREAD_POOLS) == "true"


def add_to_second_runtime(definition: Any) -> Any:
    """Return that runtime. The `FunctionDef` may use no state but the first one's variables."""
    runtime = _second_runtime()
    _assign_in_place(definition)
    runtime.add_function_def(definition)
    return runtime


@cache
def _second_runtime() -> Any:
    config = require(tf, f"{_CONTEXT}:context")().config
    config.intra_op_parallelism_threads = 1
    runtime = require(tf, f"{_CONTEXT}:Context")(config=config)
    runtime.ensure_initialized()
    return runtime


def _assign_in_place(definition: Any) -> None:
    """`AssignVariableOp` alone finds its variable by name, and would make a new one there."""
    assignments = [node for node in definition.node_def if node.op == "AssignVariableOp"]
    if not assignments:
        return
    no_slices = definition.node_def.add(name=_WHOLE, op="Const")
    no_slices.attr["dtype"].type = tf.int32.as_datatype_enum
    no_slices.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([], tf.int32))
    for node in assignments:
        dtype, (variable, *rest) = node.attr["dtype"].type, node.input
        node.op = "ResourceStridedSliceAssign"
        node.input[:] = [variable, *[f"{_WHOLE}:output:0"] * 3, *rest]
        node.ClearField("attr")
        node.attr["T"].type, node.attr["Index"].type = dtype, tf.int32.as_datatype_enum


def uses_onednn() -> bool:
    return bool(require(tf, "tensorflow.python.util._pywrap_util_port:IsMklEnabled")())
