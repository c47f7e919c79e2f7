"""Loading a teacher for distillation, and checking that it fits this run."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from runner.artifacts.loading import Trained, load
from runner.artifacts.references import Location, locate_weights
from runner.artifacts.signature import accepted_shape
from runner.artifacts.tensors import tensors_at
from runner.backends.backend import Backend
from runner.config.settings import DistillSettings, Settings
from runner.core.task import Task, task_extras
from runner.errors import ConfigError, WeightsError
from runner.serving.signature import Signature
from runner.training.replica import Distillation


@dataclass(frozen=True)
class Teacher:
    location: Location
    trained: Trained

    @classmethod
    def load(cls, settings: Settings, backend: Backend) -> Self:
        location = locate_weights(settings, "distill.teacher")
        with backend.strategy.scope():  # XLA cannot read a variable of another device.
            return cls(location, load(location, may_build=False))

    @property
    def digest(self) -> str:
        model, digest = self.trained.model, hashlib.sha256()
        if model is None and getattr(self.location, "is_dir", lambda: False)():
            return ""
        for values in (
            model.get_weights() if model else (tensor.value for tensor in tensors_at(self.location))
        ):
            digest.update(values.tobytes())
        return digest.hexdigest()[:16]

    def make_distillation(
        self, settings: DistillSettings, student: Signature, task: Task
    ) -> Distillation:
        own, graph = self.trained.signature, self.trained.graph
        if graph is None:
            raise WeightsError(f"{self.location} is a LiteRT file. Name its run as the teacher.")
        if "preprocessing" in student.settings:  # Its batches no longer hold the raw input.
            raise ConfigError("distill.teacher cannot teach a model that preprocesses its input.")
        ours, theirs = task_extras(task), task_extras(copy.copy(task))
        wanted = ours.logits(tf.ones([1, *student.outputs["shape"]]))
        if wanted is None:
            raise ConfigError("distill.teacher needs a task with logits, and this one has none.")
        self._require_same("inputs", accepted_shape(own), accepted_shape(student))
        if not own.settings.get("is_foreign"):
            self._require_same("kind of output", own.decoding["kind"], student.decoding["kind"])
            self._require_same("classes", own.classes, student.classes)
            self._require_same("preprocessing", _preprocessing(own), _preprocessing(student))
        theirs.restore(tuple(own.outputs["shape"]), own.decoding)

        def teacher(inputs: tf.Tensor) -> Any:
            return theirs.logits(tf.cast(graph(inputs), tf.float32))

        found = teacher(np.zeros((1, *student.input_shape), student.inputs["dtype"]))
        self._require_same("outputs", tuple(found.shape[1:]), tuple(wanted.shape[1:]))
        return Distillation(teacher, ours.logits, settings.weight, settings.temperature)

    def _require_same(self, what: str, theirs: object, ours: object) -> None:
        if theirs != ours:
            raise WeightsError(
                f"The teacher {self.location} does not fit in its {what}: it has "
                f"{theirs!s:.200}, and this run {ours!s:.200}. Train it on the same data and split."
            )


def _preprocessing(signature: Signature) -> object:
    """Whatever was learned from the data. Pixels from 0 to 1 are the same from any source."""
    encoding = signature.encoding
    is_plain = encoding.get("mean", 0) == 0 and encoding.get("scale", 1) in (1, 255)
    return encoding.get("columns") or (
        "none" if is_plain else (encoding["mean"], encoding["scale"])
    )
