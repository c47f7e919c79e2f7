"""The base class of learners, which is itself `learner=plain`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import keras
import tensorflow as tf
from pydantic import Field

from runner.core.constraints import Count, Positive
from runner.core.source import Batch
from runner.core.spec import Spec
from runner.core.task import Task

Plan = dict[str, Any]
"""Plain values. Its `notes` are lines for the run's header."""
Moment = Annotated[float, Field(ge=0, le=1)]
Shares = Annotated[list[Positive], Field(min_length=1)]
Bits = Annotated[Count, Field(ge=2, le=8)]
BitsByLayer = Bits | list[Bits] | Annotated[dict[str, Bits], Field(min_length=1)]


@dataclass(frozen=True)
class Sample:
    """Some training data, by which a learner may judge a model."""

    spec: Spec
    task: Task
    batches: Iterable[Batch]
    is_trained: bool
    """Whether the model has been warm-started."""


class Learner:
    constrains = False
    """Whether the model computes with other weights than those that the optimizer updates."""
    update_every: int | None = None
    ready_at = 0
    """The first step whose weights meet the learner's target, and so may count as the best."""

    @property
    def is_plain(self) -> bool:
        return type(self) is Learner

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        """Decide before step 0 how the model is to be rebuilt. The plan is stored with the run."""
        return {}

    def prepare(self, model: keras.Model, plan: Plan) -> keras.Model:
        return model

    def attach(self, model: keras.Model) -> list[tf.Variable]:
        """Make any state that `constrain` reads. It is saved with the model's."""
        return []

    def constrain(self, weights: list[Any]) -> list[Any]:
        """The weights to compute with and to save, given the values of `model.weights`."""
        return weights

    def update(self, step: int) -> None:
        """Called after every `update_every` steps."""
