"""Calling the function that was compiled for an earlier graph, if a new graph is the same.

Variables, tables and captured tensors are arguments of such a function. Each caller passes its own,
so nothing goes from one to the next. A graph whose kernels hold state themselves is never shared.
Tracing a whole graph takes longer than training a small model, so an `Outline` can stand for it.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf

from runner.nn.tensorflow_internals import Detached, definitions_of, resource_type

_MOST_FUNCTIONS, _MOST_BYTES = 64, 64 << 20


# TensorFlow calls these stateful, but all their state is in their arguments or their branches.
_WITHOUT_OWN_STATE = re.compile(
    r"While|If|Case|StatefulPartitionedCall|Assert|CheckNumerics(V2)?|PrintV2|RngReadAndSkip"
    r"|\w+VariableOp|VariableShape|Resource(Apply|SparseApply|Gather|Scatter|StridedSlice)\w*"
    r"|LookupTable\w+V2"
)
_FOR_TRACING = ("_gradient_op_type", "_user_specified_name")


class Outline(NamedTuple):
    """What tells a graph from all others, at less cost than tracing it."""

    key: str
    tensors: Sequence[tf.Tensor]
    """What the graph may capture, in an order that is the same wherever the key is."""
    lacks_numbers: bool = False
    """Whether `tensors` has only the variables, since the key decides every other value."""


class Numbers:
    """Numbers that are arguments of a graph and not its constants, so any value has one graph."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[float, tf.DType], tf.Tensor] = {}

    def capture(self, number: float, dtype: tf.DType) -> tf.Tensor:
        """It is the same tensor in an outline as in the whole graph."""
        if (number, dtype) not in self._tensors:
            with tf.init_scope():
                self._tensors[number, dtype] = tf.constant(number, dtype)
        return self._tensors[number, dtype]


class Compiled(NamedTuple):
    function: Detached
    captures: Sequence[tf.Tensor]
    pack: Callable[[list[tf.Tensor]], Any]
    """From flat outputs to what the traced function returned."""


class _Kept(NamedTuple):
    function: Detached
    size: int
    outlined: dict[str, tuple[Callable[..., Any], list[int | tf.Tensor]]]
    """By an outline's key: `Compiled.pack`, and each capture or its place among the outline's."""


_kept: dict[str, _Kept] = {}
"""By digest. The most recently used comes last."""


class _OwnStateError(Exception):
    pass


def recall(outline: Outline) -> Compiled | None:
    """The function of an earlier graph with this outline, on the outline's own tensors."""
    for digest, kept in _kept.items():
        if outline.key in kept.outlined:
            _kept[digest] = _kept.pop(digest)
            pack, places = kept.outlined[outline.key]
            captures = [outline.tensors[at] if isinstance(at, int) else at for at in places]
            return Compiled(kept.function, captures, pack)
    return None


def share(
    traced: Any, digest: str | None, outline: Outline | None, *, one_thread_per_op: bool
) -> Compiled:
    """The function of the first graph with this digest, on what `traced` has captured."""
    captures, pack = traced.captured_inputs, traced.function_type.pack_output
    if digest is None:
        return Compiled(Detached(traced, one_thread_per_op=one_thread_per_op), captures, pack)
    digest = repr((digest, one_thread_per_op))
    if not (kept := _kept.pop(digest, None)):
        size = sum(definition.ByteSize() for definition in definitions_of(traced).values())
        kept = _Kept(Detached(traced, one_thread_per_op=one_thread_per_op), size, {})
    if outline and (places := _find_places(captures, outline)) is not None:
        kept.outlined[outline.key] = pack, places
    _kept[digest] = kept
    while len(_kept) > _MOST_FUNCTIONS or sum(each.size for each in _kept.values()) > _MOST_BYTES:
        del _kept[next(iter(_kept))]
    return Compiled(kept.function, captures, pack)


def _find_places(captures: Sequence[tf.Tensor], outline: Outline) -> list[int | tf.Tensor] | None:
    """None if the graph has captured something that the outline knows nothing of."""
    known = {id(tensor): place for place, tensor in enumerate(outline.tensors)}
    others = [each for each in captures if id(each) not in known]
    if any(each.dtype == tf.resource or not outline.lacks_numbers for each in others):
        return None
    return [known.get(id(each), each) for each in captures]


def digest_of(traced: Any) -> str | None:
    """Of all that decides what a concrete function computes. None if it cannot be shared."""
    if not (definitions := definitions_of(traced)):
        return None
    try:
        graph = _hash_function(next(iter(definitions)), definitions, {})
    except _OwnStateError:
        return None
    captures = [(each.device, resource_type(each)) for each in traced.captured_inputs]
    options = tf.config.optimizer.get_jit(), tf.config.optimizer.get_experimental_options()
    return hashlib.sha256(repr((graph, captures, options)).encode()).hexdigest()


def _hash_function(name: str, definitions: Mapping[str, Any], hashes: dict[str, str]) -> str:
    """This rewrites the definition, with each function that it calls named by its own hash."""
    if name in hashes:
        return hashes[name]
    definition = definitions[name]
    for node in definition.node_def:
        if node.op in definitions:
            node.op = _hash_function(node.op, definitions, hashes)
            continue
        for called in _functions_of(node):
            called.name = _hash_function(called.name, definitions, hashes)
    _remove_names(definition)
    hashes[name] = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()
    return hashes[name]


def _functions_of(node: Any) -> Iterator[Any]:
    for attribute in _function_attributes(node.op):
        value = node.attr[attribute]
        yield from (value.func,) if value.HasField("func") else value.list.func


@cache
def _function_attributes(op: str) -> list[str]:
    definition = tf.Graph().op_def_for_type(op)
    has_state = definition.is_stateful and not _WITHOUT_OWN_STATE.fullmatch(op)
    if has_state or {"shared_name", "token"} & {attribute.name for attribute in definition.attr}:
        raise _OwnStateError
    return [attribute.name for attribute in definition.attr if "func" in attribute.type]


def _remove_names(definition: Any) -> None:
    """Only the nodes' alphabetical order stays, since TensorFlow sorts the terms of a sum by it."""
    signature = definition.signature
    nodes = sorted(node.name for node in definition.node_def)
    new = {name: f"n{rank}" for rank, name in enumerate(nodes)}
    for index, argument in enumerate(signature.input_arg):
        new[argument.name] = f"in{index}"
        argument.name = new[argument.name]

    def rename(source: str) -> str:
        name, colon, output = source.partition(":")
        return new[name] + colon + output

    for node in definition.node_def:
        node.name, sources = new[node.name], list(node.input)
        # The order of control inputs means nothing, and comes from a set.
        waits_for = sorted(f"^{new[source[1:]]}" for source in sources if source[0] == "^")
        node.input[:] = [*(rename(source) for source in sources if source[0] != "^"), *waits_for]
        node.ClearField("experimental_debug_info")
        if "_class" in node.attr:
            places = node.attr["_class"].list.s
            places[:] = sorted(new.get(each[5:].decode(), "").encode() for each in places)
    for holder in (*definition.node_def, *definition.arg_attr.values()):
        for attribute in _FOR_TRACING:
            if attribute in holder.attr:
                del holder.attr[attribute]

    results = [rename(definition.ret[argument.name]) for argument in signature.output_arg]
    effects = sorted(new[name] for name in definition.control_ret.values())
    definition.ClearField("ret")
    definition.ClearField("control_ret")
    for index, (argument, result) in enumerate(zip(signature.output_arg, results, strict=True)):
        argument.name = f"out{index}"
        definition.ret[argument.name] = result
    signature.name, signature.control_output[:] = "", effects
