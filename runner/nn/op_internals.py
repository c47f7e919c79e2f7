"""The private parts of TensorFlow and Keras that concern single ops and tensors in a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from runner.nn.internals import find, require

_CALLBACKS = "tensorflow.python.framework.op_callbacks"
_TAPES, _HIGHER_ORDER = "tensorflow.python.ops.gradients_util:PossibleTapeGradientTypes", 2
_MASK, _LOGITS = "_keras_mask", "_keras_logits"
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


def graphs_called_by(op: tf.Operation) -> list[Any]:
    """The bodies of a loop, the branches of a `cond`, or a nested `tf.function`."""
    functions = (f for value in op.node_def.attr.values() for f in (value.func, *value.list.func))
    return [require(tf, "_get_function", op.graph)(f.name).graph for f in functions if f.name]


def is_in_control_flow(outer: tf.Graph) -> bool:
    """Whether a loop's body or a branch is being traced, somewhere inside `outer`."""
    graph = tf.compat.v1.get_default_graph()
    return graph is not outer and bool(find("is_control_flow_graph", graph))


def may_be_differentiated_twice(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether several tapes watch any of them, as for a penalty on a gradient."""
    return bool(require(tf, _TAPES)(tensors) == _HIGHER_ORDER)


@contextmanager
def replacing_results(replace: Callable[[tf.Operation], tf.Tensor | None]) -> Iterator[None]:
    """`replace` sees each new op that has one output, and may give a tensor to use instead."""

    def callback(_type: str, _inputs: Any, _attrs: Any, outputs: Any, **_: Any) -> Any:
        if len(outputs) != 1 or not tf.is_symbolic_tensor(outputs[0]):
            return None
        other = replace(outputs[0].op)
        return None if other is None else [other]

    require(tf, f"{_CALLBACKS}:add_op_callback")(callback)
    try:
        yield
    finally:
        require(tf, f"{_CALLBACKS}:remove_op_callback")(callback)


def join_outputs(parts: Sequence[tf.Tensor], keep: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Concatenate a model's outputs, with the mask and the logits that Keras's losses look for.

    `keep` selects the rows of each.
    """
    first = parts[0]
    if tf.is_symbolic_tensor(first) and (activation := _ACTIVATIONS.get(first.op.type)):
        joined = activation(keep(tf.concat([part.op.inputs[0] for part in parts], 0)))
    else:
        joined = keep(tf.concat(parts, 0))
    for name in (_MASK, _LOGITS):
        if find(name, first) is not None:
            vars(joined)[name] = keep(tf.concat([find(name, part) for part in parts], 0))
    return joined
