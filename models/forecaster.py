import keras
from keras import layers

from runner.core.constraints import Count, Fraction, NonNegative
from runner.core.spec import Spec

from .checks import require_target


def forecaster(
    spec: Spec, *, widths: list[Count], dropout: Fraction, mixes: Count, lasso: NonNegative
) -> keras.Model:
    """A linear map from each target's window to its horizon, which starts as the last value.

    It sees a window less its own mean, so it can follow a series to levels that training never had.
    """
    require_target(spec, "forecaster", "future", data="series")
    horizon, targets = spec.output_shape
    inputs = keras.Input(spec.input_shape)
    own = layers.Permute((2, 1))(_centre(inputs[:, :, :targets]))
    changes = [layers.Dense(horizon, kernel_initializer="zeros", name="linear")(own)]
    if widths:
        x = own
        for width in widths:
            x = layers.Dropout(dropout)(layers.Dense(width, "gelu")(x))
        changes.append(layers.Dense(horizon, kernel_initializer="zeros")(x))
    if spec.input_shape[1] > targets:
        effect = _effect_of(inputs[:, :, targets:], targets * horizon, mixes, lasso)
        changes.append(layers.Reshape((targets, horizon))(effect))
    outputs = layers.Permute((2, 1))(layers.Add()(changes)) + inputs[:, -1:, :targets]
    return keras.Model(inputs, outputs, name="forecaster")


def _centre(windows: keras.KerasTensor) -> keras.KerasTensor:
    return windows - layers.GlobalAveragePooling1D(keepdims=True)(windows)


def _effect_of(
    others: keras.KerasTensor, outputs: int, mixes: int, lasso: float
) -> keras.KerasTensor:
    """The other columns are easy to overfit, so a lasso keeps only their clear effects."""
    mix = layers.Dense(
        min(mixes, others.shape[-1]), use_bias=False, kernel_constraint="unit_norm", name="mix"
    )
    x = layers.Flatten()(_centre(mix(others)))
    scale = x.shape[-1] ** -0.5  # Or each update would move the forecast far.
    return layers.Dense(
        outputs,
        use_bias=False,
        kernel_initializer="zeros",
        kernel_regularizer=keras.regularizers.L1(lasso * scale / outputs),
        name="others",
    )(layers.Rescaling(scale)(x))
