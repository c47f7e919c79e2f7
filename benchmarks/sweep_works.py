"""The sweeps that are timed, as trialrun's words and as a list of trials for its peers."""

import itertools
import random
from typing import NamedTuple

STEPS, EVAL_EVERY, BATCH_SIZE, WORKERS = 2000, 200, 64, 2


class Point(NamedTuple):
    width: int
    dropout: float
    lr: float
    seed: int


class SweepWork(NamedTuple):
    words: tuple[str, ...]
    points: list[Point]
    model: str = "mlp"
    """The function in `users_model` that the peers call."""


_WIDTHS, _DROPOUTS, _RATES = (32, 64, 128, 256), (0.1, 0.3), (0.0003, 0.001, 0.003, 0.01)
_MORE_RATES = (0.0003, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03)


def _format_axis(key: str, values: tuple[float, ...]) -> str:
    return f"{key}={','.join(map(str, values))}"


def _users(model: str) -> tuple[str, ...]:
    return "model=custom", f"model._target_=users_model.{model}"


def _users_grid(seeds: int, model: str = "mlp") -> SweepWork:
    axes = _WIDTHS, _DROPOUTS, _RATES, tuple(range(seeds))
    words = map(_format_axis, ("model.width", "model.dropout", "optimizer.lr", "seed"), axes)
    points = list(map(Point._make, itertools.product(*axes)))
    return SweepWork((*_users(model), *words), points, model)


def _users_draws(count: int) -> SweepWork:
    """Each side draws for itself, from the same ranges."""
    words = (
        *("sweep=random", f"sweep.trials={count}", "model.width=int(interval(16,256))"),
        *("model.dropout=interval(0.1,0.3)", "optimizer.lr=tag(log,interval(0.0001,0.01))"),
    )
    rng = random.Random(0)
    points = [
        Point(rng.randint(16, 256), rng.uniform(0.1, 0.3), 10 ** rng.uniform(-4, -2), 0)
        for _ in range(count)
    ]
    return SweepWork((*_users("mlp"), *words), points)


def _built_in(seeds: int) -> SweepWork:
    words = "model.widths=[64]", _format_axis("optimizer.lr", _MORE_RATES), f"seed=range({seeds})"
    return SweepWork(words, [Point(64, 0, lr, seed) for lr in _MORE_RATES for seed in range(seeds)])


SWEEPS = {
    "own32": _users_grid(1),
    "own32_layer": _users_grid(1, "gated_mlp"),
    "own128": _users_grid(4),
    "own_random": _users_draws(64),
    "sweep32": _built_in(4),
    "sweep256": _built_in(32),
}
