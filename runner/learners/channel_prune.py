from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from runner.core.batch import nest
from runner.core.constraints import Count, Factor
from runner.core.source import Array
from runner.core.task import Tensors, task_extras
from runner.errors import ConfigError, WeightsError
from runner.learners.channels import Channels
from runner.learners.graphs import functional
from runner.learners.kernels import largest_scale, output_axis, spread
from runner.learners.learner import Learner, Plan, Sample, Shares
from runner.nn.flops import Call, flops
from runner.nn.graphs import Graph
from runner.nn.variables import forward, values_of

_SETTING = "learner=channel_prune"


class _Ranking:
    """Each family's channels, the most useful first. `counts` say how many of each are kept."""

    def __init__(self, channels: Channels, importance: Array, whole_flops: int) -> None:
        self._channels, self._whole_flops = channels, whole_flops or 1
        self._families = [
            sorted(family, key=lambda tied: -importance[tied].sum())
            for family in channels.families()
        ]
        self.widths = list(map(len, self._families))

    def keeping(self, counts: list[int]) -> Array:
        kept = np.ones(len(self._channels), bool)
        for family, count in zip(self._families, counts, strict=True):
            kept[[number for tied in family[count:] for number in tied]] = False
        return kept

    def share_left(self, counts: list[int]) -> float:
        kept = self.keeping(counts)
        saved = sum(
            self._count_saved_flops(call, kept) for call in self._channels.followed.values()
        )
        return 1 - saved / self._whole_flops

    def _count_saved_flops(self, call: Call, kept: Array) -> float:
        inputs, outputs = (mask.mean() for mask in self._channels.masks_at(call, kept))
        is_producer = any(call is producer for producer in self._channels.producers)
        return float(call.flops * (1 - outputs * (inputs if is_producer else 1)))


class ChannelPrune(Learner):
    """Removes the least useful channels before step 0. All of the training is then fine-tuning."""

    def __init__(
        self, *, flops: Factor, by: Literal["magnitude", "loss"], shares: Shares, multiple: Count
    ) -> None:
        self._budget, self._by, self._shares, self._multiple = flops, by, shares, multiple

    def plan(self, model: keras.Model, sample: Sample) -> Plan:
        channels = Channels(model := functional(model, _SETTING))
        if self._by == "loss":
            importance = _effects(model, channels, sample)
        else:
            importance = _magnitudes(channels)
        ranking = _Ranking(channels, importance, flops(model, sample.spec))
        whole = ", ".join(channels.left_whole)
        left_whole = [f"left whole: {whole}"] if whole else []
        if (least := ranking.share_left([1] * len(ranking.widths))) > self._budget:
            raise ConfigError(
                f"learner.flops={self._budget} is too low, since {least:.2%} of the FLOPs must "
                f"stay. {'; '.join(['Raise it', *left_whole])}."
            )
        kept = ranking.keeping(counts := self._counts_within_budget(ranking))
        masks = {
            layer.name: kept[channels.of(outputs[0])] for layer, _, outputs in channels.producers
        }
        widths = ", ".join(
            f"{name} {mask.sum()}/{len(mask)}" for name, mask in masks.items() if not mask.all()
        )
        return {
            "notes": [f"{ranking.share_left(counts):.1%} of the FLOPs: {widths}", *left_whole],
            "kept": ["".join(np.where(mask, "x", "-")) for mask in masks.values()],
        }

    def _counts_within_budget(self, ranking: _Ranking) -> list[int]:
        shares = spread(self._shares, len(ranking.widths))

        def counts_at(scale: float) -> list[int]:
            pairs = zip(shares, ranking.widths, strict=True)
            return [self._round_width(scale * share * width, width) for share, width in pairs]

        def fits(counts: list[int]) -> bool:
            return ranking.share_left(counts) <= self._budget

        scale = largest_scale(lambda scale: fits(counts_at(scale)), 2 / min(self._shares))
        counts = counts_at(scale)
        for index, count in enumerate(counts):  # Rounding down has left some of the budget unspent.
            counts[index] += self._multiple_for(count)
            if not fits(counts):
                counts[index] = count
        return counts

    def _multiple_for(self, width: float) -> int:
        """Kernels run fastest at round widths, which only a wide layer can afford."""
        return self._multiple if width >= 4 * self._multiple else 1

    def _round_width(self, wanted: float, width: int) -> int:
        multiple = self._multiple_for(wanted)
        return width if wanted >= width else max(1, int(wanted // multiple) * multiple)

    def prepare(self, model: keras.Model, plan: Plan) -> keras.Model:
        channels = Channels(functional(model, _SETTING))
        outputs = [call.outputs[0] for call in channels.producers]
        if [tensor.shape[-1] for tensor in outputs] != list(map(len, plan["kept"])):
            raise WeightsError(
                "This is not the model that was pruned. Restore its code, or start a new run."
            )
        kept = np.ones(len(channels), bool)
        for tensor, mask in zip(outputs, plan["kept"], strict=True):
            kept[channels.of(tensor)] = np.array(list(mask)) == "x"
        return channels.rebuilt(kept)


def _by_channel(layer: keras.Layer, values: Array) -> Array:
    by_row = np.moveaxis(values, output_axis(layer, values), 0)
    return np.asarray(by_row.reshape(len(by_row), -1).sum(1))


def _magnitudes(channels: Channels) -> Array:
    """Each filter's absolute sum, against its layer's mean, since tied layers differ in scale."""
    importance = np.zeros(len(channels))
    for layer, _, outputs in channels.producers:
        sums = _by_channel(layer, np.abs(values_of([layer.kernel])[0]))
        importance[channels.of(outputs[0])] = sums / (sums.mean() or 1)
    return importance


def _effects(model: keras.Model, channels: Channels, sample: Sample) -> Array:
    """The squared first-order change in the loss without a filter (Molchanov et al., 2019)."""
    indices = {id(weight): index for index, weight in enumerate(model.weights)}
    task_extras(sample.task).attach(model)

    def products(batch: Tensors) -> list[tf.Tensor]:
        weights = [tf.convert_to_tensor(weight) for weight in model.weights]
        kernels = [weights[indices[id(call.operation.kernel)]] for call in channels.producers]
        with tf.GradientTape() as tape:
            tape.watch(kernels)
            losses = sample.task.losses(batch, forward(model, weights, nest(batch, "inputs")))
            loss = tf.add_n(list(losses.values()))
        gradients = tape.gradient(loss, kernels, unconnected_gradients="zero")
        return list(map(tf.multiply, kernels, gradients))

    importance, graph = np.zeros(len(channels)), Graph(products)
    for batch in sample.batches:
        for (layer, _, outputs), product in zip(channels.producers, graph(batch), strict=True):
            importance[channels.of(outputs[0])] += np.square(_by_channel(layer, product.numpy()))
    return importance
