"""What resuming does to a sweep's plan: it may add trials, and never changes or drops one."""

from collections.abc import Sequence
from dataclasses import replace

from runner.config.compose import Composer
from runner.config.overrides import Override
from runner.config.resuming import changed_keys
from runner.errors import ConfigError
from runner.sweep.plan import Plan, data_key
from runner.sweep.preflight import Survey
from runner.sweep.space import FOLD, SEED


def resumed(earlier: Plan, composer: Composer, overrides: Sequence[Override]) -> Survey:
    before, plan = Survey.of(earlier), earlier.amended(composer, overrides)
    repeat = earlier.repeats[0]
    if SEED not in plan.axes and plan.seeds != earlier.seeds:
        raise ConfigError(
            f"To add a seed to this sweep, list them all: seed={repeat.seed},{plan.seeds[0]}."
        )
    for key in () if before.is_grid else plan.varied:
        if key not in earlier.axes or earlier.axes[key].dimension != plan.axes[key].dimension:
            raise ConfigError(
                f"The space of a search cannot change, but {key}={plan.axes[key].text} is new. "
                "For a new search with it, use rerun."
            )
    digests = dict(earlier.data_digests)
    for point in before.points:
        old, new = earlier.sweep_config(point, repeat), plan.sweep_config(point, repeat)
        changed_keys(old, new)
        if digest := digests.get(data_key(old)):  # The data may have moved, but not changed.
            digests[data_key(new)] = digest
    # Trials from before the folds were swept have the fold that was fixed.
    folds = (
        earlier.folds if FOLD in earlier.axes else [before.config.value(FOLD)] * (FOLD in plan.axes)
    )
    points = before.points if before.is_grid else []
    return Survey.of(
        replace(
            plan,
            earlier_points=points,
            earlier_seeds=earlier.seeds,
            earlier_folds=folds,
            data_digests=digests,
        )
    )
