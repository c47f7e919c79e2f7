"""What a traced step asks of a processor, read from its graph."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

STATEFUL_RANDOM_OPS = {
    *("RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"),
    *("RandomShuffle", "RandomGamma", "RandomPoissonV2", "Multinomial"),
}
_MATMULS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
_LOOPS = ("While", "StatelessWhile")
_SEQUENCES = ("TensorListFromTensor", "TensorListStack")
# TensorFlow folds these away, or they only pass a buffer on.
_FREE = {"Const", "Identity", "IdentityN", "NoOp", "Shape", "StopGradient", "ReadVariableOp"}
# With an open batch size, this loss asserts that two shapes are equal. XLA checks that itself.
_COMPARES_SHAPES = "SparseSoftmaxCrossEntropyWithLogits/assert_equal"
_OPS_IN_AN_LSTM_STEP = 30  # With its gradient.

Shape = Sequence[int]


@dataclass
class StepCost:
    """Except in `nodes`, an op counts each time that it runs. Both branches of a `cond` count."""

    nodes: int = 0
    ops: Counter[str] = field(default_factory=Counter)
    """By their type."""
    elements: Counter[str] = field(default_factory=Counter)
    """Of the ops' last outputs, by the ops' type."""
    multiplications: int = 0
    """In products of matrices, and in convolutions."""

    @property
    def convolves(self) -> bool:
        return any(op.startswith(("Conv", "DepthwiseConv")) for op in self.ops)

    @property
    def has_only_variables(self) -> bool:
        """As opposed to tables, which are the other state that a graph may be given."""
        return not any(op.startswith("LookupTable") for op in self.ops)


def measure_step(traced: Any, rows: int) -> StepCost:
    """`traced` is a loop over steps. A shape's first open size counts as `rows`, others as 1."""
    graph, cost = traced.graph.as_graph_def(add_shapes=True), StepCost()
    functions = {function.signature.name: function for function in graph.library.function}

    def shape_in(attributes: Any) -> Shape:
        shapes = attributes["_output_shapes"].list.shape
        sizes = [axis.size for axis in shapes[-1].dim] if shapes else []
        if -1 in sizes:
            sizes[sizes.index(-1)] = rows
        return list(map(abs, sizes))

    def add(name: str, times: int) -> None:
        function = functions[name]
        shapes = {node.name: shape_in(node.attr) for node in function.node_def}
        for index, argument in enumerate(function.signature.input_arg):
            shapes[argument.name] = shape_in(function.arg_attr[index].attr)

        def operands(node: Any) -> list[Shape]:
            return [shapes.get(source.partition(":")[0], []) for source in node.input]

        # A loop over time has its sequences unstacked before it, or stacked after it.
        sequences = (node for node in function.node_def if node.op in _SEQUENCES)
        length = max([1, *((shapes[n.name] or operands(n)[0] or [1])[0] for n in sequences)])
        for node in function.node_def:
            if node.op in _FREE or _COMPARES_SHAPES in node.name:
                continue
            size = math.prod(shapes[node.name])
            cost.nodes += 1
            cost.ops[node.op] += times * _count_ops(node, shapes[node.name])
            cost.elements[node.op] += times * size
            cost.multiplications += times * size * _summed_over(node, operands(node))
            for called in _called_by(node):
                add(called, times * length if node.op in _LOOPS else times)

    for node in graph.node:
        if node.op in _LOOPS:
            add(node.attr["body"].func.name, 1)
    return cost


def _called_by(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        yield from filter(None, (function.name for function in (value.func, *value.list.func)))


def _count_ops(node: Any, shape: Shape) -> int:
    """A fused LSTM still makes many small passes in each time step, which XLA would merge."""
    return _OPS_IN_AN_LSTM_STEP * shape[0] if node.op == "BlockLSTM" else 1


def _summed_over(node: Any, operands: Sequence[Shape]) -> int:
    """The multiplications for each element of a product or a convolution. 0 for any other op."""
    if node.op in ("Conv2D", "Conv3D"):  # Its two gradients take about as many each.
        return 3 * math.prod(operands[1][:-1])
    if node.op == "BlockLSTM":  # The same holds here. Each output comes from four gates.
        return 3 * 4 * operands[4][0]
    if node.op in _MATMULS and len(operands[0]) > 1:
        is_transposed = node.attr["transpose_a" if node.op == "MatMul" else "adj_x"].b
        return operands[0][-2 if is_transposed else -1]
    if node.op == "Einsum":
        given, _, result = node.attr["equation"].s.decode().partition("->")
        before, _, after = given.split(",")[0].partition("...")
        sizes = dict(zip(before, operands[0], strict=False))
        sizes |= zip(after[::-1], operands[0][::-1], strict=False)
        return math.prod(size for letter, size in sizes.items() if letter not in result)
    return 0
