"""Models whose own `fit` and `predict` preprocess raw input, as KerasHub's tasks do."""

import keras

from runner.core.batch import Nested
from runner.nn.keras_internals import overrides


def preprocesses(model: keras.Model) -> bool:
    """Whether `fit` takes raw input, which `preprocess_samples` turns into what `call` takes."""
    is_switched_off = getattr(model, "preprocessor", model) is None
    return hasattr(model, "preprocess_samples") and overrides(model, "fit") and not is_switched_off


class WithPreprocessing(keras.Model):  # type: ignore[misc]
    """Such a model, as one that is called with raw input."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name=f"raw_{model.name}", dtype="float32", autocast=False)
        self.model, self.built = model, True
        self.output_names = getattr(model, "output_names", None)

    def call(self, inputs: Nested, training: bool = False) -> Nested:
        prepared = keras.utils.unpack_x_y_sample_weight(self.model.preprocess_samples(inputs))
        return self.model(prepared[0], training=training)
