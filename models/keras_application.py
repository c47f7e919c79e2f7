import inspect
from typing import Any, Literal

import keras

from runner.core.constraints import Count, Fraction
from runner.core.spec import Spec
from runner.errors import ConfigError, DataError, did_you_mean

from .checks import require_images

_SMALLEST_SIDE = 32
# These begin by scaling pixels from 0 to 255 down, with or without pretrained weights.
_WITH_OWN_SCALING = ("MobileNetV3", "EfficientNet", "ConvNeXt")


def keras_application(
    spec: Spec,
    *,
    name: str,
    weights: str | None,
    preprocess: bool | Literal["auto"] | None,
    size: Count | None,
    dropout: Fraction,
    options: dict[str, Any],
) -> keras.Model:
    """A network from `keras.applications`. Its preprocessing is part of the model."""
    require_images(spec, "keras_application")
    known = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    if name not in known:
        raise ConfigError(
            f"model.name={name} is not a Keras application. {did_you_mean(name, known)}"
        )
    inputs = x = keras.Input(spec.input_shape)
    if size is None and min(spec.input_shape[:2]) < _SMALLEST_SIDE:
        size = _SMALLEST_SIDE
    if size:
        x = keras.layers.Resizing(size, size)(x)
    if spec.input_shape[2] == 1:
        x = keras.layers.Concatenate()([x, x, x])
    if preprocess == "auto":
        scales = name.startswith(_WITH_OWN_SCALING) and options.get("include_preprocessing", True)
        preprocess = bool(weights or scales)
    if preprocess or (preprocess is None and weights):
        module: Any = inspect.getmodule(known[name])
        x = module.preprocess_input(keras.layers.Rescaling(255.0)(x))  # It expects 0 to 255.
    try:
        base = known[name](
            include_top=False, weights=weights, input_shape=x.shape[1:], pooling="avg", **options
        )
    except Exception as error:
        if "URL fetch failure" not in str(error):  # Keras has no class for it.
            raise
        raise DataError(
            f"{error}. Fetch that file elsewhere, and name it with model.weights=FILE."
        ) from error
    if not weights:
        # Its own momentum, up to 0.999, leaves the statistics far behind in a short run.
        for layer in base.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = min(layer.momentum, 0.9)
    x = keras.layers.Dropout(dropout)(base(x))
    logits = keras.layers.Dense(spec.outputs, name="logits")(x)
    return keras.Model(inputs, logits, name="application")
