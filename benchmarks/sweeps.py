"""Small trials from start to finish. Every side begins with an empty home and cold imports."""

import csv
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.sweep_works import EVAL_EVERY, STEPS, SWEEPS, WORKERS
from benchmarks.turns import Outcome, one_round, output_of, report

# Ray looks towards a public address to find its own.
_ON_LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def _ours(work: str, home: str) -> list[str]:
    lengths = f"train.steps={STEPS}", f"train.eval_every={EVAL_EVERY}"
    logging = f"train.log_every={EVAL_EVERY}"  # As often as the peers record.
    words = f"home={home}", f"sweep.workers={WORKERS}", *lengths, logging, *SWEEPS[work].words
    return [sys.executable, str(Path("run.py").absolute()), "-m", *words]


def _joblib(work: str, home: str, *, xla: bool) -> list[str]:
    launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={WORKERS}"]
    quiet = ["hydra/job_logging=none", "hydra.output_subdir=null", f"hydra.sweep.dir={home}"]
    grid = [f"work={work}", f"number=range({len(SWEEPS[work].points)})", f"xla={xla}"]
    return [sys.executable, "-m", "benchmarks.peer_sweep", "-m", *launcher, *quiet, *grid]


def _ray(work: str, home: str) -> list[str]:
    return [*_ON_LOOPBACK_ONLY, sys.executable, "-m", "benchmarks.peer_ray", work]


def _keras_tuner(work: str, home: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks.peer_keras_tuner", work]


_SIDES: dict[str, Callable[[str, str], list[str]]] = {
    "trialrun": _ours,
    "joblib": partial(_joblib, xla=False),
    "joblib_xla": partial(_joblib, xla=True),
    "ray": _ray,
    "keras_tuner": _keras_tuner,
}
PEERS = list(_SIDES)[1:]


def _time_sweep(command: Callable[[str, str], list[str]], work: str) -> Outcome:
    trials = len(SWEEPS[work].points)
    with tempfile.TemporaryDirectory() as home:
        # A run stores its model's whole package, which from here would be all the benchmarks.
        project = Path(home, "project")
        project.mkdir()
        shutil.copy(Path(__file__).with_name("users_model.py"), project)
        started = time.perf_counter()
        environment = os.environ | {"PEER_HOME": home}
        output_of(command(work, home), env=environment, cwd=project if command is _ours else None)
        seconds = time.perf_counter() - started
        losses = [float(file.read_text()) for file in Path(home).glob("*.loss")]
        for table in Path(home).glob("*/*/trials.csv"):
            losses += [
                float(row["val/loss"]) for row in csv.DictReader(table.read_text().splitlines())
            ]
    assert len(losses) == trials
    return Outcome(seconds, sum(losses) / trials)


def compare(work: str, rounds: int, peers: Sequence[str]) -> None:
    """After a first round, only the fastest peer goes on."""
    sides = {
        name: partial(_time_sweep, command, work)
        for name, command in _SIDES.items()
        if name == "trialrun" or name in peers
    }
    first = one_round(sides)
    fastest = min(list(first)[1:], key=lambda name: first[name].figure)
    later = [
        one_round({name: sides[name] for name in ("trialrun", fastest)}) for _ in range(rounds - 1)
    ]
    report(f"{work}, {len(SWEEPS[work].points)} trials: seconds", [first, *later], is_time=True)
