"""Letting a parallel `map` that draws random numbers stay parallel, and still repeat itself.

The draws of `tf.random` follow the order of the calls, so under determinism TensorFlow maps one
element at a time. Here each element is given a seed, from which its draws follow in any order.
"""

from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

Node = Any
"""A `NodeDef`."""

_STATELESS = {
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "RandomStandardNormal": "StatelessRandomNormal",
    "TruncatedNormal": "StatelessTruncatedNormal",
}
_INT64 = tf.int64.as_datatype_enum
_SEED = "trialrun_element_seed"


def seed_each_element(
    graph: Any, spared: Collection[str], is_unseeded: Callable[[Node], bool]
) -> None:
    """Change the parallel maps in a dataset's `GraphDef`, except those whose names are `spared`."""
    if any(node.op == "GlobalShuffleDataset" for node in graph.node):
        return  # It looks elements up by their index, which a stream of seeds does not allow.
    functions = {function.signature.name: function for function in graph.library.function}
    for node in list(graph.node):
        if node.op != "ParallelMapDatasetV2" or node.name in spared:
            continue
        called = node.attr["f"].func
        original = functions[called.name]
        if draws := {n.name for n in original.node_def if n.op in _STATELESS and is_unseeded(n)}:
            function = graph.library.function.add()
            function.CopyFrom(original)  # Another map may call the original too.
            function.signature.name = called.name = f"{called.name}_{len(graph.node)}"
            arguments = function.signature.input_arg
            parts = arguments[: len(arguments) - len(node.attr["Targuments"].list.type)]
            _zip_with_seeds(graph, node, [part.type for part in parts])
            _take_seed(function, len(parts))
            for number, draw in enumerate(list(function.node_def)):
                if draw.name in draws:
                    _make_stateless(function.node_def, draw, number)


def add_constant(nodes: Any, name: str, value: Any) -> str:
    node = nodes.add(name=name, op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
    node.attr["dtype"].type = _INT64
    return name


def _zip_with_seeds(graph: Any, node: Node, types: list[int]) -> None:
    """The seeds differ in each turn of a later `repeat`, as the draws did."""

    def add_dataset(name: str, op: str, inputs: list[str], types: list[int]) -> Node:
        dataset = graph.node.add(name=f"{node.name}_{name}", op=op, input=inputs)
        dataset.attr["output_types"].list.type.extend(types)
        for _ in types:
            dataset.attr["output_shapes"].list.shape.add(unknown_rank=True)
        return dataset

    unset = add_constant(graph.node, f"{node.name}_unset", 0)  # Each pass is given its own.
    seeds = add_dataset("seeds", "RandomDatasetV2", [unset] * 3, [_INT64])
    seeds.attr["rerandomize_each_iteration"].b = True
    zipped = add_dataset("seeded", "ZipDataset", [node.input[0], seeds.name], [*types, _INT64])
    zipped.attr["N"].i = 2
    node.input[0] = zipped.name


def _take_seed(function: Any, position: int) -> None:
    arguments = function.signature.input_arg
    arguments.insert(position, function.signature.ArgDef(name=_SEED, type=_INT64))
    # These are only hints, and go by the arguments' positions.
    function.ClearField("arg_attr")
    function.ClearField("resource_arg_unique_id")
    if "_input_shapes" in function.attr:
        del function.attr["_input_shapes"]


def _make_stateless(nodes: Any, draw: Node, number: int) -> None:
    own = add_constant(nodes, f"{draw.name}_number", number)
    seed = nodes.add(name=f"{draw.name}_seed", op="Pack", input=[_SEED, f"{own}:output:0"])
    seed.attr["N"].i, seed.attr["T"].type = 2, _INT64
    draw.op = _STATELESS[draw.op]
    draw.input.insert(1, f"{seed.name}:output:0")
    draw.attr["Tseed"].type = _INT64
    if "Tout" in draw.attr:
        draw.attr["dtype"].type = draw.attr["Tout"].type
    for name in {"seed", "seed2", "Tout"} & set(draw.attr):
        del draw.attr[name]
