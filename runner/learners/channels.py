"""Following each channel through a model, to find which can be removed, and only together."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import keras
import numpy as np
from keras import layers
from scipy.cluster.hierarchy import DisjointSet

from runner.core.source import Array
from runner.learners.graphs import calls_in
from runner.learners.kernels import DEPTHWISE, output_axis
from runner.nn.flops import TRANSPOSED, Call
from runner.nn.keras_internals import operation_classes
from runner.nn.variables import values_of

_FIXED = 0  # The channel that every channel which must stay is tied to.
_PRODUCERS = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D, *TRANSPOSED)
_JOINERS = (layers.Concatenate, *operation_classes("numpy:Concatenate"))
_MERGERS = (
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Maximum, *_JOINERS),
    *operation_classes("numpy:Add", "numpy:Subtract", "numpy:Multiply"),
)
_CHANNEL_BY_CHANNEL = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.Identity),
    *(layers.Dropout, layers.GaussianNoise, layers.BatchNormalization, *DEPTHWISE),
    *operation_classes("nn:Relu"),
    *(
        getattr(layers, f"{kind}{rank}D")
        for rank in (1, 2, 3)
        for kind in (
            *("MaxPooling", "AveragePooling", "GlobalMaxPooling", "GlobalAveragePooling"),
            *("UpSampling", "Cropping", "ZeroPadding", "SpatialDropout"),
        )
    ),
)


class Channels:
    """Every index along a tensor's last axis has a number, which it keeps from layer to layer."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._ties = model, DisjointSet([_FIXED])
        self._numbers: dict[int, Array] = {}
        self.followed: dict[str, Call] = {}
        self.left_whole: list[str] = []
        """The layers that cannot be followed. What goes into them and comes out of them stays."""
        calls = list(calls_in(model))
        uses = Counter(call.operation.name for call in calls)
        for call in calls:
            operation = call.operation
            numbers = self._follow(call) if uses[operation.name] == 1 else None
            if numbers is None:
                self._keep(call.inputs)
                self.left_whole.append(f"{operation.name} ({type(operation).__name__})")
            else:
                self._numbers[id(call.outputs[0])], self.followed[operation.name] = numbers, call
        self._keep(model.outputs)
        self.producers = [
            call for call in self.followed.values() if type(call.operation) in _PRODUCERS
        ]

    def of(self, tensor: keras.KerasTensor) -> Array:
        width = (tensor.shape[-1] if tensor.shape else None) or 1
        return self._numbers.get(id(tensor), np.full(width, _FIXED))

    def masks_at(self, call: Call, kept: Array) -> tuple[Array, Array]:
        """Which of a call's input channels are kept, and which of its output channels."""
        return kept[self.of(call.inputs[0])], kept[self.of(call.outputs[0])]

    def _keep(self, tensors: Sequence[keras.KerasTensor]) -> None:
        for tensor in tensors:
            for number in set(self.of(tensor).tolist()):
                self._ties.merge(number, _FIXED)

    def _follow(self, call: Call) -> Array | None:
        layer, kind, inputs = call.operation, type(call.operation), list(map(self.of, call.inputs))
        if not _treats_channels_alike(call):
            return None
        if kind in _PRODUCERS:
            new = np.arange(call.outputs[0].shape[-1]) + len(self._ties)
            for number in new.tolist():
                self._ties.add(number)
            return new
        if kind in _CHANNEL_BY_CHANNEL:
            return inputs[0]
        if kind is layers.Flatten and None not in call.inputs[0].shape[1:]:
            return np.tile(inputs[0], math.prod(call.inputs[0].shape[1:-1]))
        if kind in _JOINERS and _is_last(layer.axis, call):
            return np.concatenate(inputs)
        if kind in _MERGERS and len(inputs) > 1 and len(set(map(len, inputs))) == 1:
            for first, *others in np.stack(inputs, 1).tolist():
                for other in others:
                    self._ties.merge(first, other)
            return inputs[0]
        return None

    def families(self) -> list[list[list[int]]]:
        """The sets of tied channels that can go, grouped by the layers that make them."""
        producer_of = {
            number: index
            for index, call in enumerate(self.producers)
            for number in self.of(call.outputs[0]).tolist()
        }
        removable = (sorted(tied) for tied in self._ties.subsets() if _FIXED not in tied)
        grouped = defaultdict(list)
        for tied in sorted(removable):
            grouped[frozenset(map(producer_of.get, tied))].append(tied)
        return list(grouped.values())

    def __len__(self) -> int:
        return len(self._ties)

    def rebuilt(self, kept: Array) -> keras.Model:
        """The model with only the channels whose numbers are true in `kept`."""
        calls = self.followed.items()
        followed = {name: call for name, call in calls if isinstance(call.operation, keras.Layer)}

        def narrower(operation: keras.Operation) -> keras.Operation:
            if (call := followed.get(operation.name)) is None:
                return operation
            config, width = operation.get_config(), int(kept[self.of(call.outputs[0])].sum())
            sizes = {key: width for key in ("units", "filters") if config.get(key)}
            return type(operation).from_config(config | sizes)

        model = keras.models.clone_model(self._model, clone_function=narrower)
        for name, call in followed.items():
            layer, masks = call.operation, self.masks_at(call, kept)
            values = [_drop_channels(layer, array, *masks) for array in values_of(layer.weights)]
            model.get_layer(name).set_weights(values)
        return model


def _drop_channels(layer: keras.Layer, values: Array, inputs: Array, outputs: Array) -> Array:
    axis = output_axis(layer, values)
    values = values.compress(outputs, axis)
    mixes_channels = values.ndim > 1 and type(layer) in _PRODUCERS
    return values.compress(inputs, -3 - axis) if mixes_channels else values


def _is_last(axis: int, call: Call) -> bool:
    return axis in (-1, len(call.outputs[0].shape) - 1)


def _treats_channels_alike(call: Call) -> bool:
    layer = call.operation
    activation = getattr(getattr(layer, "activation", None), "__name__", "")
    return (
        getattr(layer, "data_format", None) != "channels_first"
        and getattr(layer, "groups", 1) == getattr(layer, "depth_multiplier", 1) == 1
        and not getattr(layer, "noise_shape", None)
        and (type(layer) is not layers.BatchNormalization or _is_last(layer.axis, call))
        and activation not in ("glu", "sparsemax")
        and ("softmax" not in activation or type(layer) in _PRODUCERS)
    )
