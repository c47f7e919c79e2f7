"""Sweeps through Hydra's own launchers."""

import json
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.harness import TINY

pytestmark = pytest.mark.slow

SEARCH = (
    *("-m", "id=swept", "tracking.mode=offline", "model.widths=[16]", "backend.xla=false"),
    *("train.steps=3000", "train.eval_every=200", "checkpoint.every=200"),
    *("sweep=random", "sweep.trials=4", "sweep.workers=2", "sweep.prune=asha"),
    "optimizer.lr=tag(log,interval(1e-6,1e-2))",
)


def suspend_worker(running, sweep, number):
    """Catch a trial's worker as soon as it has the folder, so that it cannot finish meanwhile."""
    trial = sweep.path / "trials" / str(number)
    running.until((trial / "run.log").exists)
    worker = psutil.Process(json.loads((trial / ".lock").read_text())["pid"])
    worker.suspend()
    return worker


def assert_complete(sweep):
    assert sweep.state["status"] == "finished"
    assert (len(sweep.trials), set(sweep.statuses) - {"pruned"}) == (4, {"finished"})
    assert "test/accuracy" in sweep.state["metrics"]
    assert (sweep.path / "report.html").exists()


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_grid_gives_the_same_bits(project, launcher):
    sweep = project.sweep(
        *TINY, "backend.threads=1", "optimizer.lr=0.001,0.01", f"hydra/launcher={launcher}"
    )
    assert sweep.statuses == ["finished"] * 2
    assert sweep.trials[0].digest == project.train(*TINY, "backend.threads=1").digest
    assert [file.name for file in project.path.iterdir()] == ["runs"]


def test_submitit_survives_a_killed_parent_and_a_lost_job(project):
    running, sweep = project.start(*SEARCH, "hydra/launcher=submitit_local"), project.swept()
    adopted = suspend_worker(running, sweep, 0)
    running.signal(signal.SIGKILL)

    running = project.start("resume", "swept")
    running.until(lambda: "in batches of 2" in running.read("err"))
    adopted.resume()
    doomed = suspend_worker(running, sweep, 2)
    time.sleep(2)  # Several of the parent's looks, so that it has seen the job start.
    doomed.parent().parent().kill()
    done = running.wait()
    assert done.code == 0, done.err
    assert "The job of swept/2 was lost" in done.err
    assert "swept/0 was lost" not in done.err
    assert_complete(sweep)
    assert "pruned" in sweep.statuses
    assert not list(sweep.path.rglob("*.pkl"))


def test_ray_survives_a_killed_parent(isolated):
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ray = ("hydra/launcher=ray", "+hydra.launcher.ray.init.include_dashboard=false")
    running, sweep = isolated.start(*SEARCH, *ray, env=env), isolated.swept()
    running.until(lambda: len(sweep.trials) > 2 and sweep.trials[2].step)
    family = psutil.Process(running.pid).children(recursive=True)
    running.signal(signal.SIGKILL)
    try:
        isolated("resume", "swept", env=env)
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert_complete(sweep)
