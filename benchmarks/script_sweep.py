"""Short trials of an unedited script, against Optuna starting Python for each."""

import csv
import json
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

from benchmarks.sweep_works import WORKERS
from benchmarks.turns import Outcome, one_round, output_of, report
from runner.utils.machine import available_cores

Grid = dict[str, list[float]]

_ROOT = Path(__file__).parents[1]
_UNITS, _RATES = [32, 64, 128, 256], [0.0003, 0.001, 0.003, 0.01]


def _ours(grid: Grid, folder: Path) -> list[float]:
    axes = [f"script.{name}={','.join(map(str, values))}" for name, values in grid.items()]
    words = "-m", "train.py", f"home={folder / 'runs'}", f"sweep.workers={WORKERS}", *axes
    output_of([sys.executable, _ROOT / "run.py", *words], cwd=folder)
    (table,) = folder.glob("runs/*/*/trials.csv")
    return [float(row["val/loss"]) for row in csv.DictReader(table.read_text().splitlines())]


def _optuna(grid: Grid, folder: Path, *flags: str) -> list[float]:
    threads = str(max(1, available_cores() // WORKERS))
    environment = os.environ | {
        "PYTHONPATH": str(_ROOT),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
        **dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), threads),
    }
    command = sys.executable, "-m", "benchmarks.peer_optuna", json.dumps(grid), *flags
    return list(json.loads(output_of(command, cwd=folder, env=environment)))


def _time_sweep(sweep: Callable[[Grid, Path], list[float]], grid: Grid) -> Outcome:
    from mlflow import MlflowClient  # Only once the environment is prepared.

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(_ROOT / "benchmarks/users_script.py", folder / "train.py")
        if sweep is not _ours:  # Two scripts would race to make its tables. This is not timed.
            with chdir(folder):  # Which is where its artifacts will go.
                MlflowClient(f"sqlite:///{folder}/mlflow.db")
        started, used = time.perf_counter(), _processor_seconds()
        losses = sweep(grid, folder)
        seconds = time.perf_counter() - started
    print(f"  ({_processor_seconds() - used:.1f} s of processor time)", file=sys.stderr)
    assert len(losses) == len(grid["units"]) * len(grid["lr"])
    return Outcome(seconds, statistics.fmean(losses))


def _processor_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def compare(rounds: int, trials: int) -> None:
    grid: Grid = {"units": [*_UNITS[: max(1, trials // len(_RATES))]], "lr": _RATES[:trials]}
    sweeps: dict[str, Callable[[Grid, Path], list[float]]] = {
        "trialrun": _ours,
        "Optuna": _optuna,
        "Optuna, with log_models=False": lambda *both: _optuna(*both, "--no-model"),
    }
    sides = {name: partial(_time_sweep, sweep, grid) for name, sweep in sweeps.items()}
    title = f"script16, {len(grid['units']) * len(grid['lr'])} trials: seconds"
    report(title, [one_round(sides) for _ in range(rounds)], is_time=True)
