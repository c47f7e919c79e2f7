"""The objective of a script that has ended."""

import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.config.objective import MODEL_SIZES
from runner.config.settings import Settings
from runner.errors import ConfigError, ReasonCode
from runner.run.stages.stage import Stage
from runner.run.stages.stage_config import DEFAULT_OBJECTIVE
from runner.store.journal import Journal, is_timing
from runner.store.result import Best
from runner.utils.terminal import warn


def score_script(
    settings: Settings,
    metric: str,
    stage: Stage,
    journal: Journal,
    names: Mapping[str, Any],
    *,
    in_sweep: bool,
) -> Best:
    """`metric` is the objective in effect, and `names` are the script's top-level ones."""
    is_default = settings.objective.metric == [DEFAULT_OBJECTIVE]
    wanted = [metric] if is_default else settings.objective.metric
    left = {f"script/{name}": _as_number(value) for name, value in names.items()}
    numbers = {name: value for name, value in left.items() if value is not None}
    journal.append(stage.step, {name: numbers[name] for name in wanted if name in numbers})
    latest = journal.latest
    if missing := [name for name in wanted if name not in (*latest, *MODEL_SIZES)]:
        known = sorted(name for name in {*numbers, *latest} if not is_timing(name))
        problem = (
            f"The script ended without objective.metric={missing[0]}. Choose from: "
            f"{', '.join(known) or 'whatever it comes to log with MLflow'}."
        )
        if not is_default:
            raise ConfigError(problem, reason_code=ReasonCode.NO_OBJECTIVE)
        if in_sweep:  # It may only be meant to write its files.
            warn(problem)
    if f"best/{metric}" in latest:  # Its training was judged by it.
        if in_sweep and stage.best.value is None:
            warn(f"the script's last model has no {metric} to rank by. Set objective.metric.")
        return stage.best
    return Best(step=stage.best.step or stage.step, value=latest.get(metric))


def _as_number(value: Any) -> float | None:
    with suppress(TypeError, ValueError):
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            return float(value)
    return None
