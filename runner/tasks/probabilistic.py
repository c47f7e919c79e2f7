"""The base class of tasks whose outputs are probabilities or logits."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import tensorflow as tf

from runner.core.constraints import Name, NonNegative
from runner.core.source import Array
from runner.core.spec import Spec, TargetKind
from runner.core.task import OutputActivation, TaskExtras, Tensors
from runner.errors import ConfigError, did_you_mean, raise_all
from runner.nn.keras_internals import cached_logits
from runner.serving.outputs import probabilities
from runner.tasks.thresholds import Threshold

ClassWeights = list[NonNegative] | dict[Name, NonNegative] | Literal["balanced", "median"] | None

_TINY = 1e-30


class Probabilistic(TaskExtras):
    target: ClassVar[TargetKind]
    threshold: Threshold | None = None
    _smoothing: float

    def __init__(self, spec: Spec, class_weights: ClassWeights, from_logits: bool | None) -> None:
        require_target(spec, self.target)
        self.output_shape = spec.output_shape
        self._classes = spec.classes or tuple(map(str, range(spec.outputs)))
        self._class_weights = class_weights_for(class_weights, self._classes, spec.frequencies)
        self._asked, self._from_logits = from_logits, from_logits is not False

    @property
    def decoding(self) -> dict[str, Any]:
        decided = self.threshold.decoding if self.threshold else {}
        return {"kind": self.target, "from_logits": self._from_logits} | decided

    def restore(self, shape: tuple[int, ...], decoding: dict[str, Any]) -> None:
        super().restore(shape, decoding)
        if self.threshold:
            self.threshold.value = decoding.get("threshold")

    def adapt(self, shape: tuple[int, ...], ending: OutputActivation) -> None:
        self._from_logits = ending in (None, "rectifier") if self._asked is None else self._asked

    def _raw_logits(self, outputs: tf.Tensor, *, are_independent: bool) -> tf.Tensor:
        return outputs if self._from_logits else logits_of(outputs, are_independent=are_independent)

    def _notes(self, loss: str, smoothing: float) -> list[str]:
        parts = [f"{loss} on {'logits' if self._from_logits else 'probabilities'}"]
        if smoothing:
            parts.append(f"labels smoothed by {smoothing:g}")
        if self._class_weights is not None:
            parts.append("with class weights")
        return [", ".join(parts), *([self.threshold.note] if self.threshold else [])]

    def _probabilities(self, outputs: Array) -> Array:
        return np.asarray(probabilities(outputs, self.decoding))


def logits_of(probs: tf.Tensor, *, are_independent: bool) -> tf.Tensor:
    """What went into the sigmoid, or else the softmax, that made these probabilities."""
    if (logits := cached_logits(probs)) is not None:  # Their gradient does not saturate.
        return tf.cast(logits, tf.float32)
    logs = tf.math.log(probs + _TINY)
    return logs - tf.math.log(1 - probs + _TINY) if are_independent else logs


def require_target(spec: Spec, kind: TargetKind) -> None:
    if spec.target != kind:
        raise ConfigError(
            f"This task is for targets of the kind {kind}, and the data's are {spec.target}. "
            "Try task=auto."
        )


def apply_weights(losses: tf.Tensor, batch: Tensors) -> tf.Tensor:
    return losses * batch["weights"] if "weights" in batch else losses


def class_weights_for(
    given: ClassWeights, classes: Sequence[str], frequencies: Sequence[float]
) -> list[float] | None:
    if isinstance(given, str):
        if not frequencies:
            raise ConfigError(f"task.class_weights={given} needs data that counts its classes.")
        present = [share for share in frequencies if share]
        usual = np.median(present) if given == "median" else np.mean(present)
        return [float(usual / share) if share else 0.0 for share in frequencies]
    if isinstance(given, dict):
        raise_all(
            f"task.class_weights names no class {name}. {did_you_mean(name, classes)}"
            for name in given
            if name not in classes
        )
        return [given.get(name, 1.0) for name in classes]
    if given is not None and len(given) != len(classes):
        raise ConfigError(
            f"task.class_weights has {len(given)} values, but the data has {len(classes)} "
            f"classes. Give one for each of: {', '.join(classes)}."
        )
    return given
