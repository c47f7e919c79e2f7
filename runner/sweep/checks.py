"""Finding all that is wrong with a sweep before its first trial starts."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.artifacts.formats import require_exportable
from runner.config.config import Config
from runner.config.marks import CheckedWith, Mark
from runner.config.objective import Objective
from runner.config.settings import keys_with, marks_of_type
from runner.config.tree import Tree, flatten, is_under
from runner.errors import ConfigError, DataError, TrialrunError
from runner.run.cluster import require_trusted_network
from runner.run.early_data import check_data_early
from runner.store.stages import Stages
from runner.sweep.plan import SweepPlan, data_key
from runner.sweep.space import FOLD, Axis, Point, label_of
from runner.sweep.trial_table import Trial, TrialTable
from runner.utils.redaction import redact_values
from runner.utils.terminal import say
from runner.workers.jobs import Check, Died, Done
from runner.workers.pool import Pool

_PARTS = [keys_with(part) for part in dict.fromkeys(dict(marks_of_type(CheckedWith)).values())]
_INNER_FRACTION = 0.381966


def probe_points(plan: SweepPlan) -> Iterator[Point]:
    """The points that check a search: every setting's bounds, under every choice of groups."""
    if plan.has_default_space:
        yield plan.baseline or {}
        # A default space has many keys. Moving them all at once takes far fewer builds.
        probes = {axis.key: _probes(axis) for axis in plan.settings_axes}
        for index in range(max(map(len, probes.values()))):
            yield plan.applicable({key: of[index % len(of)] for key, of in probes.items()})
        return
    groups = plan.group_axes
    for options in itertools.product(*(axis.dimension.bounds for axis in groups)):
        first = {axis.key: axis.dimension.bounds[0] for axis in plan.settings_axes}
        first |= {axis.key: option for axis, option in zip(groups, options, strict=True)}
        yield plan.applicable(first)
        for axis in plan.settings_axes:
            enabling = plan.enabling_values(axis.key)
            values = _probes(axis) if enabling else _probes(axis)[1:]  # `first` has the first.
            for value in values:
                yield plan.applicable(first | enabling | {axis.key: value})
    if plan.baseline is not None:
        yield plan.baseline


def _probes(axis: Axis) -> list[Any]:
    bounds = axis.dimension.bounds
    if math.isinf(axis.dimension.size):  # Its bounds may be whole, but its draws are not.
        return [*bounds, bounds[0] + _INNER_FRACTION * (bounds[1] - bounds[0])]
    return bounds


class CheckProblems:
    def __init__(self) -> None:
        self._points: dict[str, list[Point]] = {}
        self._exit_codes: set[int] = set()

    def add(self, message: str, point: Point, exit_code: int = ConfigError.exit_code) -> None:
        self._points.setdefault(message, []).append(point)
        self._exit_codes.add(exit_code)

    def __bool__(self) -> bool:
        return bool(self._points)

    def error(self) -> TrialrunError:
        kind = DataError if self._exit_codes == {DataError.exit_code} else ConfigError
        return kind(*(message + _where(points) for message, points in self._points.items()))


def _where(points: list[Point]) -> str:
    """What the refused points have in common."""
    common = {
        key: value
        for key, value in points[0].items()
        if all(point.get(key) == value for point in points)
    }
    return f" (With {label_of(common)}.)" if common else ""


def check_settings(
    plan: SweepPlan, points: Iterable[Point], problems: CheckProblems
) -> Iterator[tuple[Point, Config]]:
    """Yield the points whose settings are in range, with their configs."""
    repeats = plan.repeats
    for point in points:
        try:
            configs = [plan.sweep_config(point, repeat) for repeat in repeats]
            Config(redact_values(configs[0].tree)).require_secrets()
            require_trusted_network(configs[0])
        except ConfigError as error:
            for message in error.problems:
                problems.add(message, point)
        else:
            repeats = repeats[:1]  # Those that are good for one point are good for all.
            yield from ((point, config) for config in configs[: len(plan.folds)])


def check_sweep(plan: SweepPlan, config: Config, problems: CheckProblems) -> None:
    require_exportable(config)
    settings = config.settings
    folds = [repeat.fold for repeat in plan.repeats if repeat.fold is not None]
    if not set(folds) <= set(range(settings.data.arguments.get("folds") or 1)):
        problems.add("Each data.fold must be a whole number below data.folds. Set data.folds.", {})
    sweep, metrics = settings.sweep, settings.objective.metric
    assert sweep
    if sweep.method != "grid" and not plan.varied:
        problems.add(
            f"sweep={sweep.method} has nothing to search. Add, say, "
            "'optimizer.lr=interval(0.001,0.1)'.",
            {},
        )
    if sweep.is_open_ended and not (sweep.max_minutes or sweep.budget):
        problems.add(
            "This search would never end. Set sweep.trials, sweep.budget or sweep.max_minutes.", {}
        )
    if settings.debugs("eager", "quick"):
        problems.add(f"debug={settings.choices['debug']} is for a single run. Leave out -m.", {})
    if sweep.prune and len(metrics) > 1:
        problems.add("sweep.prune needs a single objective.metric. Drop the one or the other.", {})
    if sweep.prune and metrics[0].startswith("script/"):
        problems.add(
            f"sweep.prune cannot go by {metrics[0]}, which is known only when the script has "
            "ended. Drop sweep.prune, or rank by a metric of the training, such as val/loss.",
            {},
        )
    for key, metric in itertools.product(plan.varied, metrics):
        varies = plan.axes[key].dimension.size > 1
        is_of_one_class = key == "task.positive" and not metric.endswith(("accuracy", "auc"))
        if varies and (is_of_one_class or (is_under(key, "task") and metric.endswith("loss"))):
            problems.add(
                f"{key} changes what {metric} measures, so trials cannot be compared by it. "
                "Try objective.metric=val/accuracy.",
                {},
            )


def explain_mismatch(
    first: tuple[Point, Mapping[str, str]],
    second: tuple[Point, Mapping[str, str]],
    objectives: Sequence[Objective],
) -> str | None:
    """Why two configs cannot be compared, given their points and what their scores measure."""
    (point, ours), (other, theirs) = first, second
    metrics = [one.metric for one in objectives if one.metric.startswith("val/")]
    differing = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    keys = [key for key in point | other if point.get(key) != other.get(key)]
    if not (metrics and differing and keys):
        return None
    cause = keys[0] if len(keys) == 1 else f"One of {', '.join(keys)}"
    if any(name.startswith("examples") for name in differing):
        return (
            f"{cause} changes which examples are validated, so the trials cannot be compared by "
            f"{metrics[0]}. Give them all the same validation examples, or start a sweep for each "
            "value. Where trialrun draws the split, data.fold repeats every config on others."
        )
    if losses := [metric for metric in metrics if metric.endswith("loss")]:
        part = {"loss": "formula"}.get(differing[0], differing[0])
        return (
            f"{cause} changes the {part} of {losses[0]}, so the trials cannot be compared by it. "
            "Rank them by a metric, such as objective.metric=val/accuracy or val/mae."
        )
    return None


def find_script_mismatch(trial: Trial, table: TrialTable) -> str | None:
    """Why a script's trial cannot be ranked with the earlier ones. Only running it can tell."""
    stage, ours = Stages(trial.folder).validation()
    for other in table.trials:
        if other is trial or other.repeat != trial.repeat or other.has_failed:
            continue
        their_stage, theirs = Stages(other.folder).validation()
        have_ended = trial.status.is_success and other.status.is_success
        if other.is_at_rest and theirs and (have_ended or stage == their_stage):
            pair = (other.candidate.point, theirs), (trial.candidate.point, ours)
            return explain_mismatch(*pair, table.objectives)
    return None


def check_builds(
    checked: Iterable[tuple[Point, Config]],
    pool: Pool,
    code: Path | None,
    problems: CheckProblems,
    *,
    on_cpu: bool,
    is_new: bool,
    pins: Mapping[str, Any],
    varies_data: bool,
) -> tuple[list[Config], dict[str, Done]]:
    """Have a worker build each config with anything new. Return those, and the findings.

    `on_cpu` is for trials that will run elsewhere, on hardware that this machine may lack. `pins`
    are the trials', so that they find their data ready.
    """
    passed: set[str] = set()
    built = []
    found: dict[str, Done] = {}
    validated: dict[str, tuple[Point, Mapping[str, str]]] = {}
    read: set[str] = set()
    for point, config in checked:
        if config.settings.script:  # Only running it could tell more.
            built.append(config)
            continue
        if (aspects := _aspects(config.tree)) <= passed:
            continue
        built.append(config)
        try:
            if not found:
                check_data_early(config.settings)
        except TrialrunError as error:
            for message in error.problems:
                problems.add(message, point, error.exit_code)
            continue
        sweep = config.settings.sweep
        tree = (_on_cpu(config) if on_cpu else config.with_values(pins)).tree
        # Once for each data, since a model may have the same targets put in a form of its own.
        data = repr([config.settings.data, config.settings.train.batch_size])
        job = Check(tree, code, is_new, reads_validation=varies_data and data not in read)
        pool.submit(job, "check", sweep.trial_minutes if sweep else None)
        # A crash is no verdict on the settings. It costs its own trial, with a traceback.
        if isinstance(done := pool.answer(), Died):
            say(f"The check of {label_of(point) or 'the config'} did not end: {done.reason}.")
        elif isinstance(done, Done):
            for message in done.problems:
                problems.add(message, point, done.exit_code)
            if done.data_digest:
                passed |= aspects
                read.add(data)
                if config.value(FOLD) == built[0].value(FOLD):
                    validated.setdefault(repr(done.validation), (point, done.validation))
                earlier = found.get(key := data_key(config), Done()).warnings
                found[key] = replace(done, warnings=(*earlier, *done.warnings))
    for first, second in itertools.combinations(validated.values(), 2):
        if mismatch := explain_mismatch(first, second, built[0].settings.objective.all):
            problems.add(mismatch, {})
            break
    return built, found


def _on_cpu(config: Config) -> Config:
    """Logical CPUs stand in for several devices, so that the batch must still divide among them."""
    is_mirrored = config.settings.backend.arguments.get("devices")
    return config if is_mirrored else config.on_backend("runner.backends.local.cpu")


def _aspects(tree: Tree) -> set[str]:
    """A config's settings, split into the sets that a build checks independently of each other.

    Once a set has passed, it needs no other build. Unmarked settings are checked with the model.
    """
    settings = {
        key: value
        for key, value in flatten(tree).items()
        if not is_under(key, *keys_with(Mark.CHECKED_WITHOUT_BUILD))
    }
    rest = [key for key in settings if not is_under(key, *itertools.chain(*_PARTS))]
    return {
        json.dumps(
            {
                key: value
                for key, value in settings.items()
                if is_under(key, *keys_with(Mark.AFFECTS_EVERY_CHECK), *keys)
            }
        )
        for keys in (*_PARTS, rest)
    }
