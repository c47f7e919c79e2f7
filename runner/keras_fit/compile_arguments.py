"""The loss and metrics of a Keras-style task: from the settings, from `compile`, or by default."""

from dataclasses import dataclass
from typing import Any

import keras

from runner.core.batch import name_of, nest, select
from runner.core.spec import Field, Spec
from runner.errors import ConfigError, did_you_mean, raise_all
from runner.nn.keras_internals import overrides
from runner.nn.probing import Probe
from runner.tasks.keras_parts import make_named_loss, require_class


def batch_fields(spec: Spec) -> dict[str, Field]:
    """Each array of a batch, also for a source that declares only its input."""
    if spec.fields:
        return dict(spec.fields)
    is_numbered = spec.target in ("class", "pixels")
    shape = spec.target_shape if is_numbered else spec.output_shape
    return spec.input_fields | {"targets": Field(shape, "int32" if is_numbered else "float32")}


@dataclass(frozen=True)
class Outputs:
    """A model's outputs, by the names that `compile` knows them by."""

    model: keras.Model
    probe: Probe

    @property
    def names(self) -> dict[str, str]:
        """Each output's name, by its key."""
        keys, declared = list(self.probe.fields), getattr(self.model, "output_names", None) or ()
        is_keyed = isinstance(nest(self.probe.fields, "outputs"), dict)
        names = map(name_of, keys) if is_keyed or len(declared) != len(keys) else declared
        return dict(zip(keys, names, strict=True))

    def by_output(self, given: Any, default: Any = None) -> dict[str, Any]:
        """One of `compile`'s arguments as a value for each output, by key."""
        names = self.names
        if isinstance(given, dict):
            return {key: given.get(name, default) for key, name in names.items()}
        if isinstance(given, list | tuple) and len(given) == len(names):
            return dict(zip(names, given, strict=True))
        return dict.fromkeys(names, default if given is None else given)

    def targets(self, spec: Spec) -> dict[str, Field | None]:
        fields = select(batch_fields(spec), "targets")
        by_name = {name_of(key): field for key, field in fields.items()}
        if isinstance(nest(fields, "targets"), dict):
            return self.by_output(by_name)
        return self.by_output([*fields.values()] if len(fields) == len(self.names) else None)


def choose_arguments(
    outputs: Outputs, spec: Spec, compiled: dict[str, Any], loss: Any, metrics: Any
) -> dict[str, Any]:
    """`compile`'s arguments, after `task.loss` and `task.metrics` have had their say."""
    names = "loss", "loss_weights", "metrics", "weighted_metrics"
    arguments = {name: compiled.get(name) for name in names}
    if loss is not None or _needs_default_loss(outputs, spec, compiled):
        losses = _choose_losses(outputs, spec, loss, arguments["loss"])
        arguments["loss"] = nest(losses, "outputs")
        if (weights := arguments["loss_weights"]) is not None:
            arguments["loss_weights"] = nest(outputs.by_output(weights, 1.0), "outputs")
        if not compiled:
            arguments["metrics"] = _nest_metrics(outputs, _default_metrics(outputs, spec))
    if metrics:
        arguments["metrics"] = _nest_metrics(
            outputs, _add_metrics(outputs, arguments["metrics"], metrics)
        )
    return arguments


def _needs_default_loss(outputs: Outputs, spec: Spec, compiled: dict[str, Any]) -> bool:
    if compiled.get("loss") is not None or overrides(outputs.model, "compute_loss"):
        return False
    has_targets = bool(select(batch_fields(spec), "targets"))
    if not (has_targets or outputs.probe.adds_losses):
        raise ConfigError(
            "There is no loss: the data has no targets, and the model neither calls add_loss nor "
            "has a compute_loss or a train_step. For an autoencoder, return (x, x) as the data."
        )
    return has_targets and not (compiled and outputs.probe.adds_losses)


def _choose_losses(outputs: Outputs, spec: Spec, given: Any, compiled: Any) -> dict[str, Any]:
    names = outputs.names
    if isinstance(given, dict):
        raise_all(
            f"task.loss.{name} names no output of the model. {did_you_mean(name, names.values())}"
            for name in given
            if name not in names.values()
        )
    own, targets = outputs.by_output(compiled), outputs.targets(spec)
    losses = {}
    for key, loss in outputs.by_output(given).items():
        if loss is not None:
            losses[key] = _make_loss(loss, outputs.probe.endings[key] not in ("softmax", "sigmoid"))
        else:
            losses[key] = own[key] if compiled else _default_loss(outputs, key, targets[key])
    return losses


def _make_loss(given: Any, from_logits: bool) -> Any:
    if isinstance(given, str):
        return make_named_loss(given, from_logits=from_logits)
    if not callable(given):
        raise ConfigError(
            "task.loss must be a name, a _target_ that is a keras.Loss or a function "
            "f(y_true, y_pred), or a dictionary of those by output."
        )
    return given


def _default_loss(outputs: Outputs, key: str, target: Field | None) -> keras.Loss:
    shape, ending, name = outputs.probe.fields[key].shape, outputs.probe.endings[key], name_of(key)
    fix = "Compile the model with a loss, or set task.loss."
    if target is None:
        raise ConfigError(f"The data has no target for the output {outputs.names[key]}. {fix}")
    is_whole = "float" not in target.dtype
    if is_whole and shape[-1:] != (1,) and _shapes_match(target.shape, shape[:-1]):
        return keras.losses.SparseCategoricalCrossentropy(ending not in ("softmax", "sigmoid"))
    if not _shapes_match(target.shape, shape):
        raise ConfigError(
            f"For each example the model's {name} have the shape {shape}, and the targets "
            f"{target.shape}, so there is no default loss. {fix}"
        )
    if ending == "softmax":
        return keras.losses.CategoricalCrossentropy()
    if ending == "sigmoid" and is_whole:
        return keras.losses.BinaryCrossentropy()
    return keras.losses.MeanSquaredError()


def _shapes_match(first: tuple[int | None, ...], second: tuple[int | None, ...]) -> bool:
    """Whether two shapes agree, a last axis of one aside."""
    first, second = (shape[:-1] if shape[-1:] == (1,) else shape for shape in (first, second))
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )


def _default_metrics(outputs: Outputs, spec: Spec) -> dict[str, list[str]]:
    """Accuracy for an output that scores whole-numbered targets, class by class."""
    metrics = {}
    for key, target in outputs.targets(spec).items():
        shape = outputs.probe.fields[key].shape
        is_numbered = (
            target and "float" not in target.dtype and _shapes_match(target.shape, shape[:-1])
        )
        is_class = outputs.probe.endings[key] == "softmax" or (
            is_numbered and (shape[-1:] != (1,) or outputs.probe.endings[key] == "sigmoid")
        )
        metrics[key] = ["accuracy"] if is_class else []
    return metrics


def _add_metrics(outputs: Outputs, compiled: Any, given: Any) -> dict[str, list[Any]]:
    is_single = len(outputs.names) == 1
    own = outputs.by_output([compiled] if is_single else compiled)
    more = outputs.by_output(given if isinstance(given, dict) else [given] * len(own))
    metrics = {}
    for key in own:
        kept = [metric for metric in keras.tree.flatten(own[key]) if metric is not None]
        added = (metric for metric in keras.tree.flatten(more[key]) if metric not in (None, *kept))
        metrics[key] = [*kept, *map(_make_metric, added)]
    return metrics


def _make_metric(given: Any) -> Any:
    if not isinstance(given, str) or given in ("accuracy", "acc"):
        return given  # Keras picks the kind of accuracy from the shapes.
    return require_class(keras.metrics, given, "task.metrics")(name=given.lower())


def _nest_metrics(outputs: Outputs, metrics: dict[str, list[Any]]) -> Any:
    if not any(metrics.values()):
        return None
    return nest(metrics, "outputs")


def describe(loss: Any) -> str:
    """A loss or a metric in a word that is the same in every process."""
    if isinstance(loss, dict):
        return ", ".join(f"{name}: {describe(part)}" for name, part in loss.items())
    if isinstance(loss, list | tuple):
        return ", ".join(map(describe, loss))
    if loss is None or isinstance(loss, str | int | float):
        return str(loss)
    function = getattr(loss, "func", loss)
    return str(getattr(function, "__name__", type(function).__name__))
