"""The parts of the calendar that a target depends on, such as the first of the month."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from runner.workloads.forecasts.frequency import DAY, HOUR, Frequency, from_months, to_months
from runner.workloads.tables.cells import Array
from runner.workloads.tables.columns import calendar_parts

Calendar = Mapping[str, Sequence[int]]
"""For each part, the values that get an input of their own."""

# For each part: the longest step that resolves it, and the days over which it is compared.
# The narrowest come first, or one holiday would make its whole month stand out.
_PARTS = {
    "hour": (12 * HOUR, 1),
    "weekday": (DAY, 7),
    "day of the month": (16 * DAY, 31),
    "days left in the month": (DAY, 31),
    "day of the year": (DAY, 31),
    "month": (183 * DAY, 364),
}
_CYCLES = ("hour", "weekday", "month")
_STANDARD_ERRORS = 5
_MOST_VALUES = 40


def choose_calendar(times: Array, targets: Array, frequency: Frequency, window: int) -> Calendar:
    """The values at which the targets keep differing from those around them, beyond chance."""
    means = pd.DataFrame(targets, pd.to_datetime(times, unit="ms")).groupby(level=0).mean()
    parts, chosen = _split(np.unique(times)), {}
    for name, (longest_step, days) in _PARTS.items():
        if frequency.duration > longest_step:
            continue
        values = parts[name]
        changes = means - means.rolling(f"{days}D", center=True).mean()
        # The steps of one day, or of one month, are a single piece of evidence.
        is_new = np.diff(values, prepend=-1) != 0
        runs = changes.groupby(is_new.cumsum()).mean().set_axis(values[is_new])
        alike = runs.groupby(level=0)
        effects = alike.quantile(0.5, "lower").clip(0) + alike.quantile(0.5, "higher").clip(None, 0)
        counts = alike.count()
        noise = (alike.var() * (counts - 1)).sum() / (counts - 1).clip(0).sum()
        scores = (effects**2 * counts.where(counts > 1) / (noise + 1e-6)).max(axis=1)
        found = scores[scores > _STANDARD_ERRORS**2].nlargest(_MOST_VALUES).index
        if name in _CYCLES and len(found):
            found = scores.index
        means -= effects.loc[found].reindex(values).fillna(0).to_numpy()
        is_in_window = name in _CYCLES and window * frequency.duration >= days * DAY
        if len(found) and not is_in_window:
            chosen[name] = sorted(found.tolist())
    return chosen


def encode_calendar(calendar: Calendar, times: Array) -> Array:
    """A 0 or a 1 for each chosen value, along a new last axis."""
    parts = _split(times) if calendar else {}
    marks = [parts[name][..., None] == values for name, values in calendar.items()]
    return np.concatenate([np.zeros((*times.shape, 0), bool), *marks], -1)


def _split(times: Array) -> dict[str, Array]:
    parts = calendar_parts(times / DAY)
    parts["day of the month"] = parts["day"]
    parts["day of the year"] = 31 * parts["month"] + parts["day"]
    parts["days left in the month"] = from_months(to_months(times) + 1) // DAY - times // DAY - 1
    return {name: parts[name].astype(int) for name in _PARTS}
