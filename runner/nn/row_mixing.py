"""Reading from a graph whether each row of a batch is computed without the others.

The graph must be traced with an open batch size, and no other open size. A tensor's open axis is
then that of its rows. Any op that is not known to keep them apart counts as mixing them.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from runner.nn.internals import overriding
from runner.nn.op_internals import graphs_called_by

# If one of these mixed rows, its output would have no open axis, or two.
_SHOWN_BY_SHAPE = """
    Abs Add AddN AddV2 All Any ArgMax ArgMin Atan Atan2 BatchMatMulV2 BatchMatMulV3 BiasAdd Cast
    Ceil ClipByValue Cos DivNoNan Elu EnsureShape Equal Erf Erfc Exp ExpandDims Expm1 Floor FloorDiv
    FloorMod Greater GreaterEqual Identity IsNan LeakyRelu Less LessEqual Log Log1p
    LogicalAnd LogicalNot LogicalOr MatMul Max Maximum Mean Min Minimum Mul Neg NotEqual OneHot
    OnesLike Pack Pow Prod RealDiv Reciprocal Relu Relu6 ResourceGather Round Rsqrt Select SelectV2
    Selu Sigmoid Sign Sin Softplus Softsign Sqrt Square SquaredDifference Squeeze StopGradient Sub
    Sum Tan Tanh Transpose Unpack ZerosLike
""".split()  # noqa: SIM905
_ON_EACH_IMAGE = """
    AvgPool AvgPool3D Conv Conv2D Conv2DBackpropInput Conv3D DepthToSpace DepthwiseConv2dNative
    ExtractImagePatches ImageProjectiveTransformV3 MaxPool MaxPool3D ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor SpaceToDepth
""".split()  # noqa: SIM905
_AXIS_ARGUMENTS = {"ConcatV2": -1, "Cumsum": 1, "ReverseV2": 1, "Split": 0, "SplitV": 2}
_MAKE_ROWS = ("Fill", "BroadcastTo", "StatelessRandomUniformV2", "StatelessRandomNormalV2")
_SHAPE_ARGUMENTS = {
    **dict.fromkeys((*_MAKE_ROWS, "Conv2DBackpropInput"), 0),
    **dict.fromkeys(("BroadcastTo", "Reshape", "Tile"), 1),
}
_IN_A_LOOP_OVER_TIME = ("TensorListGetItem", "TensorListSetItem", "TensorListStack")
_ONLY_READ = ("ReadVariableOp", "ResourceGather", "VariableShape", "Identity")


class _MixingError(Exception):
    pass


def keeps_rows_apart(ops: Sequence[tf.Operation], results: Iterable[tf.Tensor]) -> bool:
    """Whether these ops, run on parts of a batch, give the parts of their `results`."""
    try:
        _check(ops, set())
        return all(_row_axis(result) == 0 for result in results)
    except _MixingError:
        return False


@contextmanager
def with_plain_ops() -> Iterator[None]:
    """Trace under this. `tensordot` would lose the other axes' sizes, and `silu` its gradient."""

    def tensordot(stock: Callable[..., Any], a: Any, b: Any, axes: Any, **options: Any) -> Any:
        is_product = axes in (1, [[-1], [0]]) and len(b.shape) == 2 and len(a.shape) > 2
        return tf.matmul(a, b) if is_product else stock(a, b, axes, **options)

    def silu(_: Callable[..., Any], features: Any, beta: float = 1.0) -> Any:
        return features * tf.sigmoid(beta * features)

    with (
        overriding(tf, "tensordot", tensordot),
        overriding(tf.nn, "silu", silu),
        overriding(tf.nn, "swish", silu),
    ):
        yield


def _check(ops: Sequence[tf.Operation], counts: set[Any]) -> None:
    """`counts` are the tensors that follow from the number of rows. They may only give shapes."""
    for op in ops:
        if op.type == "Placeholder":
            continue
        if called := graphs_called_by(op):
            for graph in called:
                pairs = zip(op.inputs[::-1], graph.inputs[::-1], strict=False)
                passed = {inner.ref() for outer, inner in pairs if outer.ref() in counts}
                _check(graph.get_operations(), passed)
                if any(result.ref() in passed for result in graph.outputs):
                    raise _MixingError
            continue
        takes_rows, gives_rows = (any(map(_has_rows, side)) for side in (op.inputs, op.outputs))
        counted = {index for index, tensor in enumerate(op.inputs) if tensor.ref() in counts}
        is_value = counted - {_SHAPE_ARGUMENTS.get(op.type)}
        if (is_value and (takes_rows or gives_rows)) or _is_for_whole_batch(op):
            raise _MixingError
        if op.type in ("Shape", "Size") or (counted and not (takes_rows or gives_rows)):
            unknown = [tensor for tensor in op.outputs if not _is_known(tensor)]
            if not all(tensor.dtype.is_integer for tensor in unknown):
                raise _MixingError
            counts.update(tensor.ref() for tensor in unknown)
        elif (takes_rows or gives_rows) and not _is_row_wise(op):
            raise _MixingError


def _is_for_whole_batch(op: tf.Operation) -> bool:
    """A gradient that this graph does not show, or a draw or an update that shards would repeat."""
    if "_gradient_op_type" in op.node_def.attr:
        return True
    if "seed" in op.node_def.attr or re.match("Stateless(?!RandomGet)", op.type):
        return not _has_rows(op.outputs[0])
    return op.type not in _ONLY_READ and any(each.dtype == tf.resource for each in op.inputs)


def _is_known(sizes: tf.Tensor) -> bool:
    """Whether a shape, or what is made from one, is the same for any number of rows."""
    op = sizes.op
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape" and sizes.shape.rank == 0:
        return op.inputs[0].op.inputs[0].shape[_value(op, 1).item()] is not None
    return tf.get_static_value(sizes) is not None


def _has_rows(tensor: tf.Tensor) -> bool:
    return _row_axis(tensor) is not None


def _row_axis(tensor: tf.Tensor) -> int | None:
    if tensor.dtype in (tf.resource, tf.variant):
        return None
    if tensor.shape.rank is None or list(tensor.shape).count(None) > 1:
        raise _MixingError
    return next((axis for axis, size in enumerate(tensor.shape) if size is None), None)


def _is_row_wise(op: tf.Operation) -> bool:
    given = [tensor for tensor in op.inputs if _has_rows(tensor)]
    if op.type in _IN_A_LOOP_OVER_TIME:
        return True
    if op.type == "TensorListFromTensor":
        return _row_axis(given[0]) != 0
    if not all(map(_has_rows, op.outputs)):
        return False
    if not given:
        return op.type in (*_MAKE_ROWS, "Tile")
    axis = _row_axis(given[0])
    assert axis is not None
    if op.type in _ON_EACH_IMAGE:
        return all(_row_axis(tensor) == 0 for tensor in (*given, *op.outputs))
    if op.type in _AXIS_ARGUMENTS:
        return axis not in _value(op, _AXIS_ARGUMENTS[op.type]) % given[0].shape.rank
    if rule := _RULES.get(op.type):
        return bool(rule(op, axis))
    return op.type in _SHOWN_BY_SHAPE


def _value(op: tf.Operation, argument: int) -> Any:
    if (value := tf.get_static_value(op.inputs[argument], partial=True)) is None:
        raise _MixingError
    return np.atleast_1d(value)


def _reshapes_each_row(op: tf.Operation, axis: int) -> bool:
    old, new = op.inputs[0], op.outputs[0]
    return bool(math.prod(old.shape[:axis]) == math.prod(new.shape[: _row_axis(new)]))


def _gathers_in_each_row(op: tf.Operation, axis: int) -> bool:
    values, indices = op.inputs[:2]
    if not _has_rows(values):
        return True
    is_along_rows = axis in _value(op, 2) % values.shape.rank
    return not is_along_rows and (not _has_rows(indices) or op.get_attr("batch_dims") > axis)


def _slices_each_row(op: tf.Operation, axis: int) -> bool:
    def is_set(mask: str, index: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> index & 1)

    strides = _value(op, 3)
    slices = [index for index in range(len(strides)) if not is_set("new_axis", index)]
    are_whole = []
    for index in slices:
        if is_set("ellipsis", index):
            are_whole += [True] * (op.inputs[0].shape.rank - len(slices) + 1)
        else:
            are_whole.append(is_set("begin", index) & is_set("end", index) & (strides[index] == 1))
    return all(are_whole[axis : axis + 1])


def _multiplies_row_by_row(op: tf.Operation, _: int) -> bool:
    terms = op.get_attr("equation").decode().partition("->")[0].split(",")
    pairs = [pair for pair in zip(terms, op.inputs, strict=True) if _has_rows(pair[1])]
    firsts = {(term[0], _row_axis(tensor)) for term, tensor in pairs}
    return len(pairs) == 1 or firsts == {(pairs[0][0][0], 0)}


_RULES: dict[str, Callable[[tf.Operation, int], Any]] = {
    "BroadcastTo": lambda op, axis: True,
    "Einsum": _multiplies_row_by_row,
    "GatherV2": _gathers_in_each_row,
    "Reshape": _reshapes_each_row,
    "StridedSlice": _slices_each_row,
    "Tile": lambda op, axis: _value(op, 1)[axis] == 1,
    **dict.fromkeys(("Pad", "PadV2", "MirrorPad"), lambda op, axis: not _value(op, 1)[axis].any()),
    **dict.fromkeys(("Softmax", "LogSoftmax"), lambda op, axis: op.inputs[0].shape[-1] is not None),
}
