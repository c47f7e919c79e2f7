"""The task of a model that says for itself what its loss is, as it does to `fit`."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from runner.backends.backend import Backend
from runner.core.batch import Nested, flatten, nest
from runner.core.source import Network, Source
from runner.core.spec import GIVEN, Spec, TargetKind
from runner.core.task import Prediction, TaskExtras, Tensors
from runner.errors import ConfigError, raise_all
from runner.keras_fit.compile_arguments import (
    Outputs,
    batch_fields,
    choose_arguments,
    describe,
)
from runner.keras_fit.scoring import CompiledScorer, PriorScorer
from runner.nn.internals import swapping
from runner.nn.keras_internals import (
    as_if_compiled,
    compute_loss,
    holders_of_numbers,
    losses_of_a_part,
    output_losses_over,
    overrides,
    with_mask_of,
)
from runner.nn.probing import Probe
from runner.nn.variables import values_of
from runner.serving.outputs import probabilities
from runner.tasks.probabilistic import ClassWeights, class_weights_for
from runner.tasks.regression import plot_numbers
from runner.tasks.thresholds import Threshold
from runner.training.adapter import StepLosses, TaskAdapter
from runner.training.baselines import Baseline, Prior, baseline_batch_size, plain_name
from runner.training.engine import Engine
from runner.training.evaluation import Evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DATA_LOSS = "data_loss"

_RESERVED_NAMES = (DATA_LOSS, "reg_loss", "distill_loss", "lr", "steps_per_second", "gradient_norm")
_TINY = 1e-30


class Compiled(TaskExtras, TaskAdapter):
    """The model's `compute_loss` and `compute_metrics`, on the targets as the data gives them.

    Keras's metrics keep their sums in variables. These are only ever used in a stateless scope
    whose caller holds the sums, so the model is left as it was found.
    """

    target: ClassVar[TargetKind] = GIVEN
    terms: Sequence[str] = (DATA_LOSS,)
    is_models_own = True

    def __init__(
        self,
        spec: Spec,
        model: Any,
        probe: Any,
        compiled: dict[str, Any],
        *,
        loss: Any = None,
        metrics: Any = None,
        class_weights: ClassWeights = None,
        label_smoothing: float = 0.0,
        from_logits: bool | None = None,
        threshold: Any = None,
    ) -> None:
        """`compiled` is what `compile` was given."""
        unused = {"label_smoothing": label_smoothing or None, "from_logits": from_logits}
        raise_all(
            f"task.{name} does not reach into a Keras loss. Give the loss that argument, in "
            "compile or as task.loss={_target_: …}, or choose task=classification."
            for name, value in unused.items()
            if value is not None
        )
        self.model: keras.Model = model
        self.probe: Probe = probe
        single = probe.fields.get("outputs")
        self.output_shape: tuple[Any, ...] = single.shape if single else ()
        self._spec, self._outputs = spec, Outputs(model, probe)
        self._given = loss, metrics
        self._attributes: dict[str, Any] = {}
        self._class_weights = self._make_class_weights(class_weights)
        self._restored: dict[str, Any] = {}
        self.is_from_compile = loss is None and compiled.get("loss") is not None
        self.compile(compiled)
        self.threshold: Threshold | None = None
        self.threshold = self._make_threshold(threshold)

    def compile(self, compiled: dict[str, Any]) -> None:
        """Take the loss and the metrics from these arguments, unless the settings give them."""
        self._arguments = choose_arguments(self._outputs, self._spec, compiled, *self._given)
        self._attributes |= as_if_compiled(self.model, **self._arguments)
        self.train_metrics, self.metrics = self._build()
        with self._as_compiled():
            self.model.reset_metrics()
            variables = list({id(each): each for each in self.model.metrics_variables}.values())
        self.metric_state = list(zip(variables, values_of(variables), strict=True))

    def metric_results(self, sums: Sequence[tf.Tensor]) -> Tensors:
        variables = [variable for variable, _ in self.metric_state]
        with self._as_compiled(), keras.StatelessScope(list(zip(variables, sums, strict=True))):
            return _to_scalars(self.model.get_metrics_result())

    def train_with(self, optimizer: keras.Optimizer) -> None:
        """Let `compute_loss` see the optimizer that really steps, for its `iterations`, say."""
        self._attributes["optimizer"] = optimizer

    def step_losses(
        self, model: keras.Model, batch: Tensors, outputs: Nested, parts: int
    ) -> StepLosses:
        loss, added, metrics = self._compute(batch, outputs, training=True, parts=parts)
        return StepLosses({DATA_LOSS: loss - added}, added, metrics)

    def engine_evaluation(
        self, engine: Engine, backend: Backend, source: Source, batch_size: int
    ) -> Evaluation:
        scorer = CompiledScorer(
            self, engine.eval_weights, source.spec, fast_paths=engine.step_config.fast_paths
        )
        return Evaluation(source, self, batch_size, scorer)

    def network_evaluation(
        self, network: Network | None, source: Source, batch_size: int
    ) -> Evaluation:
        scorer = CompiledScorer(self, self.model.weights, source.spec, network)
        return Evaluation(source, self, batch_size, scorer)

    def make_baseline(self, source: Source, batch_size: int) -> Baseline | None:
        output, fields = self.probe.fields.get("outputs"), source.spec.fields
        if not output or len(output.shape) > 1 or None in output.shape:
            return None
        if (fields and "targets" not in fields) or not self._is_plain_mean:
            return None
        kind = self.decoding["kind"]
        if kind not in ("class", "value"):
            if plain_name(self.loss_name) not in ("mse", "mae", "huber", "logcosh"):
                return None
            kind = "value"
        prior = Prior(kind, source, self, baseline_batch_size(source, self, batch_size))
        assert prior.name
        scorer = PriorScorer(self, prior)
        return Baseline(prior.name, Evaluation(source, self, prior.batch_size, scorer))

    def _compute(
        self, batch: Tensors, outputs: Nested, *, training: bool, parts: int = 1
    ) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
        """The whole loss, how much of it the layers added, and the metrics after this batch.

        Call it right after the model, in the same scope. The batch is one of `parts` equal parts.
        """
        x, y, weights = (nest(batch, part) for part in ("inputs", "targets", "weights"))
        if training and self._class_weights is not None:
            weights = self._with_class_weights(y, weights)
        with self._as_compiled(), losses_of_a_part(parts), output_losses_over(self.model, x):
            loss = _reduce_loss(compute_loss(self.model, x, y, outputs, weights, training), parts)
            metrics = _to_scalars(self.model.compute_metrics(x, y, outputs, weights))
        metrics.pop("loss", None)
        # A model's own `compute_loss` may have left them out.
        counted = [] if overrides(self.model, "compute_loss") else self.model.losses
        added = tf.add_n([0.0, *(tf.reduce_sum(tf.cast(term, tf.float32)) for term in counted)])
        return loss, tf.stop_gradient(added), metrics

    def test_step(self, batch: Tensors, outputs: Nested = None) -> tuple[Tensors, Tensors]:
        """What `test_step` returns, and what the model's metrics have summed up by then.

        `outputs` replace the model's own, to score another form of it.
        """
        x, y, weights = (nest(batch, part) for part in ("inputs", "targets", "weights"))
        logs, summed = {}, {}
        has_own_test = overrides(self.model, "test_step") and outputs is None
        if has_own_test:
            with self._as_compiled(), output_losses_over(self.model, x):
                logs = _to_scalars(
                    self.model.test_step(keras.utils.pack_x_y_sample_weight(x, y, weights))
                )
                summed = _to_scalars(self.model.get_metrics_result())
        if "loss" not in logs:
            own = self.model(x, training=False)
            y_pred = own if outputs is None else _with_masks_of(own, outputs)
            if has_own_test:
                with self._as_compiled():
                    loss = _reduce_loss(compute_loss(self.model, x, y, y_pred, weights, False), 1)
            else:
                loss, _, logs = self._compute(batch, y_pred, training=False)
                summed = dict(logs)
            logs = {"loss": loss} | logs
        return logs, summed

    def losses(self, batch: Tensors, outputs: Nested) -> Tensors:
        """The batch's loss, for a caller that has run the model itself."""
        with keras.StatelessScope([*self.metric_state, *((w, w) for w in self.model.weights)]):
            return {DATA_LOSS: self._compute(batch, outputs, training=False)[0][None]}

    def score(self, predictions: Iterable[Prediction]) -> dict[str, float]:
        raise NotImplementedError("Keras's metrics need the model's masks. Use `test_step`.")

    @property
    def loss_name(self) -> str:
        loss, parts = self._arguments["loss"], []
        if loss is not None:
            is_several = len(self.probe.fields) > 1 and isinstance(loss, list | tuple)
            names = self._outputs.names
            named = {names[key]: part for key, part in self._outputs.by_output(loss).items()}
            parts.append(describe(named if is_several else loss))
        if overrides(self.model, "compute_loss"):
            return f"compute_loss, with {parts[0]}" if parts else "compute_loss"
        if self.probe.adds_losses:
            parts.append("the layers' own losses")
        return " + ".join(parts)

    @property
    def _is_plain_mean(self) -> bool:
        """Whether the loss is a mean over all the examples, with no factor."""
        weights = keras.tree.flatten(self._arguments["loss_weights"])
        is_weighted = any(weight not in (None, 1) for weight in weights)
        is_mean = not {"sum", "mean_with_sample_weight"} & {*self._loss_argument("reduction")}
        return is_mean and not is_weighted and not self._loss_argument("ignore_class")

    @property
    def label_smoothing(self) -> float:
        return float(max(self._loss_argument("label_smoothing"), default=0))

    def _loss_argument(self, name: str) -> list[Any]:
        """Its value in each of the compiled losses that has one."""
        return [
            arguments[name]
            for loss in self._outputs.by_output(self._arguments["loss"]).values()
            if isinstance(loss, keras.losses.Loss)
            for arguments in holders_of_numbers(loss)
            if arguments.get(name) is not None
        ]

    @property
    def notes(self) -> list[str]:
        notes = [f"{self.loss_name}, as compiled" if self.is_from_compile else self.loss_name]
        if (weights := self._arguments["loss_weights"]) is not None:
            notes.append(f"weighted by {describe(weights)}")
        if self._class_weights is not None:
            notes.append("class weights count in training and not in validation, as under fit")
        if self.threshold:
            notes.append(f"{self.threshold.note}; the compiled metrics keep their own thresholds")
        return notes

    @property
    def used(self) -> dict[str, str]:
        """What was used, by the name of its setting."""
        found = {"task.loss": self.loss_name}
        for name in ("loss_weights", "metrics", "weighted_metrics"):
            if self._arguments[name]:
                found[f"task.{name}"] = describe(self._arguments[name])
        return found

    @property
    def decoding(self) -> dict[str, Any]:
        losses = self._outputs.by_output(self._arguments["loss"])
        kinds = {key: self._decoding(key, loss) for key, loss in losses.items()}
        decoding = kinds.get("outputs") or {"kind": "fields", "fields": kinds}
        decoding["compiled"] = True
        return decoding | (self.threshold.decoding if self.threshold else {})

    def _decoding(self, key: str, loss: Any) -> dict[str, Any]:
        name, shape = describe(loss).lower(), self.probe.fields[key].shape
        kind, is_squashed = "outputs", self.probe.endings[key] in ("softmax", "sigmoid")
        is_binary = name == "bce" or ("binary" in name and "crossentropy" in name)
        # The spec has a minimum only of targets that are numbers, and neither classes nor labels.
        if is_binary and self._spec.target == GIVEN and self._spec.target_min and len(shape) == 1:
            return {"kind": "value", "mean": [0.0], "scale": [1.0], "sigmoid": not is_squashed}
        if self._spec.target in ("pixels", "labels"):
            kind = self._spec.target
        elif self._spec.target == "value":
            return {"kind": "value", "names": self._spec.classes, "mean": [0.0], "scale": [1.0]}
        elif self._spec.target == "class" or (
            "crossentropy" in name and ("categorical" in name or shape == (1,))
        ):
            kind = "class"
        return {"kind": kind, "from_logits": not is_squashed}

    def restore(self, shape: tuple[int, ...], decoding: dict[str, Any]) -> None:
        self._restored = decoding

    def logits(self, outputs: Nested) -> tf.Tensor | None:
        decoding = self._restored or self.decoding
        if decoding["kind"] not in ("class", "pixels"):
            return None
        logits = outputs if decoding["from_logits"] else tf.math.log(outputs + _TINY)
        if outputs.shape[-1] > 1:
            return logits
        other = 0 * logits if decoding["from_logits"] else tf.math.log(1 - outputs + _TINY)
        return tf.concat([other, logits], -1)

    def pictures(self, predictions: Iterable[Prediction]) -> dict[str, "Figure"]:
        from runner.tasks.classification_plots import pictures

        classes = self._spec.classes
        if "sigmoid" in self.decoding:
            return plot_numbers(predictions, self.decoding, classes)
        is_plain = self.decoding["kind"] == "class" and len(self.output_shape) == 1
        if not is_plain or len(classes) != max(2, self.output_shape[0] or 0):
            return {}

        def as_classes(scored: Prediction) -> Prediction:
            probs, targets = probabilities(scored.outputs, self.decoding), scored.batch["targets"]
            rows = targets.reshape(len(targets), -1)
            y_true = rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].round().astype(int)
            losses = -np.log(probs[np.arange(len(probs)), y_true] + _TINY)
            return Prediction(scored.batch | {"targets": y_true}, probs, losses)

        return pictures(map(as_classes, predictions), classes, self.decoding)

    def _as_compiled(self) -> AbstractContextManager[None]:
        return swapping(self.model, self._attributes)

    def _build(self) -> tuple[Sequence[str], Sequence[str]]:
        """Keras makes its metrics on first use. Return their names in training and in testing."""
        names: list[list[str]] = []

        def trace(batch: Tensors) -> None:
            outputs = self.model(nest(batch, "inputs"), training=False)
            names.append([*self._compute(batch, outputs, training=False)[2]])
            tested = self.test_step(batch)[0] if overrides(self.model, "test_step") else names[-1]
            names.append([name for name in tested if name != "loss"])

        specs = {
            key: tf.TensorSpec((self.probe.rows, *field.shape), field.dtype)
            for key, field in batch_fields(self._spec).items()
        }
        tf.function(trace, autograph=False).get_concrete_function(specs)
        return names[-2], names[-1]

    def _make_threshold(self, asked: Any) -> Threshold | None:
        if asked is None:
            return None
        is_flat = len(self.output_shape) == 1 and self.output_shape[0]
        kind = self.decoding["kind"] if is_flat else "outputs"
        count = max(2 if kind == "class" else 1, self.output_shape[0] if is_flat else 0)
        if kind == "class" and count > 2:
            raise ConfigError(
                f"task.threshold is about one class, and there are {count}. Choose it with "
                "task=classification task.positive=CLASS, or leave the threshold out."
            )
        named = self._spec.classes
        classes = named if len(named) == count else tuple(map(str, range(count)))
        return Threshold.of(asked, kind, classes, 1 if kind == "class" else None)

    def _make_class_weights(self, given: ClassWeights) -> list[float] | None:
        if given is None:
            return None
        if not self.output_shape or "targets" not in batch_fields(self._spec):
            raise ConfigError(
                "task.class_weights needs one output and one target, as in fit. Return sample "
                "weights from the data instead."
            )
        count, spec = max(2, self.output_shape[-1] or 0), self._spec
        classes = spec.classes if len(spec.classes) == count else tuple(map(str, range(count)))
        return class_weights_for(given, classes, spec.frequencies)

    def _with_class_weights(self, y: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        if y.shape.rank > len(self.output_shape):
            y = y[..., 0] if y.shape[-1] == 1 else tf.argmax(y, -1)
        table = tf.constant(self._class_weights, tf.float32)
        classes = tf.cast(tf.round(y) if y.dtype.is_floating else y, tf.int32)
        is_known = (classes >= 0) & (classes < table.shape[0])
        found = tf.where(is_known, tf.gather(table, tf.where(is_known, classes, 0)), 1.0)
        if weights is None:
            return found
        # A weight for each example also covers each of its positions.
        return tf.transpose(tf.transpose(found) * tf.transpose(tf.cast(weights, tf.float32)))


def _reduce_loss(loss: Any, parts: int) -> tf.Tensor:
    """Of a loss that was not reduced, `fit` reports the mean and descends the sum."""
    loss = tf.cast(loss, tf.float32)
    if loss.shape.rank == 0:
        return loss
    total = tf.reduce_sum(loss) * parts
    return tf.stop_gradient(tf.reduce_mean(loss)) + (total - tf.stop_gradient(total))


def _to_scalars(logs: dict[str, Any]) -> Tensors:
    """A number for each metric. One with a value for each class gives their mean."""
    numbers: Tensors = {}
    for name, value in logs.items():
        if isinstance(value, dict):
            numbers |= _to_scalars(value)
        else:
            free_name = f"model_{name}" if name in _RESERVED_NAMES else name
            numbers[free_name] = tf.reduce_mean(tf.cast(value, tf.float32))
    return numbers


def _with_masks_of(own: Nested, outputs: Nested) -> Nested:
    others = flatten("outputs", outputs)
    pairs = zip(flatten("outputs", own).items(), others.values(), strict=True)
    masked = {key: with_mask_of(tensor, others.get(key, other)) for (key, tensor), other in pairs}
    return keras.tree.pack_sequence_as(own, keras.tree.flatten(nest(masked, "outputs")))
