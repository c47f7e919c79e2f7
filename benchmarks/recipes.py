"""Keras recipes under trialrun's defaults and a tuned `fit`, and a long pipeline's memory."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import uuid
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from subprocess import PIPE
from typing import NamedTuple

from benchmarks.turns import Outcome, one_round, report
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


def _unseen(kind: str, steps: int, stretch: int) -> Recipe:
    return Recipe("benchmarks.unseen_models", steps, stretch, {"kind": kind}, {"kind": kind})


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
    "text_cnn": _unseen("text_cnn", 600, 50),
    "gru": _unseen("gru", 600, 50),
    "vae": _unseen("vae", 6000, 200),
    "unet": _unseen("unet", 400, 25)._replace(tries_xla=False),
}


class _Peer:
    """Keeps a process for each setting of the threads, so that no fit waits for an import."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._log = stack, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._processes: dict[tuple[int, int], subprocess.Popen[str]] = {}

    def fit(self, name: str, tuning: Tuning, *, is_trial: bool = False) -> Outcome:
        if tuning.threads not in self._processes:
            command = [sys.executable, "-m", "benchmarks.peer_recipes", *map(str, tuning.threads)]
            self._processes[tuning.threads] = self._stack.enter_context(
                subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._log, text=True)
            )
        process = self._processes[tuning.threads]
        assert process.stdin
        assert process.stdout
        print(json.dumps([name, tuning.jit_compile, is_trial]), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"fit failed on {name}, with {tuning}:\n{self._log.read()[-3000:]}")
        return Outcome(*json.loads(answer))

    def tune(self, name: str) -> Tuning:
        """The fastest settings: first with XLA or without, and then the threads."""

        @cache
        def rate(tuning: Tuning) -> float:
            found = self.fit(name, tuning, is_trial=True).figure
            print(f"  {name}, {tuning}: {found:,.1f}", file=sys.stderr)
            return found

        best = max(Tuning(False), Tuning(RECIPES[name].tries_xla), key=rate)
        others = (best._replace(threads=(1, between)) for between in (1, available_cores()))
        return max(best, *others, key=rate)


def _train(recipe: Recipe, home: str, settings: Sequence[str] = ()) -> tuple[Outcome, float]:
    """Also its peak megabytes. MLflow is on, with the diagnostics of a long run."""
    run = uuid.uuid4().hex
    with tempfile.TemporaryFile("w+") as log:
        words = [
            *("model=custom", f"model._target_={recipe.module}.model"),
            *("data=custom", f"data._target_={recipe.module}.data"),
            *(f"model.{key}={value}" for key, value in recipe.model.items()),
            *(f"data.{key}={value}" for key, value in recipe.data.items()),
            # The start of a long run, so that no time goes into exporting.
            *("train.steps=1000000", f"train.stop_at={recipe.steps}"),
            *(f"train.eval_every={recipe.steps}", f"train.log_every={recipe.stretch}"),
            *(f"home={home}", "name=recipes", f"id=run-{run}", *settings),
        ]
        process = subprocess.Popen([sys.executable, "run.py", *words], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"trialrun {' '.join(words)} failed:\n{log.read()[-3000:]}")
    entries = list(journal.read(Path(home, f"recipes/run-{run}/metrics.jsonl")))
    times = {e.step: e.time for e in entries if "train/steps_per_second" in e.metrics}
    first, *_, last = (step for step in times if recipe.steps / 4 <= step < recipe.steps)
    losses = [e.metrics["val/loss"] for e in entries if "val/loss" in e.metrics] or [math.nan]
    rate = (last - first) / (times[last] - times[first])
    return Outcome(rate, losses[-1]), usage.ru_maxrss / 1024


def _compare(name: str, peer: _Peer, home: str, rounds: int, settings: Sequence[str]) -> float:
    """Returns our speed over the peer's."""
    tuning = peer.tune(name)
    sides = {
        "trialrun": lambda: _train(RECIPES[name], home, settings)[0],
        f"fit, {tuning}": lambda: peer.fit(name, tuning),
    }
    outcomes = [one_round(sides) for _ in range(rounds)]
    report(f"{name}, in steps per second", outcomes, is_time=False)
    ours, theirs = (statistics.median(each[side].figure for each in outcomes) for side in sides)
    return ours / theirs


def _compare_memory(home: str) -> None:
    short, long = (
        _train(RECIPES["images"]._replace(steps=count // 64, data={"images": count}), home)[1]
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
    with ExitStack() as stack:
        # One home for all, so that MLflow's database is made only once.
        home, peer = stack.enter_context(tempfile.TemporaryDirectory()), _Peer(stack)
        timed = [name for name in chosen if name in RECIPES]
        if ratios := [_compare(n, peer, home, arguments.rounds, arguments.set) for n in timed]:
            mean = statistics.geometric_mean(ratios)
            print(f"Geometric mean: {mean:.2f}x, least {min(ratios):.2f}x", flush=True)
        if "memory" in chosen:
            _compare_memory(home)


if __name__ == "__main__":
    main()
