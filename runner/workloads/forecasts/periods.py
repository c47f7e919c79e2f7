"""Splitting series by time: the examples of each period, and the units they are scored in."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from runner.core.source import SPLITS, Array, Split
from runner.errors import ConfigError, DataError
from runner.workloads.forecasts.series import Series, with_usual_spread

_FEWEST_DEFAULT_STEPS = 24
_HORIZONS_IN_A_WINDOW, _SEASONS_IN_A_WINDOW = 3, 2
_SHARE_BEFORE_TRAINING = 0.3
# Beyond these multiples, a series has outgrown its training period, as an item launched later has.
_OUTGROWN_SPREAD, _OUTGROWN_CHANGE = 3, 10
_LEAST_UNIT = 0.01


def find_cuts(series: Series, horizon: int, val_fraction: float, test_fraction: float) -> Array:
    """The first steps of the validation and the test period, which all series share.

    A held-out period is at least one horizon long, or nothing in it could be scored. If two leave
    no horizon to train on, there is no test period.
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
    if val_fraction and test_fraction and starts[-1] - steps[0] <= horizon:
        return find_cuts(series, horizon, val_fraction, 0)
    return np.array(starts[::-1])


def default_window(
    series: Series, cuts: Array, horizon: int, given_season: int | None, max_gap: int | None
) -> int:
    """Three horizons or two seasons, in whole seasons. Less, if that costs half the examples."""
    season = given_season or series.frequency.longest_season
    wanted = max(
        _HORIZONS_IN_A_WINDOW * horizon, _SEASONS_IN_A_WINDOW * season, _FEWEST_DEFAULT_STEPS
    )
    room = series.history[series.steps < cuts[0]] - horizon
    most = int(np.median(room[room > 0])) if (room > 0).any() else 1
    shortest = given_season or series.frequency.season
    if max_gap is None and shortest < room.max(initial=0) + horizon:  # Padded, it sees a season.
        most = max(most, shortest)
    window = min(wanted + -wanted % season, most)
    return window - window % season or window


def has_future(series: Series, window: int, horizon: int, max_gap: int | None) -> Array:
    """Whether a value follows each step within the horizon. A `max_gap` needs whole windows."""
    last, seen = series.last_within(horizon), np.cumsum(series.observed.any(1))
    is_unbroken = (last - np.arange(len(last)) == horizon) & (
        series.history[last] >= window + horizon
    )
    return np.asarray((seen[last] > seen) & (is_unbroken | (max_gap is None)))


def has_past(series: Series, window: int) -> Array:
    """Whether each step has a window behind it or, in a short series, a fair part of one."""
    share = _SHARE_BEFORE_TRAINING * series.history[series.ends][series.series]
    return np.asarray(series.history >= np.minimum(window, share))


def split_examples(
    series: Series, is_usable: Array, cuts: Array, window: int, horizon: int
) -> dict[Split, Array]:
    """The last input step of each example. Its targets all lie in its split's period.

    Short histories are padded, so the examples that are held out do not depend on the window.
    """
    first, last = (cuts.searchsorted(series.steps + ahead, "right") for ahead in (1, horizon))
    fits = series.steps + horizon <= series.steps[series.ends][series.series]
    is_example = is_usable & fits & (first == last)
    ends = {split: np.flatnonzero(is_example & (first == i)) for i, split in enumerate(SPLITS)}
    if (is_long := has_past(series, window)[ends["train"]]).any():
        ends["train"] = ends["train"][is_long]
    return ends


def require_examples(
    series: Series, cuts: Array, ends: Mapping[Split, Array], horizon: int
) -> None:
    period = cuts.searchsorted(series.steps, "right")
    for index, split in enumerate(SPLITS):
        count = len(np.unique(series.steps[period == index]))
        if (count or (index == 0 and cuts[0] < cuts[1])) and not len(ends[split]):
            raise DataError(
                f"There is no {split} example. One needs some history, and then a horizon of "
                f"{horizon:,} steps inside the {split} period. The data comes {series.frequency}, "
                f"and that period has {count:,} steps. Lower data.horizon, change "
                "data.val_fraction and data.test_fraction, or leave out any data.max_gap."
            )


def fit_scales(series: Series, is_training: Array) -> tuple[Array, Array]:
    """The mean and the spread of each series' targets in the training period.

    One that outgrows that spread takes the whole file's, or its errors would swamp all others.
    """
    mean, spread = series.moments(is_training | (np.diff(series.series, prepend=-1) != 0))
    _, whole = series.moments(np.ones_like(is_training))
    spread = np.where(whole <= _OUTGROWN_SPREAD * spread, spread, whole)
    return np.nan_to_num(mean), with_usual_spread(spread)


def fit_mase_units(series: Series, is_training: Array, season: int, scale: Array) -> Array:
    """The seasonal naive forecast's mean error in the training period, as a share of `scale`.

    With less than a season of such errors it is the whole file's. It is 1 for a series that has
    outgrown it or has no such error, since a tiny unit would swamp all other series.
    """
    earlier = series.last_within(-season)
    is_pair = (series.series[earlier] == series.series) & (
        series.steps[earlier] == series.steps - season
    )
    values = np.where(series.observed, series.targets, np.nan)
    errors = np.where(is_pair[:, None], np.abs(values - values[earlier]), np.nan)
    whole = pd.DataFrame(errors).groupby(series.series).mean()
    early = pd.DataFrame(np.where(is_training[:, None], errors, np.nan)).groupby(series.series)
    units = early.mean().where(early.count() >= season, whole)
    shares = units.where(whole < _OUTGROWN_CHANGE * units).to_numpy() / scale
    return np.asarray(np.nan_to_num(shares, nan=1).clip(_LEAST_UNIT))
