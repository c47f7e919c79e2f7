"""Keeping the zeros of a pruned model while another learner works on it."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from runner.learners.learner import Learner, Plan, Sample
from runner.nn.variables import values_of, variables_like

# Training alone leaves hardly a weight at exactly zero.
_LEAST_SPARSITY = 0.01


class KeepingZeros(Learner):
    """Another learner, with a fixed mask on each kernel that began with zeros."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.update_every, self.ready_at = learner.update_every, learner.ready_at

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        plan = self._learner.plan(model, sample)
        shares = [np.mean(values == 0) for values in values_of(list(_kernels(model).values()))]
        if pruned := [place for place, share in enumerate(shares) if _LEAST_SPARSITY < share < 1]:
            notes = [*plan.get("notes", []), "the zeros of the starting model are kept"]
            return plan | {"pruned": pruned, "notes": notes}
        return plan

    def prepare(self, model: keras.Model, plan: Plan) -> keras.Model:
        self._pruned: list[int] = plan.get("pruned", [])
        model = self._learner.prepare(model, plan)
        self.constrains = self._learner.constrains or bool(self._pruned)
        return model

    def attach(self, model: keras.Model) -> list[tf.Variable]:
        indices = [list(_kernels(model))[place] for place in self._pruned]
        kernels = values_of([model.weights[index] for index in indices])
        masks = variables_like([(values != 0).astype(np.float32) for values in kernels])
        self._masks = dict(zip(indices, masks, strict=True))
        return [*self._learner.attach(model), *masks]

    def constrain(self, weights: list[Any]) -> list[Any]:
        # Afterwards too, since zero need not be one of the values that weights are rounded to.
        return self._mask(self._learner.constrain(self._mask(weights)))

    def _mask(self, weights: list[Any]) -> list[Any]:
        return [
            tf.where(self._masks[index] > 0, weight, 0.0) if index in self._masks else weight
            for index, weight in enumerate(weights)
        ]

    def update(self, step: int) -> None:
        self._learner.update(step)


def _kernels(model: keras.Model) -> dict[int, keras.Variable]:
    return {index: one for index, one in enumerate(model.weights) if one.name.endswith("kernel")}
