"""32 small trials from start to finish, under trialrun and under `peer_sweep`, in turns.

    python -m benchmarks.sweep_time [ROUNDS]

Every start has an empty home, so both sides pay for their imports and for creating MLflow's
database. The peer first runs with and without XLA, and then only in the faster way.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from runner.environment import prepare_environment

RATES = "0.0003,0.001,0.002,0.003,0.005,0.01,0.02,0.03"
SEEDS = "seed=0,1,2,3"


def ours(home: str) -> list[str]:
    work = ["model.widths=[64]", "train.steps=2000", "train.eval_every=200"]
    return [
        "run.py",
        "-m",
        f"home={home}",
        *work,
        f"optimizer.lr={RATES}",
        SEEDS,
        "sweep.workers=2",
    ]


def peer(xla: bool) -> Callable[[str], list[str]]:
    def command(home: str) -> list[str]:
        launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"hydra.sweep.dir={home}"]
        return ["-m", "benchmarks.peer_sweep", "-m", *launcher, f"lr={RATES}", SEEDS, f"xla={xla}"]

    return command


def seconds_for(command: Callable[[str], list[str]]) -> float:
    with tempfile.TemporaryDirectory() as home:
        started = time.perf_counter()
        environment = os.environ | {"PEER_HOME": home}
        subprocess.run(
            [sys.executable, *command(home)], env=environment, capture_output=True, check=True
        )
        return time.perf_counter() - started


def main() -> None:
    prepare_environment()
    sides = {"trialrun": ours, "peer": peer(xla=False), "peer with XLA": peer(xla=True)}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        for name, command in sides.items():
            times[name].append(seconds_for(command))
            print(f"{name}: {times[name][-1]:.1f} s", file=sys.stderr)
        sides.pop(max(("peer", "peer with XLA"), key=lambda name: times[name][0]), None)
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(*(f"{name} {seconds:.1f} s" for name, seconds in medians.items()), sep=", ")
    our_time = medians.pop("trialrun")
    print(f"{min(medians.values()) / our_time:.1f} times the speed of the faster peer")


if __name__ == "__main__":
    main()
