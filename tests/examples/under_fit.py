"""A recipe of the gallery under Keras's `fit`, from a run's first weights and on its batches."""

import importlib
import math

import keras
import numpy as np
import tensorflow as tf

from runner.config.targets import instantiate
from runner.core.batch import nest
from runner.core.source import ModelNeeds, source_extras
from runner.factory.parts import context_of, open_source
from runner.store.folder import Folder

BATCH_SIZE = 64


def splits_of(module):
    return importlib.import_module(module).data()


def as_dataset(split):
    if isinstance(split, tf.data.Dataset):
        return split
    lists_as_tuples = keras.tree.lists_to_tuples(split)
    return tf.data.Dataset.from_tensor_slices(lists_as_tuples).batch(BATCH_SIZE)


def epoch_length(split):
    if isinstance(split, tf.data.Dataset):
        return sum(1 for _ in split)
    return math.ceil(len(keras.tree.flatten(split)[0]) / BATCH_SIZE)


def first_inputs(split):
    return keras.utils.unpack_x_y_sample_weight(next(as_dataset(split).as_numpy_iterator()))[0]


def save_inputs(file, inputs):
    """As a user would write them for `predict`: each array under its input's name."""
    if isinstance(inputs, tuple):
        inputs = dict(zip(map(str, range(len(inputs))), inputs, strict=True))
    named = inputs if isinstance(inputs, dict) else {"x": inputs}
    np.savez(file, **{name: a.astype(str) if a.dtype == object else a for name, a in named.items()})


def _common_spec(*arrays):
    sizes = map(set, zip(*(array.shape for array in arrays), strict=True))
    shape = [size.pop() if len(size) == 1 else None for size in sizes]
    return tf.TensorSpec(shape, tf.as_dtype(arrays[0].dtype))


class Replay:
    """Only the training batches come from trialrun, so a change to the data shows in `val_loss`."""

    def __init__(self, run, first_weights, splits):
        self._settings = settings = Folder(run.path).config().settings
        self._first_weights, self._splits = first_weights, splits
        source = open_source(settings.data, context_of(settings, settings.pinned.data))
        source = source_extras(source).for_model(ModelNeeds(is_compiled=True))
        stream = source.stream(step=0, batch_size=settings.train.batch_size, seed=settings.seed)
        taken = stream.take(run.step)
        self._batches = [
            keras.utils.pack_x_y_sample_weight(
                *(
                    nest({key: values[step] for key, values in taken.items()}, part)
                    for part in ("inputs", "targets", "weights")
                )
            )
            for step in range(run.step)
        ]

    def fit(self, seed=0, **arguments):
        """The trained model, with its `history`."""
        settings, val = self._settings, self._splits.get("val")
        keras.utils.set_random_seed(seed)
        model = instantiate("model", settings.model)
        if not model.weights:
            model(first_inputs(self._splits["train"]))
        model.set_weights(self._first_weights)
        signature = keras.tree.map_structure(_common_spec, *self._batches)
        model.fit(
            tf.data.Dataset.from_generator(lambda: self._batches, output_signature=signature),
            validation_data=None if val is None else as_dataset(val),
            steps_per_epoch=settings.pinned.steps_per_epoch,
            epochs=len(self._batches) // settings.pinned.steps_per_epoch,
            callbacks=[instantiate("hooks", hook) for hook in settings.hooks.values()],
            shuffle=False,
            verbose=0,
            **arguments,
        )
        return model
