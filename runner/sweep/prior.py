"""`sweep.from`: an earlier sweep's results, restated in the space of a new search."""

from dataclasses import replace
from pathlib import Path

from runner.artifacts.references import find_folder
from runner.config.dimensions import Choice, is_number
from runner.config.settings import Settings
from runner.config.tree import Tree
from runner.errors import ConfigError, TrialrunError
from runner.store.folder import SweepFolder
from runner.store.home import Home
from runner.sweep.plan import SweepPlan
from runner.sweep.ranking import Leaderboard
from runner.sweep.space import Point, setting_in
from runner.sweep.trial_table import TrialTable, read_trial_table


def with_prior(plan: SweepPlan, settings: Settings) -> SweepPlan:
    """The plan with what it needs of the earlier sweep, which may then be deleted."""
    assert settings.sweep
    ref = settings.sweep.earlier
    if ref is None:
        return replace(plan, prior={})
    if settings.sweep.method == "grid":
        raise ConfigError(f"sweep.from={ref} is for a search. Add sweep=tpe.")
    # A rerun means the same sweep by `last` as the original did.
    meant = plan.prior["sweep"] if plan.prior.get("typed") == ref else ref
    try:
        folder = find_folder(Home(Path(settings.home)), meant, uri=settings.tracking.uri)
        if not isinstance(folder, SweepFolder):
            raise ConfigError(f"{folder.ref} is a single run. Name a sweep.")
        prior = _restate(read_trial_table(folder), plan, settings)
    except TrialrunError as error:
        raise type(error)(f"sweep.from: {error}") from error
    return replace(plan, prior={"typed": ref, "sweep": str(folder.path), **prior})


def _restate(earlier: TrialTable, plan: SweepPlan, settings: Settings) -> Tree:
    """`best` is the point to try first, and `results` are what the sampler learns from."""
    if list(earlier.objectives) != settings.objective.all:
        goals = earlier.objectives
        raise ConfigError(
            "that sweep had another objective, so its scores do not compare. Use "
            f"'objective.metric=[{','.join(goal.metric for goal in goals)}]' "
            f"'objective.mode=[{','.join(goal.mode for goal in goals)}]'."
        )
    board = Leaderboard(earlier)
    if board.leader is None:
        raise ConfigError("that sweep has no result yet. Resume it first.")
    results = []
    for digest, candidate in earlier.candidates.items():
        # A key that was fixed then is left out, or the sampler would flee from its one value.
        point = {key: value for key, value in candidate.settings.items() if key in plan.varied}
        # A score is of no use if it may be owed to a value that is now out of range.
        is_inside = all(value in plan.axes[key].dimension for key, value in point.items())
        if point and is_inside and any(trial.is_at_rest for trial in candidate.trials):
            results.append({"point": point, "scores": earlier.scores(candidate), "digest": digest})
    tree = board.leader.trials[0].folder.config().tree
    best = {key: board.leader.settings.get(key, setting_in(tree, key)) for key in plan.varied}
    return {"best": _move_inside(best, plan), "results": results}


def _move_inside(values: Point, plan: SweepPlan) -> Point:
    """The nearest values in the space. One that has no nearest is left for the search to draw."""
    point = {}
    for key, value in values.items():
        dimension = plan.axes[key].dimension
        if value in dimension:
            point[key] = value
        elif is_number(value) and not isinstance(dimension, Choice):
            point[key] = dimension.nearest(value)
        elif is_number(value) and all(map(is_number, dimension.bounds)):
            point[key] = min((abs(other - value), other) for other in dimension.bounds)[1]
    return point
