"""Keras recipes under trialrun, a plain `fit` and a tuned one, and a long pipeline's memory."""

import json
import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.turns import output_of
from runner.store import journal
from runner.utils.environment import our_root, prepare_environment
from runner.utils.machine import available_cores


class Recipe(NamedTuple):
    module: str
    stretch: int
    """The steps between two looks at the clock. It is also the tuned `steps_per_execution`."""
    model: Mapping[str, int | str] = {}
    data: Mapping[str, int | str] = {}
    tries_xla: bool = False
    """XLA cannot take strings, compiles again for each length, and slows convolutions on a CPU."""
    is_live: bool = False


class Tuning(NamedTuple):
    steps_per_execution: int = 1
    jit_compile: bool = False
    threads: tuple[int, int] = (0, 0)
    """Within an op and between ops. 0 leaves it to TensorFlow."""


_LARGE = {"users": 200_000, "items": 50_000}
_IMAGES = 6400
RECIPES = {
    "two_tower": Recipe("two_tower", 200, data={"clicks": 64_000}, tries_xla=True),
    "large_table": Recipe(
        "two_tower", 10, _LARGE | {"width": 32}, _LARGE | {"clicks": 64_000}, tries_xla=True
    ),
    "text_lstm": Recipe("text_lstm", 40),
    "tagging": Recipe("tagging", 40),
    "gan": Recipe("gan", 200, tries_xla=True),
    "images": Recipe("benchmarks.image_pipeline", 25, data={"images": _IMAGES}, is_live=True),
} | {
    kind: Recipe("benchmarks.with_dropout", stretch, {"kind": kind}, {"kind": kind}, tries_xla=True)
    for kind, stretch in (("dense", 200), ("attention", 50), ("lstm", 50))
}


def _fits(fits: Sequence[tuple[str, Tuning]], seconds: float) -> dict[tuple[str, Tuning], float]:
    """Steps per second. All the fits have the same threads."""
    order = [fits[0][1].threads, seconds, [(name, *tuning[:2]) for name, tuning in fits]]
    rates = output_of([sys.executable, "-m", "benchmarks.peer_recipes", json.dumps(order)])
    return dict(zip(fits, json.loads(rates), strict=True))


def _time_fit(names: Sequence[str], seconds: float) -> dict[str, dict[Tuning, float]]:
    """Each recipe's rates: plain, with several steps a call and XLA, then with other threads."""
    rates: dict[str, dict[Tuning, float]] = {name: {} for name in names}

    def add(fits: list[tuple[str, Tuning]]) -> None:
        for (name, tuning), rate in _fits(fits, seconds).items():
            rates[name][tuning] = rate
            print(f"  {name}, {tuning}: {rate:,.1f}", file=sys.stderr)

    first = [(name, Tuning()) for name in names]
    first += [(name, Tuning(RECIPES[name].stretch)) for name in names]
    add(first + [(n, Tuning(RECIPES[n].stretch, True)) for n in names if RECIPES[n].tries_xla])
    fastest = {name: max(found, key=found.__getitem__) for name, found in rates.items()}
    for threads in ((1, 1), (1, available_cores())):
        add([(name, tuning._replace(threads=threads)) for name, tuning in fastest.items()])
    return rates


def _ours(recipe: Recipe, steps: int, home: Path, *settings: str) -> tuple[float, float]:
    """Steps per second and peak megabytes, with MLflow on and the diagnostics of a long run."""
    id = f"run{len(list(home.glob('*/run*')))}"
    words = [
        *("model=custom", f"model._target_={recipe.module}.model"),
        *("data=custom", f"data._target_={recipe.module}.data"),
        *(f"model.{key}={value}" for key, value in recipe.model.items()),
        *(f"data.{key}={value}" for key, value in recipe.data.items()),
        # The start of a long run, so that no time goes into validating and exporting.
        *("train.steps=1000000", "train.eval_every=1000000", f"train.stop_at={steps}"),
        *(f"train.log_every={recipe.stretch}", f"home={home}", "name=recipes", f"id={id}"),
        *(["data.live=true", "data.test_fraction=0"] if recipe.is_live else []),
        *settings,
    ]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "run.py", *words], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"trialrun {' '.join(words)} failed:\n{log.read()[-3000:]}")
    entries = journal.read(home / "recipes" / id / "metrics.jsonl")
    times = {e.step: e.time for e in entries if any(m.startswith("train/") for m in e.metrics)}
    first, *_, last = (step for step in times if step >= steps / 4)
    return (last - first) / (times[last] - times[first]), usage.ru_maxrss / 1024


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    names = [*RECIPES, "memory"]
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--seconds", type=float, default=1.0, help="to time each fit for")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no benchmark {unknown.pop()}")
    prepare_environment()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    os.environ["PYTHONPATH"] = str(our_root() / "examples/gallery")
    chosen = arguments.names or names
    timed = [name for name in chosen if name in RECIPES]
    rates = _time_fit(timed, arguments.seconds) if timed else {}
    with tempfile.TemporaryDirectory() as home:
        print("Steps per second: trialrun, plain fit (speed-up), tuned fit (speed-up)")
        for name, found in rates.items():
            recipe, best = RECIPES[name], max(found, key=found.__getitem__)
            plain, tuned = found[Tuning()], found[best]
            stretches = max(round(3 * arguments.seconds * tuned / recipe.stretch), 8)
            steps = stretches * recipe.stretch
            ours, _ = _ours(recipe, steps, Path(home))
            setting = "backend.xla=false" if recipe.tries_xla else "backend.threads=1"
            ours_tuned, _ = _ours(recipe, steps, Path(home), setting)
            print(
                f"  {name:<12}{ours:>9,.1f}{plain:>9,.1f} ({ours / plain:.2f}x)"
                f"{tuned:>9,.1f} ({ours / tuned:.2f}x)  {best}\n"
                f"  {'':<12}{ours_tuned:>9,.1f} with {setting}",
                flush=True,
            )
        if "memory" in chosen:
            short, long = (
                _ours(RECIPES["images"]._replace(data={"images": count}), count // 64, Path(home))[
                    1
                ]
                for count in (_IMAGES, 10 * _IMAGES)
            )
            print(
                f"Peak memory over an epoch: {short:,.0f} MB for {_IMAGES:,} images, and "
                f"{long:,.0f} MB for ten times as many ({long / short:.2f}x)"
            )


if __name__ == "__main__":
    main()
