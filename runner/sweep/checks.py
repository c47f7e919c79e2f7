"""Finding all that is wrong with a sweep before its first trial starts."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.config.config import Config
from runner.config.settings import Settings
from runner.config.tree import Tree, flatten, is_under
from runner.errors import ConfigError, DataError, raise_all
from runner.redaction import redact_values
from runner.sweep.jobs import Answer, Check, Done
from runner.sweep.plan import Plan
from runner.sweep.pool import Pool
from runner.sweep.space import Point, label_of

# Building a config tests these sets of settings, each apart from the others.
_ASPECTS = (
    ("data", "model", "task", "train.trainable"),
    ("data", "decay", "train.steps", "train.epochs", "train.batch_size", "train.patience"),
    ("optimizer",),
    ("data", "hooks"),
    ("backend", "train.batch_size", "train.micro_batches"),
)


def corner_points(plan: Plan) -> Iterator[Point]:
    """For a search: under each combination of choices, every choice and bound of each setting."""
    groups = plan.group_axes
    for options in itertools.product(*(axis.dimension.bounds for axis in groups)):
        first = {axis.key: axis.dimension.bounds[0] for axis in plan.settings_axes}
        first |= {axis.key: option for axis, option in zip(groups, options, strict=True)}
        yield plan.applicable(first)
        for axis in plan.settings_axes:
            for value in axis.dimension.bounds[1:]:
                yield plan.applicable(first | {axis.key: value})


class Problems:
    def __init__(self) -> None:
        self._points: dict[str, list[Point]] = {}
        self._exit_codes: set[int] = set()

    def add(self, message: str, point: Point, exit_code: int = ConfigError.exit_code) -> None:
        self._points.setdefault(message, []).append(point)
        self._exit_codes.add(exit_code)

    def raise_if_any(self) -> None:
        lines = [message + _where(points) for message, points in self._points.items()]
        raise_all(lines, DataError if self._exit_codes == {DataError.exit_code} else ConfigError)


def _where(points: list[Point]) -> str:
    """What the refused points have in common."""
    common = {
        key: value
        for key, value in points[0].items()
        if all(each.get(key) == value for each in points)
    }
    return f" (With {label_of(common)}.)" if common else ""


def check_settings(
    plan: Plan, points: Iterable[Point], problems: Problems
) -> Iterator[tuple[Point, Config]]:
    """Yield the points whose settings are in range, with their configs."""
    seeds = plan.seeds
    for point in points:
        try:
            for seed in reversed(seeds):
                config = plan.sweep_config(point, seed)
            Config(redact_values(config.tree)).require_secrets()
        except ConfigError as error:
            for message in error.problems:
                problems.add(message, point)
        else:
            seeds = seeds[:1]  # Seeds that are good for one point are good for all.
            yield point, config


def check_sweep(plan: Plan, settings: Settings, problems: Problems) -> None:
    sweep, metrics = settings.sweep, settings.objective.metric
    assert sweep
    if sweep.method != "grid" and not plan.varied:
        problems.add(
            f"sweep={sweep.method} has nothing to search. Add, say, "
            "'optimizer.lr=interval(0.001,0.1)'.",
            {},
        )
    if sweep.method != "grid" and not (sweep.trials or sweep.max_minutes):
        problems.add("This search would never end. Set sweep.trials or sweep.max_minutes.", {})
    if settings.debugs("eager", "quick"):
        problems.add(f"debug={settings.choices['debug']} is for a single run. Leave out -m.", {})
    if sweep.prune and len(metrics) > 1:
        problems.add("sweep.prune needs a single objective.metric. Drop the one or the other.", {})
    for key, metric in itertools.product(plan.varied, metrics):
        varies = plan.axes[key].dimension.size > 1
        if is_under(key, "task") and metric.endswith("loss") and varies:
            problems.add(
                f"{key} changes what {metric} measures, so trials cannot be compared by it. "
                "Try objective.metric=val/accuracy.",
                {},
            )


def check_builds(
    plan: Plan,
    checked: Iterable[tuple[Point, Config]],
    pool: Pool,
    code: Path | None,
    problems: Problems,
) -> list[Config]:
    """Have a worker build each config that holds anything new, and return those configs."""
    sound: set[str] = set()
    built = []
    for point, config in checked:
        if (aspects := _aspects(config.tree)) <= sound:
            continue
        built.append(config)
        # A crash is no verdict on the settings. It costs its own trial, with a traceback.
        if not isinstance(done := _build(pool, config, code), Done):
            continue
        for message in done.problems:
            problems.add(message, point, done.exit_code)
        if done.data_digest:
            sound |= aspects
            plan.data_digests[plan.data_key(point)] = done.data_digest
    return built


def _build(pool: Pool, config: Config, code: Path | None) -> Answer:
    sweep = config.settings.sweep
    pool.submit(
        Check(config.tree, code),
        f"check {config.tree['backend']}",
        sweep.trial_minutes if sweep else None,
    )
    while True:
        for _, answer in pool.answers(timeout=1):
            return answer


def _aspects(tree: Tree) -> set[str]:
    settings = flatten(tree)
    del settings["optimizer.lr"]
    return {
        json.dumps({key: value for key, value in settings.items() if is_under(key, *sections)})
        for sections in _ASPECTS
    }
