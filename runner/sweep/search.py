"""Random and TPE search: drawing points with Optuna, from a study rebuilt from the folders."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import TrialState

from runner.config.compose import accepts
from runner.config.dimensions import Choice, Dimension, Range
from runner.config.objective import Objective
from runner.config.overrides import spell
from runner.config.settings import SweepSettings
from runner.errors import ConfigError
from runner.sweep.space import Axis, Point
from runner.sweep.trial_table import Candidate, TrialTable
from runner.utils.randomness import generator
from runner.utils.terminal import say

_REDRAWS_BY_THE_MODEL = 3
_MOST_REDRAWS = 500


def new_study(objectives: Sequence[Objective], **options: Any) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ways = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}
    directions = [ways[objective.mode] for objective in objectives]
    return optuna.create_study(directions=directions, **options)


def distribution_of(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):  # By their spelling, since a choice may be a list.
        return CategoricalDistribution(list(dict.fromkeys(map(spell, dimension))))
    low, high = dimension.bounds
    step = abs(dimension.step) if isinstance(dimension, Range) and not dimension.log else None
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, dimension.log, int(step or 1))
    return FloatDistribution(low, high, dimension.log, step)


def to_optuna(point: Point, axes: Mapping[str, Axis]) -> dict[str, Any]:
    """A point's values on these axes, as `distribution_of` lists them."""
    return {
        key: spell(value) if isinstance(axes[key].dimension, Choice) else value
        for key, value in point.items()
        if key in axes
    }


class Search:
    def __init__(self, table: TrialTable, settings: SweepSettings) -> None:
        self._table, self._plan, self._settings = table, table.plan, settings
        self._study = new_study(table.objectives)
        self._asked: dict[Candidate, optuna.Trial] = {}
        for candidate in table.candidates.values():
            self._study.enqueue_trial(to_optuna(candidate.point, self._plan.axes))
            self._asked[candidate], _ = self._ask()
            self.tell(candidate)

    def __iter__(self) -> Iterator[Candidate]:
        """New configs until the budget is spent. Each is drawn only when it is needed."""
        while len(self._table.candidates) < (self._settings.trials or math.inf):
            if candidate := self._draw():
                yield candidate
            else:
                say("The search has tried every config that it can find.")
                return

    def tell(self, candidate: Candidate) -> None:
        """Pass on a config's score, if all its seeds are done."""
        if candidate not in self._asked or not self._table.is_complete(candidate):
            return
        trial = self._asked.pop(candidate)
        means = [candidate.mean(index) for index in range(len(self._table.objectives))]
        scores = [mean for mean in means if mean is not None and math.isfinite(mean)]
        if len(candidate.successes) == len(candidate.trials) and len(scores) == len(means):
            self._study.tell(trial, scores)
            return
        if len(means) == len(scores) == 1:
            trial.report(scores[0], min(seed.step for seed in candidate.trials))
        # TPE ignores a failed trial, and would come back to its region. A pruned one counts as bad.
        self._study.tell(trial, state=TrialState.PRUNED)

    def _draw(self) -> Candidate | None:
        known, refusal = len(self._table.candidates), None
        for attempt in range(_MOST_REDRAWS):
            self._study.sampler = self._sampler(known, attempt)
            trial, point = self._ask()
            try:
                candidate = self._table.candidate_at(point)
                if len(self._table.candidates) > known:
                    self._asked[candidate] = trial
                    return candidate
            except ConfigError as error:  # Values that are each allowed may not be so together.
                refusal = error
            self._study.tell(trial, state=TrialState.FAIL)
        if refusal and not known:
            raise refusal
        return None

    def _sampler(self, number: int, attempt: int) -> optuna.samplers.BaseSampler:
        # A sampler with one seed would repeat its first draws after a resume.
        seed = int(generator(self._settings.seed, "search", number, attempt).integers(2**32))
        if self._settings.method == "random" or attempt >= _REDRAWS_BY_THE_MODEL:
            return optuna.samplers.RandomSampler(seed)
        return optuna.samplers.TPESampler(
            seed=seed,
            n_startup_trials=self._settings.random_trials,
            constant_liar=True,
            multivariate=True,
        )

    def _ask(self) -> tuple[optuna.Trial, Point]:
        trial = self._study.ask()
        point = {axis.key: _suggest(trial, axis) for axis in self._plan.group_axes}
        tree = self._plan.tree_for(point)
        for axis in self._plan.settings_axes:
            if accepts(tree, axis.at(None)):
                point[axis.key] = _suggest(trial, axis)
        return trial, self._plan.applicable(point)


def _suggest(trial: optuna.Trial, axis: Axis) -> Any:
    key, dimension = axis.key, axis.dimension
    if isinstance(dimension, Choice):
        by_spelling = {spell(value): value for value in dimension}
        return by_spelling[trial.suggest_categorical(key, list(by_spelling))]
    span = distribution_of(dimension)
    if isinstance(span, IntDistribution):
        return trial.suggest_int(key, span.low, span.high, step=span.step, log=span.log)
    assert isinstance(span, FloatDistribution)
    drawn = trial.suggest_float(key, span.low, span.high, step=span.step, log=span.log)
    if isinstance(dimension, Range):  # The listed number, without Optuna's rounding error.
        return dimension[round((drawn - dimension.start) / dimension.step)]
    return drawn
