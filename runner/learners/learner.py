"""What the runner asks of a learner. As it stands, this one is `learner=plain`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from runner.source import Batch
from runner.tasks.task import Task

Plan = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    """Some training data, by which a learner may judge a model."""

    task: Task
    batches: Iterable[Batch]


class Learner:
    constrains = False
    """The model computes with other weights than those that the optimizer moves."""
    update_every: int | None = None
    ready_at = 0
    """The first step whose weights meet the learner's target, and so may count as the best."""

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        """Decide before step 0 how the model is to be rebuilt. The plan is stored with the run."""
        return {}

    def prepare(self, model: keras.Model, plan: Plan) -> keras.Model:
        return model

    def attach(self, model: keras.Model) -> list[tf.Variable]:
        """Make any state that `constrained` reads. It is saved with the model's."""
        return []

    def constrained(self, weights: list[Any]) -> list[Any]:
        """From the values of `model.weights`, those to compute with and to save."""
        return weights

    def update(self, step: int) -> None:
        """Called after every `update_every` steps."""
