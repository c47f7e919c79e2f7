"""Searching small data over folds, since one small validation split picks its winner by luck."""

import math
from collections.abc import Sequence
from dataclasses import replace

from runner.config.config import Config
from runner.config.dimensions import Choice
from runner.config.overrides import Override
from runner.config.tree import is_under
from runner.sweep.plan import SweepPlan
from runner.sweep.space import FOLD, Axis
from runner.workers.jobs import Done

FOLDS = 5
_MOST_EXAMPLES = 10_000
# Beyond these, as for photos or a pretrained model, a training is too slow to do five times.
_MOST_INPUT_VALUES, _MOST_WEIGHTS = 10_000_000, 2_000_000
_FEWEST_CONFIGS = 10
_DEFAULT_VAL_FRACTION = 0.15
_ADDED = Override("data.folds", FOLDS, "++")


def with_folds(plan: SweepPlan, config: Config, checked: Done) -> SweepPlan | None:
    """A new search's plan over folds, if its data is small and the user has chosen no split."""
    settings, data = config.settings, config.tree["data"]
    assert settings.sweep
    typed = [*plan.axes, *(override.key for override in plan.fixed)]
    is_ours_to_choose = (
        data.get("folds", True) is None
        and data.get("val_fraction") == _DEFAULT_VAL_FRACTION
        and not any(is_under(key, "data.folds", FOLD, "data.val_fraction") for key in typed)
        # The built-in data sets keep the split that their published scores are of.
        and settings.choices["data"] not in ("digits", "fashion_mnist")
        # Those weights may have been trained on the other folds.
        and not (settings.train.init_from or settings.distill.teacher)
    )
    confirmed = settings.sweep.confirm if isinstance(settings.sweep.confirm, int) else 0
    trainings = _FEWEST_CONFIGS * len(plan.seeds) + 2 * confirmed
    is_worth_it = (
        0 < checked.examples <= _MOST_EXAMPLES
        and checked.examples * checked.input_values <= _MOST_INPUT_VALUES
        and checked.weights <= _MOST_WEIGHTS
        and settings.objective.first.metric.startswith("val/")
        and (settings.sweep.budget or math.inf) >= FOLDS * trainings
    )
    if not (is_ours_to_choose and is_worth_it):
        return None
    folds = Axis(FOLD, Choice([*range(FOLDS)]), f"range({FOLDS})")
    return replace(plan, fixed=[*plan.fixed, _ADDED], axes=plan.axes | {FOLD: folds})


def can_score_folds(config: Config, whole: Sequence[Done], folds: Sequence[Done]) -> bool:
    """A fold that lacks a class has no AUC, and so draws a warning that one split does not."""
    if not any("auc" in metric for metric in config.settings.objective.metric):
        return True
    return max(len({*one.warnings}) for one in folds) <= max(len({*one.warnings}) for one in whole)


def has_added_folds(plan: SweepPlan) -> bool:
    """Whether its folds come from `with_folds`, and so are no part of the user's config."""
    return _ADDED in plan.fixed and FOLD in plan.axes


def without_added_folds(plan: SweepPlan) -> SweepPlan:
    """The plan as it was before its data was looked at, so that `with_folds` decides anew."""
    if not has_added_folds(plan):
        return plan
    return replace(
        plan,
        axes={key: axis for key, axis in plan.axes.items() if key != FOLD},
        fixed=[override for override in plan.fixed if override != _ADDED],
        earlier_folds=[],
        data_digests={},
        data_pins={},
    )
