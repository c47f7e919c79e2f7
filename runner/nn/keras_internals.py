"""Every use of Keras's private API. Each falls back on the public one, or raises a clear error."""

import inspect
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from runner.nn.internals import (
    find,
    make_version_error,
    overriding,
    require,
    warn_of_fallback,
)

_SLOWER = "its stock code runs instead, which is slower and rounds differently"
_KEPT_BY_COMPILE = {
    "_compile_loss": ("loss", "loss_weights"),
    "_compile_metrics": ("metrics", "weighted_metrics"),
}


def all_layers(model: keras.Layer) -> Iterator[keras.Layer]:
    """The layers inside a model or a layer, at any depth. Checkpoints depend on their order."""
    yield from require(keras, "_flatten_layers", model)(include_self=False)


def overrides(model: keras.Model, method: str) -> bool:
    """Whether the model has a version of its own of one of `keras.Model`'s methods."""
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What was passed to `compile`. Empty if the model is not compiled.

    Keras keeps an earlier call's loss, or its metrics, if a later call gives none.
    """
    if not model.compiled:
        return {}
    given = dict(require(keras, "config", require(keras, "_compile_config", model)))
    for holder, names in _KEPT_BY_COMPILE.items():
        is_left_out = all(given.get(name) is None for name in names if name != "loss_weights")
        if is_left_out and (kept := find(holder, model)):
            given |= {name: find(f"_user_{name}", kept) for name in names}
    return given


def compilation(model: keras.Model) -> object:
    """An object that each call to `compile` replaces."""
    return find("_compile_config", model)


def as_if_compiled(
    model: keras.Model, *, loss: Any, loss_weights: Any, metrics: Any, weighted_metrics: Any
) -> dict[str, Any]:
    """The attributes that `compile` would give the model, for `swapping`."""
    make_loss, make_metrics = (
        require(keras, f"keras.src.trainers.compile_utils:{name}")
        for name in ("CompileLoss", "CompileMetrics")
    )
    if not {"_compile_loss", "_compile_metrics"} <= vars(model).keys():
        raise make_version_error(keras, "_compile_loss and _compile_metrics")
    names = {"output_names": getattr(model, "output_names", None)}
    has_metrics = metrics or weighted_metrics
    return {
        "compiled": True,
        "loss": loss,
        "_compile_loss": None if loss is None else make_loss(loss, loss_weights, **names),
        "_compile_metrics": make_metrics(metrics, weighted_metrics, **names)
        if has_metrics
        else None,
    }


@contextmanager
def output_losses_over(model: keras.Model, inputs: Any) -> Iterator[None]:
    """Have this batch count in each output's mean loss by its number of examples.

    Keras goes by its static shape, and so gives every batch the same weight if that is unknown.
    """

    def update_state(update: Callable[..., None], value: Any, sample_weight: Any) -> None:
        update(value, tf.shape(tf.nest.flatten(inputs)[0])[0])

    with ExitStack() as stack:
        for metric in getattr(find("_compile_loss", model), "metrics", ()):
            stack.enter_context(overriding(metric, "update_state", update_state))
        yield


def compute_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, weights: Any, training: bool
) -> Any:
    """A subclass may have written `compute_loss` with or without `training`."""
    return require(keras, "_compute_loss", model)(x, y, y_pred, weights, training)


def with_mask_of(masked: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """`tensor`, with the Keras mask that `masked` has, if any."""
    tensor = tf.identity(tensor)
    vars(tensor)["_keras_mask"] = find("_keras_mask", masked)
    return tensor


@contextmanager
def losses_of_a_part(parts: int) -> Iterator[None]:
    """Make each Keras loss an estimate of the whole batch's, from one of its equal `parts`.

    Keras would divide some losses by the number of replicas, and not those written by hand.
    """
    module = require(keras, "keras.src.losses:loss")

    def reduce(stock: Any, values: Any, weights: Any = None, reduction: Any = "mean") -> Any:
        reduced = stock(values, weights, reduction)
        return reduced * parts if reduction == "sum" else reduced

    with ExitStack() as stack:
        if parts > 1:
            for name, function in {
                "scale_loss_for_distribution": lambda stock, value: value,
                "unscale_loss_for_distribution": lambda stock, value: value,
                "reduce_values": reduce,
            }.items():
                require(keras, name, module)
                stack.enter_context(overriding(module, name, function))
        yield


def given_learning_rate(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function, of which `learning_rate` is only the current value."""
    return require(keras, "_learning_rate", optimizer)


def scaling_rate(optimizer: keras.Optimizer, factor: tf.Tensor) -> AbstractContextManager[None]:
    """Multiply the rate for a while, whether it is a variable, a schedule or a function."""
    require(keras, name := "_get_current_learning_rate", optimizer)
    return overriding(optimizer, name, lambda stock: tf.cast(stock(), factor.dtype) * factor)


def optimizer_map(optimizer: keras.optimizers.MultiOptimizer) -> Any:
    """The function from a variable to its inner optimizer."""
    return require(keras, "_optimizer_map", optimizer)


def moving_averages(optimizer: keras.Optimizer) -> dict[int, keras.Variable]:
    """Under `use_ema`, each variable's average, by the variable's id."""
    if not (optimizer.use_ema and optimizer.built):
        return {}
    names = "_trainable_variables", "_model_variables_moving_average"
    pairs = zip(*(require(keras, name, optimizer) for name in names), strict=True)
    return {id(variable): average for variable, average in pairs if average is not None}


def unbuild(optimizer: keras.Optimizer) -> None:
    """Drop what `build` made, so that the optimizer can be built for other variables."""
    kept = require(keras, "_iterations", optimizer), given_learning_rate(optimizer)
    for variable in list(require(keras, "_variables", optimizer)):
        if not any(variable is other for other in kept):
            require(keras, "_untrack_variable", optimizer)(variable)
    require(keras, "_trainable_variables_indices", optimizer).clear()
    optimizer.built = False


def last_profiled_step(board: keras.callbacks.TensorBoard) -> int:
    """The end of its `profile_batch`, or 0."""
    return int(require(keras, "_stop_batch", board))


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's variables without those of its inner layers, in the order that Keras saves them."""
    names = "_trainable_variables", "_non_trainable_variables"
    return [variable for name in names for variable in require(keras, name, layer)]


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The random state of the model's layers, then the global one of `keras.random`."""
    shared = require(keras, "keras.src.random.seed_generator:global_seed_generator")().state
    return [*(variable for variable in model.variables if variable.name == shared.name), shared]


def graph_calls(model: keras.Model) -> Iterator[tuple[keras.Operation, Any, Any]]:
    """Each operation of a functional model with its input and output tensors, in running order."""
    fields = "is_input", "operation", "input_tensors", "output_tensors"
    for _, nodes in sorted(require(keras, "_nodes_by_depth", model).items(), reverse=True):
        for node in nodes:
            is_input, operation, inputs, outputs = (require(keras, name, node) for name in fields)
            if not is_input:
                yield operation, inputs, outputs


def is_called_once(layer: keras.Layer) -> bool:
    """Whether the layer is known to have just one place in a graph."""
    return len(find("_inbound_nodes", layer) or ()) == 1


def operation_classes(*names: str) -> tuple[type, ...]:
    """The classes behind `x + y` and `keras.ops`, less any that have moved."""
    return tuple(filter(None, (find(f"keras.src.ops.{name}") for name in names)))


def cached_logits(outputs: tf.Tensor) -> tf.Tensor | None:
    """The input of the softmax or sigmoid that made `outputs`, which Keras keeps beside them."""
    if (logits := find("_keras_logits", outputs)) is None and not _caches_logits():
        warn_of_fallback(keras, "_keras_logits", "the loss uses probabilities, which can saturate")
    return logits


@cache
def _caches_logits() -> bool:
    with tf.Graph().as_default():
        return find("_keras_logits", keras.activations.sigmoid(tf.zeros([1]))) is not None


def slots_of(optimizer: keras.Optimizer, variable: Any, *names: str) -> list[Any]:
    """What an optimizer keeps for a variable under these names. Empty if they cannot be found."""
    index_of, *slots = (find(f"_{name}", optimizer) for name in ("get_variable_index", *names))
    if not (index_of and all(slots)):
        warn_of_fallback(keras, f"{type(optimizer).__name__}'s slots", _SLOWER)
        return []
    return [slot[index_of(variable)] for slot in slots]


def speeding_up(
    owner: object, method: str, function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Override a method with a faster equivalent, if Keras still has that method."""
    if find(method, owner):
        return overriding(owner, method, function)
    warn_of_fallback(keras, f"{type(owner).__name__}.{method}", _SLOWER)
    return nullcontext()


def wrapping_rnn_loop(
    layer: keras.Layer, function: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Override an RNN's loop over time. If Keras bypassed it, state would be lost silently."""
    is_used = "inner_loop" in inspect.unwrap(keras.layers.RNN.call).__code__.co_names
    if not (is_used and find("inner_loop", layer)):
        raise make_version_error(keras, "RNN.inner_loop")
    return overriding(layer, "inner_loop", function)


def remembering_what_to_save() -> AbstractContextManager[None]:
    """Which attributes to skip takes Keras half of a small save to find, after each new session."""
    module, name = find("keras.src.saving:saving_lib"), "get_attr_skipset"
    if not (module and find(name, module)):
        return nullcontext()
    return overriding(module, name, _call_once)


@cache
def _call_once(function: Callable[[str], set[str]], kind: str) -> set[str]:
    return function(kind)


def load_assets(model: keras.Model, file: Path) -> None:
    """Give layers that are not Keras's the files that they saved, such as a tokenizer's words."""
    layers = (layer for layer in all_layers(model) if hasattr(layer, "load_assets"))
    if all(type(layer).__module__.startswith("keras.") for layer in layers):
        return
    saving = require(keras, "keras.src.saving:saving_lib")
    with zipfile.ZipFile(file) as archive:
        store = require(keras, "DiskIOStore", saving)("assets", archive=archive, mode="r")
        try:
            require(keras, "_load_state", saving)(model, None, store, "", visited_saveables=set())
        finally:
            store.close()


def holders_of_numbers(owner: object) -> list[dict[str, Any]]:
    """Where an object keeps its arguments. A loss has a second copy, for its function."""
    return [vars(owner), *filter(None, [find("_fn_kwargs", owner)])]
