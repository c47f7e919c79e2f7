"""Random and TPE search: drawing points with Optuna, from a study made of the trials so far."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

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
    params = {}
    for key, value in point.items():
        dimension = axes[key].dimension if key in axes else None
        # The config as it stands may lie outside the space.
        if dimension is None or value not in dimension:
            continue
        if isinstance(dimension, Choice):  # 0 and 0.0 are one value, with two spellings.
            value = spell(dimension.values[dimension.values.index(value)])
        params[key] = value
    return params


class Search:
    """Draws configs. It remembers nothing, so what it draws follows from the trials alone."""

    def __init__(self, table: TrialTable, settings: SweepSettings) -> None:
        self._table, self._plan, self._settings = table, table.plan, settings
        axes = [*self._plan.group_axes, *self._plan.settings_axes]
        self._distributions = {axis.key: distribution_of(axis.dimension) for axis in axes}
        self._earlier = self._plan.prior.get("results", [])
        self._is_exhausted = False

    def draw(self) -> Candidate | None:
        """A new config, unless `sweep.trials` have been tried, or all that there are."""
        table = self._table
        may_win = any(map(table.may_win, table.candidates.values()))
        has_enough = may_win and len(table.candidates) >= (self._settings.trials or math.inf)
        if self._is_exhausted or has_enough:
            return None
        if (candidate := self._draw()) is None:
            say("The search has tried every config that it can find.")
            self._is_exhausted = True
        return candidate

    def _draw(self) -> Candidate | None:
        known, refusal = len(self._table.candidates), None
        for point, unwanted in self._proposals(known):
            try:
                digest = self._plan.digest(point)
            except ConfigError as error:  # Values that are each allowed may not be so together.
                refusal = error
                continue
            if digest not in self._table.candidates and digest not in unwanted:
                return self._table.candidate_at(point)
        if refusal and not known:
            raise refusal
        return None

    def _proposals(self, number: int) -> Iterator[tuple[Point, Collection[str]]]:
        """Points in order of preference, each with the digests that would make it a repeat."""
        if number == 0 and self._plan.baseline is not None:
            yield self._plan.baseline, ()
        study = self._study()
        if self._plan.prior and number == int(self._plan.baseline is not None):
            # It is trained again, so that this sweep has a model at least as good.
            yield self._plan.applicable(self._ask(study, number, 0) | self._plan.prior["best"]), ()
        tried = {result["digest"] for result in self._earlier}
        seen = set()
        for attempt in range(_MOST_REDRAWS):
            point = self._plan.applicable(self._ask(study, number, attempt))
            if (spelt := spell(point)) not in seen:
                seen.add(spelt)
                yield point, tried

    def _study(self) -> optuna.Study:
        study, table = new_study(self._table.objectives), self._table
        if self._settings.method == "random":
            return study
        for result in self._earlier:
            study.add_trial(self._to_trial(result["point"], result["scores"]))
        for candidate in table.candidates.values():
            is_running = not all(trial.is_at_rest for trial in candidate.trials)
            scores = None if is_running else table.scores(candidate)
            study.add_trial(self._to_trial(candidate.settings, scores, is_running=is_running))
        return study

    def _to_trial(
        self, point: Point, scores: Sequence[float] | None, *, is_running: bool = False
    ) -> FrozenTrial:
        params = to_optuna(point, self._plan.axes)
        # TPE ignores a failed trial, and would come back to its region. A pruned one counts as bad.
        unscored = TrialState.RUNNING if is_running else TrialState.PRUNED
        return optuna.create_trial(
            state=TrialState.COMPLETE if scores else unscored,
            values=scores,
            params=params,
            distributions={key: self._distributions[key] for key in params},
        )

    def _ask(self, study: optuna.Study, number: int, attempt: int) -> Point:
        """A value for every axis, including those that turn out not to apply."""
        study.sampler = self._sampler(number, attempt)
        trial = study.ask(self._distributions)
        study.tell(trial, state=TrialState.FAIL)  # So that a redraw takes no account of it.
        axes = self._plan.axes
        return {
            key: _from_optuna(value, axes[key].dimension) for key, value in trial.params.items()
        }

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


def _from_optuna(drawn: Any, dimension: Dimension) -> Any:
    if isinstance(dimension, Choice):
        return next(value for value in dimension if spell(value) == drawn)
    # A range's listed number, without Optuna's rounding error.
    return dimension.nearest(drawn) if isinstance(dimension, Range) else drawn
