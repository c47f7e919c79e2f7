"""What may set one training step apart from the plain one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import tensorflow as tf

from runner.core.source import Augment
from runner.learners.learner import Learner

DISTILLATION = "distill_loss"


@dataclass(frozen=True)
class Distillation:
    teacher: Callable[[tf.Tensor], tf.Tensor]
    """From inputs to logits."""
    student: Callable[[tf.Tensor], tf.Tensor]
    """From the model's outputs to logits."""
    weight: float
    temperature: float

    def softened(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(self.teacher(inputs) / self.temperature)

    def loss(self, softened: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        logits = self.student(outputs) / self.temperature
        return self.weight * tf.nn.softmax_cross_entropy_with_logits(softened, logits)


@dataclass(frozen=True)
class Method:
    augment: Augment | None = None
    learner: Learner = field(default_factory=Learner)
    distillation: Distillation | None = None
