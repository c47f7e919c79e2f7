from collections.abc import Mapping

import keras
from keras import KerasTensor, layers, ops

from runner.core.constraints import Count, Fraction, NonNegative
from runner.core.spec import Spec

from .checks import require_target

# With fewer series than this, an MLP learns them by heart and a linear map does better.
_FEWEST_SERIES_FOR_AN_MLP = 20
_WIDTHS = [128, 128]
# A holiday can be many standard deviations from the usual, and a weight moves only so far in a run.
_KNOWN_GAIN = 4.0


def forecaster(
    spec: Spec, *, widths: list[Count] | None, dropout: Fraction, mixes: Count, lasso: NonNegative
) -> keras.Model:
    """Maps each target's window to its horizon, and starts as a naive forecast.

    With named inputs it is two such networks, side by side: one that is scored, and one that also
    learns from the held-out periods, and forecasts.
    """
    require_target(spec, "forecaster", "future", data="series")
    horizon, targets = spec.output_shape
    if widths is None:
        widths = _WIDTHS if spec.table.get("series", 0) >= _FEWEST_SERIES_FOR_AN_MLP else []

    def network(given: Mapping[str, KerasTensor], suffix: str = "") -> KerasTensor:
        history = given["history"]
        if "known" in given:  # Its effect is taken out of the past, and added to the future.
            weigh = layers.Dense(targets, use_bias=False, kernel_initializer="zeros")
            known = weigh(given["known"]) * _KNOWN_GAIN
            history = history - known[:, :-horizon]
        # Less its own mean, a window can follow a series to levels that training never had.
        own = layers.Permute((2, 1))(_centre(history, given.get("observed")))
        changes = [layers.Dense(horizon, kernel_initializer="zeros", name=f"linear{suffix}")(own)]
        if widths:
            x, spread = _normalise(own, given) if spec.table else (own, None)
            for width in widths:
                x = layers.Dropout(dropout)(layers.Dense(width, "gelu")(x))
            x = layers.Dense(horizon, kernel_initializer="zeros")(x)
            changes.append(x if spread is None else x * spread)
        if "columns" in given:
            penalty = lasso / 2 if spec.table else lasso  # Each network has half of the loss.
            effect = _effect_of(given["columns"], targets * horizon, mixes, penalty, suffix)
            changes.append(layers.Reshape((targets, horizon))(effect))
        start = _naive(history, spec.table.get("season", 0), horizon)
        outputs = layers.Permute((2, 1))(layers.Add()(changes)) + start
        if "known" in given:
            outputs += known[:, -horizon:]
        if not spec.table:
            return outputs
        # A series that has never moved, such as an unsold item, gets no share of others' effects.
        has_moved = ops.max(ops.abs(given["history"]), 1, keepdims=True) > 1e-6
        return outputs * ops.cast(has_moved, outputs.dtype)

    if not spec.table:
        window = keras.Input(spec.input_shape)
        others = {"columns": window[:, :, targets:]} if spec.input_shape[1] > targets else {}
        outputs = network({"history": window[:, :, :targets]} | others)
        return keras.Model(window, outputs, name="forecaster")
    shapes = {key.removeprefix("inputs/"): one.shape for key, one in spec.input_fields.items()}
    inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
    outputs = ops.stack([network(inputs), network(inputs, "_latest")], 1)
    return keras.Model(inputs, outputs, name="forecaster")


def _naive(history: KerasTensor, season: int, horizon: int) -> KerasTensor:
    """The mean of the window's seasons, or with no season its last value.

    Training is slow to undo a start's noise where the seasons are much larger than that.
    """
    if not season:
        return history[:, -1:]
    count = history.shape[1] // season
    seasons = layers.Reshape((count, season, history.shape[2]))(history[:, -count * season :])
    return ops.tile(ops.mean(seasons, 1), (1, -(-horizon // season), 1))[:, :horizon]


def _centre(windows: KerasTensor, observed: KerasTensor | None = None) -> KerasTensor:
    if observed is None:
        return windows - layers.GlobalAveragePooling1D(keepdims=True)(windows)
    total, count = (ops.sum(one, 1, keepdims=True) for one in (windows * observed, observed))
    return windows - total / ops.maximum(count, 1.0)


def _normalise(
    own: KerasTensor, given: Mapping[str, KerasTensor]
) -> tuple[KerasTensor, KerasTensor]:
    """An MLP's inputs and their unit, which is the window's own spread, so that all look alike."""
    steps = ops.abs(own[:, :, 1:] - own[:, :, :-1])
    total = ops.sum(steps, -1, keepdims=True) + 0.3 * ops.sum(ops.abs(own), -1, keepdims=True)
    spread = total / own.shape[-1] + 1e-4
    # Growth and seasons are often shares of the level.
    level = ops.expand_dims(ops.abs(ops.mean(given["history"], 1) - given["zero"]), -1)
    is_filled = 1 - layers.Permute((2, 1))(given["observed"])
    return layers.Concatenate()([own / spread, is_filled, 3 * spread / (level + spread)]), spread


def _effect_of(
    others: KerasTensor, outputs: int, mixes: int, lasso: float, suffix: str
) -> KerasTensor:
    """The other columns are easy to overfit, so a lasso keeps only their clear effects."""
    mix = layers.Dense(
        min(mixes, others.shape[-1]),
        use_bias=False,
        kernel_constraint="unit_norm",
        name=f"mix{suffix}",
    )
    x = layers.Flatten()(_centre(mix(others)))
    scale = x.shape[-1] ** -0.5  # Or each update would move the forecast far.
    return layers.Dense(
        outputs,
        use_bias=False,
        kernel_initializer="zeros",
        kernel_regularizer=keras.regularizers.L1(lasso * scale / outputs),
        name=f"others{suffix}",
    )(layers.Rescaling(scale)(x))
