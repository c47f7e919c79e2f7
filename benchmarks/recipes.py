"""Keras recipes under trialrun's defaults and a tuned `fit`, and a long pipeline's memory."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.turns import Outcome, one_round, output_of, report
from runner.store import journal
from runner.utils.environment import our_root, prepare_environment
from runner.utils.machine import available_cores


class Recipe(NamedTuple):
    module: str
    steps: int
    """Both sides train for so many, are timed over the last three quarters, and then validate."""
    stretch: int
    """The steps between two looks at the clock. It is also the tuned `steps_per_execution`."""
    model: Mapping[str, int | str] = {}
    data: Mapping[str, int | str] = {}
    tries_xla: bool = True
    """XLA cannot take strings, compiles again for each length, and slows convolutions on a CPU."""


class Tuning(NamedTuple):
    jit_compile: bool = False
    threads: tuple[int, int] = (0, 0)
    """Within an op and between ops. 0 leaves it to TensorFlow."""


def _with_dropout(kind: str, steps: int, stretch: int) -> Recipe:
    arguments = {"kind": kind}
    return Recipe("benchmarks.with_dropout", steps, stretch, arguments, arguments, kind != "conv")


_LARGE, _CLICKS = {"users": 200_000, "items": 50_000}, {"clicks": 64_000}
_IMAGES = 6400
RECIPES = {
    "two_tower": Recipe("two_tower", 20_000, 200, data=_CLICKS),
    "large_table": Recipe("two_tower", 400, 10, _LARGE | {"width": 32}, _LARGE | _CLICKS),
    "text_lstm": Recipe("text_lstm", 960, 40, tries_xla=False),
    "tagging": Recipe("tagging", 480, 40, tries_xla=False),
    "gan": Recipe("gan", 6400, 200),
    "images": Recipe(
        "benchmarks.image_pipeline", 500, 25, data={"images": _IMAGES}, tries_xla=False
    ),
    "dense": _with_dropout("dense", 4000, 200),
    "attention": _with_dropout("attention", 600, 50),
    "lstm": _with_dropout("lstm", 600, 50),
    "conv": _with_dropout("conv", 600, 50),
}


def _fit(fits: Sequence[tuple[str, Tuning]], *, is_trial: bool = False) -> list[Outcome]:
    """In one process, so all must have the same threads."""
    order = [fits[0][1].threads, is_trial, [(name, tuning.jit_compile) for name, tuning in fits]]
    found = output_of([sys.executable, "-m", "benchmarks.peer_recipes", json.dumps(order)])
    return [Outcome(*each) for each in json.loads(found)]


def _tune(names: Sequence[str]) -> dict[str, Tuning]:
    """Each recipe's fastest settings: first with XLA or without, and then the threads."""
    rates: dict[str, dict[Tuning, float]] = {name: {} for name in names}

    def attempt(fits: list[tuple[str, Tuning]]) -> dict[str, Tuning]:
        for (name, tuning), outcome in zip(fits, _fit(fits, is_trial=True), strict=True):
            rates[name][tuning] = outcome.figure
            print(f"  {name}, {tuning}: {outcome.figure:,.1f}", file=sys.stderr)
        return {name: max(found, key=found.__getitem__) for name, found in rates.items()}

    best = attempt([(n, Tuning(xla)) for n in names for xla in {False, RECIPES[n].tries_xla}])
    for threads in ((1, 1), (1, available_cores())):
        best = attempt([(name, tuning._replace(threads=threads)) for name, tuning in best.items()])
    return best


def _train(recipe: Recipe, settings: Sequence[str] = ()) -> tuple[Outcome, float]:
    """Also its peak megabytes. MLflow is on, with the diagnostics of a long run."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile("w+") as log:
        words = [
            *("model=custom", f"model._target_={recipe.module}.model"),
            *("data=custom", f"data._target_={recipe.module}.data"),
            *(f"model.{key}={value}" for key, value in recipe.model.items()),
            *(f"data.{key}={value}" for key, value in recipe.data.items()),
            # The start of a long run, so that no time goes into exporting.
            *("train.steps=1000000", f"train.stop_at={recipe.steps}"),
            *(f"train.eval_every={recipe.steps}", f"train.log_every={recipe.stretch}"),
            *(f"home={home}", "name=recipes", "id=run", *settings),
        ]
        process = subprocess.Popen([sys.executable, "run.py", *words], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"trialrun {' '.join(words)} failed:\n{log.read()[-3000:]}")
        entries = list(journal.read(Path(home, "recipes/run/metrics.jsonl")))
    times = {e.step: e.time for e in entries if "train/steps_per_second" in e.metrics}
    first, *_, last = (step for step in times if recipe.steps / 4 <= step < recipe.steps)
    losses = [e.metrics["val/loss"] for e in entries if "val/loss" in e.metrics] or [math.nan]
    rate = (last - first) / (times[last] - times[first])
    return Outcome(rate, losses[-1]), usage.ru_maxrss / 1024


def _compare(name: str, tuning: Tuning, rounds: int, settings: Sequence[str]) -> float:
    """Returns our speed over the peer's."""
    sides = {
        "trialrun": lambda: _train(RECIPES[name], settings)[0],
        f"fit, {tuning}": lambda: _fit([(name, tuning)])[0],
    }
    outcomes = [one_round(sides) for _ in range(rounds)]
    report(f"{name}, in steps per second", outcomes, is_time=False)
    ours, peer = (statistics.median(each[side].figure for each in outcomes) for side in sides)
    return ours / peer


def _compare_memory() -> None:
    short, long = (
        _train(RECIPES["images"]._replace(steps=count // 64, data={"images": count}))[1]
        for count in (_IMAGES, 10 * _IMAGES)
    )
    print(
        f"Peak memory over an epoch: {short:,.0f} MB for {_IMAGES:,} images, and "
        f"{long:,.0f} MB for ten times as many ({long / short:.2f}x)"
    )


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    names = [*RECIPES, "memory"]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], help="a setting for trialrun")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no benchmark {unknown.pop()}")
    prepare_environment()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    os.environ["PYTHONPATH"] = str(our_root() / "examples/gallery")
    chosen = arguments.names or names
    if timed := [name for name in chosen if name in RECIPES]:
        ratios = [_compare(*each, arguments.rounds, arguments.set) for each in _tune(timed).items()]
        print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")
    if "memory" in chosen:
        _compare_memory()


if __name__ == "__main__":
    main()
