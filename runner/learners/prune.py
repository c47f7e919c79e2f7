import math
from typing import Annotated, Any, Literal

import keras
import numpy as np
import tensorflow as tf
from pydantic import Field

from runner.core.constraints import Count, Fraction
from runner.core.source import Array
from runner.errors import ConfigError
from runner.learners.kernels import for_each, kernels_of, largest_scale, list_by_weight, spread
from runner.learners.learner import Learner, Moment, Plan, Sample, Shares
from runner.nn.variables import values_of, variables_like

Ratios = (
    Literal["equal", "size", "global"]
    | Annotated[list[Fraction], Field(min_length=1)]
    | Annotated[dict[str, Fraction], Field(min_length=1)]
)
_FEWEST_UPDATES = 10


class Prune(Learner):
    """Gradually masks the smallest weights. One that is masked keeps its value, and can return."""

    constrains = True

    def __init__(
        self,
        steps: int,
        *,
        sparsity: Fraction,
        ratios: Ratios,
        shares: Shares,
        begin: Moment,
        end: Moment,
        every: Count,
        spare_ends: bool,
    ) -> None:
        if begin > end:
            raise ConfigError(f"learner.begin={begin} is after learner.end={end}. Swap them.")
        if len(set(shares)) > 1 and ratios not in ("equal", "size"):
            raise ConfigError("learner.shares needs learner.ratios=equal or learner.ratios=size.")
        self._sparsity, self._ratios, self._shares = sparsity, ratios, shares
        self._spare_ends, self._begin = spare_ends, begin * steps
        often = int((end - begin) * steps) // _FEWEST_UPDATES
        self.update_every = every = max(1, min(every, often))
        self.ready_at = max(1, min(math.ceil(end * steps / every), steps // every)) * every
        self._end = min(end * steps, self.ready_at)

    def progress(self, step: int) -> float:
        """The share of the final sparsity that is due: the cubic schedule of Zhu and Gupta."""
        if step >= self._end:
            return 1.0
        if step <= self._begin:
            return 0.0
        return 1 - ((self._end - step) / (self._end - self._begin)) ** 3

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        summary = list_by_weight(model, self._targets_for(model), ".1%")
        if self._ratios == "global":
            summary = f"{self._sparsity:.1%} by one threshold"
        return {"notes": [f"zeros from step {self.ready_at:,}: {summary}"]}

    def _targets_for(self, model: keras.Model) -> dict[int, float]:
        kernels = kernels_of(model, spare_ends=self._spare_ends)
        if not isinstance(self._ratios, str):
            return for_each(kernels, self._ratios, "learner.ratios")
        sizes = np.array([math.prod(kernel.shape) for kernel in kernels.values()])
        ratios = np.full(len(sizes), self._sparsity)
        if self._ratios == "size":
            ratios = _scale_ratios(np.log(sizes + 1), sizes, self._sparsity)
        if len(set(self._shares)) > 1:
            kept = np.maximum(1 - ratios, 1 / sizes) * spread(self._shares, len(sizes))
            ratios = 1 - _scale_ratios(kept, sizes, 1 - self._sparsity)
        return dict(zip(kernels, ratios.tolist(), strict=True))

    def attach(self, model: keras.Model) -> list[tf.Variable]:
        self._targets = self._targets_for(model)
        self._kernels = [model.weights[index] for index in self._targets]
        ones = [np.ones(kernel.shape, np.float32) for kernel in self._kernels]
        self._masks = variables_like(ones)
        return self._masks

    def constrain(self, weights: list[Any]) -> list[Any]:
        masks = dict(zip(self._targets, self._masks, strict=True))
        # Not a product, whose negative zeros would compress badly.
        return [
            tf.where(masks[index] > 0, weight, 0.0) if index in masks else weight
            for index, weight in enumerate(weights)
        ]

    def update(self, step: int) -> None:
        if not self.progress(step) or step > self.ready_at:
            return
        magnitudes = [np.abs(array).ravel() for array in values_of(self._kernels)]
        if self._ratios == "global":
            whole = _survivors(np.concatenate(magnitudes), self.progress(step) * self._sparsity)
            masks = np.split(whole, np.cumsum(list(map(len, magnitudes[:-1])), dtype=int))
        else:
            ratios = (self.progress(step) * share for share in self._targets.values())
            masks = list(map(_survivors, magnitudes, ratios))
        for variable, mask in zip(self._masks, masks, strict=True):
            variable.assign(mask.reshape(variable.shape))


def _scale_ratios(parts: Array, sizes: Array, mean: float) -> Array:
    """Ratios in proportion to `parts`, capped at 1, with this mean over all the weights."""

    def at(scale: float) -> Array:
        return np.minimum(1.0, scale * parts)

    return at(largest_scale(lambda scale: at(scale) @ sizes <= mean * sizes.sum(), 1 / parts.min()))


def _survivors(magnitudes: Array, ratio: float) -> Array:
    mask = np.ones(len(magnitudes), np.float32)
    count = min(math.ceil(round(ratio * len(mask), 6)), len(mask) - 1)
    mask[np.argsort(magnitudes, kind="stable")[:count]] = 0
    return mask
