"""Small trials from start to finish. Every side begins with an empty home and cold imports."""

import csv
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.turns import Outcome, one_round, output_of, report

RATES = "0.0003,0.001,0.002,0.003,0.005,0.01,0.02,0.03"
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


def _ours(seeds: str, home: str) -> list[str]:
    work = ["model.widths=[64]", "train.steps=2000", "train.eval_every=200", "sweep.workers=2"]
    work.append("train.log_every=200")  # As often as the peers record.
    return [
        sys.executable,
        "run.py",
        "-m",
        f"home={home}",
        *work,
        f"optimizer.lr={RATES}",
        f"seed={seeds}",
    ]


def _joblib(seeds: str, home: str, *, xla: bool) -> list[str]:
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"hydra.sweep.dir={home}"]
    grid = [f"lr={RATES}", f"seed={seeds}", f"xla={xla}"]
    return [sys.executable, "-m", "benchmarks.peer_sweep", "-m", *launcher, *grid]


def _ray(seeds: str, home: str) -> list[str]:
    return [*_ON_LOOPBACK_ONLY, sys.executable, "-m", "benchmarks.peer_ray", RATES, seeds]


_SIDES: dict[str, Callable[[str, str], list[str]]] = {
    "trialrun": _ours,
    "joblib": partial(_joblib, xla=False),
    "joblib_xla": partial(_joblib, xla=True),
    "ray": _ray,
}
PEERS = list(_SIDES)[1:]


def _timed(command: Callable[[str, str], list[str]], trials: int) -> Outcome:
    seeds = ",".join(map(str, range(trials // len(RATES.split(",")))))
    with tempfile.TemporaryDirectory() as home:
        started = time.perf_counter()
        output_of(command(seeds, home), env=os.environ | {"PEER_HOME": home})
        seconds = time.perf_counter() - started
        losses = [float(file.read_text()) for file in Path(home).glob("*.loss")]
        for table in Path(home).glob("*/*/trials.csv"):
            losses += [
                float(row["val/loss"]) for row in csv.DictReader(table.read_text().splitlines())
            ]
    assert len(losses) == trials
    return Outcome(seconds, sum(losses) / trials)


def compare(trials: int, rounds: int, peers: Sequence[str]) -> None:
    """After a first round, only the fastest peer goes on."""
    sides = {
        name: partial(_timed, command, trials)
        for name, command in _SIDES.items()
        if name == "trialrun" or name in peers
    }
    first = one_round(sides)
    fastest = min(list(first)[1:], key=lambda name: first[name].figure)
    later = [
        one_round({name: sides[name] for name in ("trialrun", fastest)}) for _ in range(rounds - 1)
    ]
    report(f"{trials} trials: seconds", [first, *later], is_time=True)
