"""Splitting series by time, and choosing the windows of each split."""

import numpy as np

from runner.core.source import SPLITS, Array, Split
from runner.errors import ConfigError
from runner.workloads.forecasts.series import Series

_FEWEST_DEFAULT_STEPS = 24
_HORIZONS_IN_A_WINDOW, _SEASONS_IN_A_WINDOW = 3, 2


def periods(series: Series, horizon: int, val_fraction: float, test_fraction: float) -> Array:
    """Each step's index in `SPLITS`. All series are cut at the same times.

    A held-out period is at least one horizon long, or nothing in it could be scored.
    """
    if val_fraction + test_fraction >= 1:
        raise ConfigError(
            f"data.val_fraction={val_fraction} and data.test_fraction={test_fraction} leave "
            "nothing to train on. Make their sum less than 1."
        )
    steps = np.sort(series.steps)
    start, starts = steps[-1] + 1, []
    for fraction in (test_fraction, val_fraction):
        if fraction:
            earlier = int(np.searchsorted(steps, start))
            wanted = steps[max(0, earlier - max(1, round(fraction * len(steps))))]
            start = min(wanted, steps[max(0, earlier - 1)] + 1 - horizon)
        starts.append(start)
    return np.searchsorted(starts[::-1], series.steps, "right")


def default_window(series: Series, is_training: Array, horizon: int) -> int:
    """Three horizons or two seasons, in whole seasons. Less, if that costs half the examples."""
    season = series.frequency.season
    wanted = max(
        _HORIZONS_IN_A_WINDOW * horizon, _SEASONS_IN_A_WINDOW * season, _FEWEST_DEFAULT_STEPS
    )
    room = series.history[is_training] - horizon
    most = int(np.median(room[room > 0])) if (room > 0).any() else 1
    window = min(wanted + -wanted % season, most)
    return window - window % season or window


def window_ends(series: Series, period: Array, window: int, horizon: int) -> dict[Split, Array]:
    """The last input step of each example. Its targets all lie in its split's period."""
    ends = np.flatnonzero(series.history >= window + horizon) - horizon
    seen = np.cumsum(series.observed.any(1))
    ends = ends[(period[ends + 1] == period[ends + horizon]) & (seen[ends + horizon] > seen[ends])]
    return {split: ends[period[ends + 1] == index] for index, split in enumerate(SPLITS)}
