"""Which trials can share a worker's data and compiled engine."""

import json
import math

from runner.config.config import Config
from runner.config.tree import flatten, is_under
from runner.sweep.plan import Plan

# A number here is an input of the graph, but the graph has no ops for one that is off.
_SWITCHED = ("train.l2", "train.clip_norm", "train.ema")
_OUTSIDE_THE_GRAPH = (
    *("id", "name", "home", "seed", "optimizer.lr", "decay", "choices.decay"),
    *("checkpoint", "objective", "tracking", "pinned", "diagnostics", "hooks"),
    *(f"train.{key}" for key in ("steps", "epochs", "stop_at", "max_minutes")),
    *(f"train.{key}" for key in ("log_every", "eval_every", "patience", "init_from")),
)


def is_graph_input(key: str) -> bool:
    return is_under(key, *_OUTSIDE_THE_GRAPH, *_SWITCHED)


def engine_key(config: Config) -> str:
    """Equal for configs that differ only in what their graph is fed."""
    settings = flatten(config.tree)
    shaping = {key: value for key, value in settings.items() if not is_graph_input(key)}
    switches = [bool(settings[key]) for key in _SWITCHED]
    cores = [settings.get("pinned.threads"), settings.get("pinned.lanes") == 1]
    return json.dumps([shaping, switches, cores], sort_keys=True)


def expected_sharing(plan: Plan, trials: int, workers: int) -> int:
    """About how many trials each compiled engine will serve."""
    engines = math.prod(
        axis.dimension.size for key, axis in plan.axes.items() if not is_graph_input(key)
    )
    return max(1, int(trials / engines / workers))
