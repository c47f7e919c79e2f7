"""Making a `tf.data` pipeline afresh, with new seeds, from its graph.

A second pass over a dataset repeats the draws of `tf.random`, and cannot be returned to. Calling
the user's function again under another seed would also redraw any split that it makes, and so leak
validation examples into training. The graph holds every seed, so only those are changed.
"""

import uuid
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.utils.randomness import generator

Node = Any
"""A `NodeDef`."""

_IGNORE_EXTERNAL_STATE = 1
_LARGE_BYTES = 1 << 16
# The position of the `seed` input. `seed2` follows it.
_SEED_INPUT = {
    "ShuffleDataset": 2,
    "ShuffleDatasetV3": 2,
    "ShuffleAndRepeatDatasetV2": 2,
    "RandomDataset": 0,
    "RandomDatasetV2": 0,
}
_WITH_SEED_GENERATOR = ("ShuffleDatasetV3", "ShuffleAndRepeatDatasetV2", "RandomDatasetV2")
_ADVANCE_A_SEED = ("AssignVariableOp", "RngReadAndSkip")
_UNUSED: list[tf.Tensor] = []
"""The handles of variables that wait to be destroyed."""


class DatasetGraph:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        """Raises `tf.errors.OpError` or `ValueError` if TensorFlow cannot write the graph down."""
        self._dataset = dataset  # It owns the Python functions and caches that the graph names.
        written = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        )
        graph = tf.compat.v1.GraphDef.FromString(written.numpy())
        del written
        if not graph.node:
            raise ValueError("it holds more than 2 GB of arrays")
        self.checksum = _checksum(graph)
        """Changes with the numbers that the pipeline starts from."""
        handles = _move_out_large_constants(graph)
        weakref.finalize(self, _destroy, handles).atexit = False
        # A copy, since a message never frees the parts that are cleared from it.
        self._graph = tf.compat.v1.GraphDef.FromString(graph.SerializeToString())
        top = {node.name: node for node in self._graph.node}
        # What a cache holds must be the same whichever epoch fills it.
        caches = [name for name, node in top.items() if node.op.startswith("CacheDataset")]
        self._cached = _upstream(self._graph, caches)
        fresh = [node for owner, node in _nodes(self._graph) if owner not in self._cached]
        self._seeds = seeds = _seed_states(self._graph)
        self.is_random = bool(seeds - self._cached) or any(map(_draws, fresh))
        self.runs_python = any("PyFunc" in node.op for node in fresh)
        self.copies_variables = any(
            node.name not in seeds for node in _variable_values(self._graph)
        )
        repeats = [node for node in top.values() if node.op == "RepeatDataset"]
        cut = _upstream(self._graph, [name for name, node in top.items() if "Take" in node.op])
        self.is_endless = any(
            _value(top[node.input[1]]) < 0 for node in repeats if node.name not in cut
        )

    def elements(
        self, seed: int, specs: Sequence[tf.TensorSpec], rows: int | None
    ) -> Iterator[Any]:
        """One pass, as flat tuples of tensors, in batches of `rows` if that is given."""
        graph = tf.compat.v1.GraphDef()
        graph.CopyFrom(self._graph)
        names = self._reseed(graph, seed)
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        # The dataset holds its variables by name, so they can go only when it has.
        handles = [_handle(name, tf.int64, ()) for name in names]
        dataset = tf.data.experimental.from_variant(variant, tuple(specs))
        iterator = iter(dataset.batch(rows) if rows else dataset)
        try:
            yield from iterator
        finally:
            del iterator
            _destroy(handles)

    def _reseed(self, graph: Any, seed: int) -> list[str]:
        """Equal seeds stay equal, so that an image and its mask are still flipped together."""

        def mixed(owner: str, *old: int) -> int:
            salt = 0 if owner in self._cached else seed
            words = (int(value) % 2**63 for value in old)
            return int(generator(salt, "pipeline", *words).integers(1, 2**31 - 1))

        for nodes, function in _bodies(graph):
            by_name = {node.name: node for node in nodes}
            for node in list(nodes):
                owner = function or node.name
                if "deterministic" in node.attr:
                    node.attr["deterministic"].s = b"true"
                if _draws(node) and node.op not in _SEED_INPUT:
                    old = node.attr["seed"].i, node.attr["seed2"].i
                    unseeded = () if any(old) else (zlib.crc32(node.name.encode()),)
                    node.attr["seed"].i = mixed(owner, *old, *unseeded)
                if node.op in _SEED_INPUT and _reshuffles(node):
                    position = _SEED_INPUT[node.op]
                    given = by_name.get(node.input[position].partition(":")[0])
                    first = int(_value(given)) if given and given.op == "Const" else 0
                    constant = nodes.add(name=f"{node.name}_seed", op="Const")
                    _set_value(constant, np.array(mixed(owner, first), np.int64))
                    node.input[position] = constant.name + (":output:0" if function else "")
                if node.op in _WITH_SEED_GENERATOR and not function:
                    # The original's generator counts its passes, so this one gets its own.
                    own = nodes.add(name=f"{node.name}_generator", op="DummySeedGenerator")
                    node.input[-1] = own.name
        for node in (node for node in graph.node if node.name in self._seeds):
            state = _value(node)
            new = mixed(node.name, state[0])
            # Keras keeps a seed and a counter. TensorFlow keeps a counter of two words, and a key.
            _set_value(node, np.array([new, 0] if len(state) == 2 else [0, 0, new], state.dtype))
        # Two passes that overlap must not share the state of a random layer.
        assigned = {node.input[0] for node in graph.node if node.op == "AssignVariableOp"}
        names = []
        for node in graph.node:
            if node.name in assigned:
                names.append(uuid.uuid4().hex)
                node.attr["shared_name"].s = names[-1].encode()
        return names


def _bodies(graph: Any) -> Iterator[tuple[Any, str | None]]:
    """The graph's own nodes, and then each function's with its name."""
    yield graph.node, None
    for function in graph.library.function:
        yield function.node_def, function.signature.name


def _nodes(graph: Any) -> Iterator[tuple[str, Node]]:
    """Every node, with the name of its function or else its own."""
    return ((owner or node.name, node) for nodes, owner in _bodies(graph) for node in nodes)


def _called(node: Node) -> set[str]:
    return {f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func) if f.name}


def _upstream(graph: Any, ends: Iterable[str]) -> set[str]:
    """These names of nodes and functions, and those of all that they depend on."""
    needs: dict[str, set[str]] = {}
    for nodes, function in _bodies(graph):
        for node in nodes:
            inputs = () if function else (name.lstrip("^").partition(":")[0] for name in node.input)
            needs.setdefault(function or node.name, set()).update(_called(node), inputs)
    found: set[str] = set()
    waiting = set(ends)
    while waiting:
        found |= waiting
        waiting = {name for each in waiting for name in needs.get(each, ())} - found
    return found


def _draws(node: Node) -> bool:
    """Whether it draws random numbers for anything but a shuffle of the examples."""
    is_random_op = "Random" in node.op or node.op.endswith(("Normal", "Multinomial"))
    return (is_random_op and "Stateless" not in node.op) or "seed2" in node.attr


def _reshuffles(node: Node) -> bool:
    """A shuffle that is the same in each pass is how users split their data, so it stays."""
    return "reshuffle_each_iteration" not in node.attr or node.attr["reshuffle_each_iteration"].b


def _variable_values(graph: Any) -> list[Node]:
    values = {node.input[1] for node in graph.node if node.op == "AssignVariableOp"}
    return [node for node in graph.node if node.name in values]


def _seed_states(graph: Any) -> set[str]:
    """The names of the values of each `keras.random.SeedGenerator` and `tf.random.Generator`.

    A user's variable may have the same shape, so it must also reach a step that advances a seed.
    """
    advancing = {owner for owner, node in _nodes(graph) if node.op in _ADVANCE_A_SEED}
    steps = (n for n in graph.node if _called(n) and advancing & _upstream(graph, _called(n)))
    datasets = {node.name for node in graph.node if "Dataset" in node.op}
    captured = _upstream(graph, {name for step in steps for name in step.input} - datasets)
    return {node.name for node in _variable_values(graph) if _could_be_seed(node)} & captured


def _could_be_seed(node: Node) -> bool:
    if node.op != "Const":
        return False
    tensor = node.attr["value"].tensor
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    return tf.as_dtype(tensor.dtype) == tf.int64 and shape in ([2], [3])


def _value(node: Node) -> Array:
    return np.asarray(tf.make_ndarray(node.attr["value"].tensor))


def _set_value(node: Node, value: Array) -> None:
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype


def _checksum(graph: Any) -> int:
    """Text is left out, since it is mostly paths, and the files may move."""
    sliced = {name for node in graph.node if node.op == "TensorSliceDataset" for name in node.input}
    checksum = 0
    for node in graph.node:
        if node.name in sliced and node.op == "Const":
            checksum = zlib.crc32(node.attr["value"].tensor.tensor_content, checksum)
    return checksum


def _move_out_large_constants(graph: Any) -> list[tf.Tensor]:
    """Keep arrays in variables that the graph reads, so that a new pass copies none of them."""
    handles = []
    for node in list(graph.node):
        if node.op == "Const" and node.attr["value"].tensor.ByteSize() > _LARGE_BYTES:
            dtype, name = tf.as_dtype(node.attr["dtype"].type), uuid.uuid4().hex
            if not dtype.is_numpy_compatible:
                continue
            with tf.device("CPU"):
                value = tf.io.parse_tensor(node.attr["value"].tensor.SerializeToString(), dtype)
                handles.append(_handle(name, dtype, value.shape))
                tf.raw_ops.AssignVariableOp(resource=handles[-1], value=value)
            variable = graph.node.add(name=f"{node.name}_variable", op="VarHandleOp")
            variable.attr["shared_name"].s = name.encode()
            variable.attr["dtype"].type = dtype.as_datatype_enum
            variable.attr["shape"].shape.CopyFrom(value.shape.as_proto())
            del node.attr["value"]
            node.op = "ReadVariableOp"
            node.input.append(variable.name)
    return handles


def _handle(name: str, dtype: tf.DType, shape: Any) -> tf.Tensor:
    with tf.device("CPU"):
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)


def _destroy(handles: Sequence[tf.Tensor]) -> None:
    """The garbage collector may call this in mid-trace, where an op would deadlock the graph."""
    _UNUSED.extend(handles)
    with suppress(IndexError):  # None are left.
        while tf.executing_eagerly():
            tf.raw_ops.DestroyResourceOp(resource=_UNUSED.pop(), ignore_lookup_error=True)
