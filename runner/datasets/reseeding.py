"""Making each pass over a `tf.data` pipeline repeatable, by giving its graph seeds.

A pass over a dataset cannot be returned to, and a resume needs that. So each pass is made from the
dataset's graph, with seeds that follow from the pass's number. Only what plain iteration would draw
afresh gets them. All that it keeps fixed is left alone, since that is how people split their data.
"""

import os
import uuid
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.core.source import Array
from runner.datasets.generator_internals import speed_up_generator
from runner.datasets.stateless_maps import Node, add_constant, seed_each_element
from runner.nn.tensorflow_internals import watching_op_seeds
from runner.usercode.framework_internals import IMPORT_SEED
from runner.utils.machine import available_cores
from runner.utils.randomness import generator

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
_SELECTING = ("Take", "Skip", "Filter", "Shard")
# How far their input was read ahead is left to chance, and so would be its next shuffle.
_STOPPING_EARLY = ("Take", "Zip", "DirectedInterleave")
# Parts of the names of the ops that read from outside the graph. `IO>` is for TensorFlow I/O.
_READING = ("File", "Record", "TextLine", "CSV", "Load", "Sql", "DataService", "Timestamp", "IO>")
_MAY_BE_PARALLEL = ("Map", "Parallel", "LegacyParallel")
_ADVANCE_A_SEED = ("AssignVariableOp", "RngReadAndSkip")
_UNUSED: list[tf.Tensor] = []
"""The handles of variables that wait to be destroyed."""


class _OurSeed(int):
    """Tells our global seed from an equal one that the user's code sets."""


class OpSeeds:
    """Which random ops of a user's pipeline have seeds only because trialrun set a global one.

    With any seed, an op repeats its draws in each pass. That must happen only if the user asks.
    """

    def __init__(self) -> None:
        self._ours: set[tuple[int, int]] = set()
        self._users: set[tuple[int, int]] = set()

    @contextmanager
    def seeding(self, seed: int, *, is_users: bool) -> Iterator[None]:
        """Seed every generator, for the function that makes the pipeline.

        `is_users` says that it takes the place of a global seed that the user's code had set.
        """
        keras.utils.set_random_seed(seed if is_users else _OurSeed(seed))
        with watching_op_seeds(self._note):
            yield

    def _note(self, seeds: Any, op_seed: int | None) -> None:
        is_ours = op_seed is None and isinstance(tf.compat.v1.get_default_graph().seed, _OurSeed)
        if all(isinstance(seed, int) for seed in seeds):
            (self._ours if is_ours else self._users).add(tuple(seeds))

    def is_unseeded(self, seeds: tuple[int, int] | None) -> bool:
        if seeds and seeds[0] == IMPORT_SEED:
            return True
        return seeds == (0, 0) or (seeds in self._ours and seeds not in self._users)

    @property
    def are_all_ours(self) -> bool:
        return bool(self._ours) and not self._users


class DatasetGraph:
    def __init__(self, dataset: tf.data.Dataset, op_seeds: OpSeeds) -> None:
        """Raises `tf.errors.OpError` or `ValueError` if TensorFlow cannot write the graph down."""
        self._op_seeds = op_seeds
        self._dataset = dataset  # It owns the Python functions and caches that the graph names.
        written = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        )
        graph = tf.compat.v1.GraphDef.FromString(written.numpy())
        del written
        if not graph.node:
            raise ValueError("it holds more than 2 GB of arrays")
        self.reads_files = any(node.op == "ReadFile" for _, node in _nodes(graph))
        self.checksum = _checksum(graph, is_listing=self.reads_files)
        """Changes with the values that the pipeline starts from."""
        handles = _move_out_large_constants(graph)
        weakref.finalize(self, _destroy, handles).atexit = False
        # A copy, since a message never frees the parts that are cleared from it.
        self._graph = tf.compat.v1.GraphDef.FromString(graph.SerializeToString())
        self._readers = [*filter(None, (speed_up_generator(n) for _, n in _nodes(self._graph)))]
        top = {node.name: node for node in self._graph.node}
        repeats = [node for node in top.values() if node.op == "RepeatDataset"]
        cut = _upstream(self._graph, [name for name, node in top.items() if "Take" in node.op])
        self.is_endless = any(
            _value(top[node.input[1]]) < 0 for node in repeats if node.name not in cut
        )
        self.repeats = any(_value(top[node.input[1]]) > 1 for node in repeats)
        self.selects = any(word in node.op for node in top.values() for word in _SELECTING)
        caches = [name for name, node in top.items() if node.op.startswith("CacheDataset")]
        self.has_cache = bool(caches)
        # No pass fills an endless pipeline's cache beforehand, so every seed must fill it alike.
        self._cached = _upstream(self._graph, caches) if self.is_endless else set()
        self._seeds = _seed_states(self._graph)
        self.reads_variables = any(
            node.name not in self._seeds for node in _variable_values(self._graph)
        )
        self.has_hidden_seeds = any(
            node.op == "RandomDataset" and _seeds_of(node, top) == (0, 0) for node in top.values()
        )
        """An unseeded `Dataset.random` is the same in each pass, by seeds that no graph shows."""
        filled = _upstream(self._graph, [name for name in caches if name not in cut])
        each_pass = [node for owner, node in _nodes(self._graph) if owner not in filled]
        self.runs_python = any("PyFunc" in node.op for node in each_pass)
        self.reads_outside = any(word in node.op for node in each_pass for word in _READING)
        self.shuffles = any(
            node.op in _SEED_INPUT and (owner not in top or _rerandomizes(node))
            for owner, node in _nodes(self._graph)
            if owner not in filled
        )
        self.is_random = bool(self._seeds - filled) or any(map(self._draws_afresh, each_pass))
        """Whether it draws anything afresh besides the order of its elements."""
        stops_early = any(word in node.op for node in top.values() for word in _STOPPING_EARLY)
        seed_each_element(self._graph, _upstream(self._graph, caches), self._draws_afresh)
        has_op_seeds = any(
            "seed2" in node.attr or (node.op in _SEED_INPUT and function)
            for nodes, function in _bodies(self._graph)
            for node in nodes
        )
        self.can_be_repeated = not (self._seeds or has_op_seeds or stops_early)
        """Whether `repeat` gives what new passes do. An op with a seed would not start again."""
        self._options = tf.data.Options()
        # The end of a pass may wait seconds for tf.data's tuner to wake. It is needed only to make
        # a plain `map` parallel, since `AUTOTUNE` can as well stand for a call on each core.
        ops = {node.op for _, node in _nodes(self._graph)}
        if "MapDataset" not in ops:
            self._options.autotune.enabled = False
            self._options.autotune.initial_parallelism = available_cores()
        if self.runs_python and not any(op.startswith(_MAY_BE_PARALLEL) for op in ops):
            self._options.threading.private_threadpool_size = 1  # Or it waits behind the step.

    def _draws_afresh(self, node: Node) -> bool:
        if node.op in _SEED_INPUT:
            return node.op.startswith("Random") and _rerandomizes(node)
        return "seed2" in node.attr and self._op_seeds.is_unseeded(_seeds_of(node, {}))

    def elements(
        self, seed: int, specs: Sequence[tf.TensorSpec], rows: int | None, passes: int = 1
    ) -> Iterator[Any]:
        """Flat tuples of tensors, in batches of `rows` if that is given."""
        dataset, handles = self._make_pass(seed, tuple(specs))
        dataset = dataset.batch(rows) if rows else dataset
        dataset = dataset.repeat(passes) if passes > 1 else dataset
        try:
            yield from _iterate(dataset.with_options(self._options))
        finally:
            _destroy(handles)

    def iterator(self, seed: int) -> Any:
        """One pass, as the dataset's own iterator would give it."""
        dataset, handles = self._make_pass(seed, self._dataset.element_spec)
        iterator = iter(dataset)
        weakref.finalize(iterator, _destroy, handles).atexit = False
        iterator.graph = self  # It owns the large constants.
        return iterator

    def _make_pass(self, seed: int, spec: Any) -> tuple[tf.data.Dataset, list[tf.Tensor]]:
        graph = tf.compat.v1.GraphDef()
        graph.CopyFrom(self._graph)
        names = self._reseed(graph, seed)
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        # The dataset holds its variables by name, so they can go only when it has.
        handles = [_handle(name, tf.int64, ()) for name in names]
        return tf.data.experimental.from_variant(variant, spec), handles

    def _reseed(self, graph: Any, seed: int) -> list[str]:
        """Equal seeds stay equal, so that an image and its mask are still flipped together."""

        def new_seed(owner: str, *old: int) -> int:
            salt = 0 if owner in self._cached else seed
            words = (int(value) % 2**63 for value in old)
            return int(generator(salt, "pipeline", *words).integers(1, 2**31 - 1))

        for place, (nodes, function) in enumerate(_bodies(graph)):
            by_name = {node.name: node for node in nodes}
            for index, node in enumerate(list(nodes)):
                if "deterministic" in node.attr:
                    node.attr["deterministic"].s = b"true"
                if not (node.op in _SEED_INPUT or "seed2" in node.attr):
                    continue
                old, owner = _seeds_of(node, by_name), function or node.name
                if function and self._op_seeds.is_unseeded(old):
                    _seed_in_function(nodes, node, new_seed(owner, place, index))
                elif not function and _rerandomizes(node):
                    key = old if old and any(old) else (place, index, 0)
                    _seed_dataset(nodes, node, new_seed(owner, *key))
        # By their order and not their values, which are random for a layer made without a seed.
        ranks: dict[int, int] = {}
        for node in graph.node:
            if node.name in self._seeds:
                state = _value(node)
                new = new_seed(node.name, ranks.setdefault(int(state[0]), len(ranks)))
                # Keras keeps a seed and a counter. TensorFlow keeps two counters and a key.
                _set_value(node, np.array([new, 0] if len(state) == 2 else [0, 0, new], np.int64))
        # Two passes that overlap must not share the state of a random layer.
        assigned = {node.input[0] for node in graph.node if node.op == "AssignVariableOp"}
        names = []
        for node in graph.node:
            if node.name in assigned:
                names.append(uuid.uuid4().hex)
                node.attr["shared_name"].s = names[-1].encode()
        return names


def _iterate(dataset: tf.data.Dataset) -> Iterator[Sequence[Any]]:
    """Plain tensors need none of the work that Python's iterator does on each element."""
    specs = dataset.element_spec
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        yield from dataset
        return
    form = {"output_types": [spec.dtype for spec in specs], "output_shapes": [None] * len(specs)}
    with tf.device("CPU"):
        iterator = tf.raw_ops.AnonymousIteratorV3(**form)
        tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(dataset), iterator=iterator)
    with suppress(tf.errors.OutOfRangeError):
        while True:
            yield tf.raw_ops.IteratorGetNext(iterator=iterator, **form)


def _bodies(graph: Any) -> Iterator[tuple[Any, str | None]]:
    """The graph's own nodes, and then each function's with its name, in the order of their use."""
    functions = {function.signature.name: function.node_def for function in graph.library.function}
    bodies: list[tuple[Any, str | None]] = [(graph.node, None)]
    for nodes, owner in bodies:
        yield nodes, owner
        for name in (name for node in nodes for name in (node.op, *_called(node))):
            if name in functions:
                bodies.append((functions.pop(name), name))


def _nodes(graph: Any) -> Iterator[tuple[str, Node]]:
    """Every node, with the name of its function or else its own."""
    return ((owner or node.name, node) for nodes, owner in _bodies(graph) for node in nodes)


def _called(node: Node) -> list[str]:
    attributes = (node.attr[name] for name in sorted(node.attr))
    return [f.name for attr in attributes for f in (attr.func, *attr.list.func) if f.name]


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


def _rerandomizes(node: Node) -> bool:
    """Whether a dataset of shuffled or random elements differs in each pass."""
    for name in ("reshuffle_each_iteration", "rerandomize_each_iteration"):
        if name in node.attr:
            return bool(node.attr[name].b)
    return str(node.op).startswith("Shuffle")


def _seeds_of(node: Node, by_name: dict[str, Node]) -> tuple[int, int] | None:
    """None if they are computed while the pipeline runs."""
    if node.op not in _SEED_INPUT:
        return node.attr["seed"].i, node.attr["seed2"].i
    position = _SEED_INPUT[node.op]
    first, second = (by_name.get(name.partition(":")[0]) for name in node.input[position:][:2])
    if second and second.op == "SelectV2":  # It only keeps the two from both being 0.
        second = by_name.get(second.input[2].partition(":")[0])
    if first and second and first.op == second.op == "Const":
        return int(_value(first)), int(_value(second))
    return None


def _seed_dataset(nodes: Any, node: Node, seed: int) -> None:
    node.input[_SEED_INPUT[node.op]] = add_constant(nodes, f"{node.name}_seed", seed)
    node.input[_SEED_INPUT[node.op] + 1] = add_constant(nodes, f"{node.name}_seed2", 0)
    if node.op != "ShuffleDataset":
        # The original's generator counts its passes, so this one gets its own.
        node.input[-1] = nodes.add(name=f"{node.name}_generator", op="DummySeedGenerator").name


def _seed_in_function(nodes: Any, node: Node, seed: int) -> None:
    if node.op in _SEED_INPUT:  # Each call makes another dataset, which draws a seed of its own.
        dataset, node = node, nodes.add(name=f"{node.name}_seed", op="RandomUniformInt")
        inputs = {"shape": np.zeros(0, np.int64), "min": 1, "max": 2**31 - 1}
        for name, value in inputs.items():
            node.input.append(add_constant(nodes, f"{node.name}_{name}", value) + ":output:0")
        node.attr["T"].type = node.attr["Tout"].type = tf.int64.as_datatype_enum
        dataset.input[_SEED_INPUT[dataset.op]] = f"{node.name}:output:0"
    node.attr["seed"].i = seed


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


def _checksum(graph: Any, *, is_listing: bool) -> int:
    """A list of files counts by their names alone, since they may move or be listed at random."""
    sliced = {name for node in graph.node if node.op == "TensorSliceDataset" for name in node.input}
    checksum = 0
    for node in graph.node:
        if node.name in sliced and node.op == "Const":
            tensor = node.attr["value"].tensor
            parts = list(map(os.path.basename, tensor.string_val)) or [tensor.tensor_content]
            if is_listing:
                parts = sorted(parts) if tensor.string_val else []
            checksum = zlib.crc32(b"\0".join(parts), checksum)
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
