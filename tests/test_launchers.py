"""Sweeps through Hydra's own launchers."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.harness import ROOT, TINY, wait_for

SEARCH = (
    *("-m", "id=swept", "tracking.mode=offline", "model.widths=[16]", "backend.xla=false"),
    *("train.steps=3000", "train.eval_every=200", "checkpoint.every=200"),
    *("sweep=random", "sweep.trials=4", "sweep.workers=2", "sweep.prune=asha"),
    "optimizer.lr=tag(log,interval(1e-6,1e-2))",
)


def owner(trial):
    return psutil.Process(json.loads((trial.path / ".lock").read_text())["pid"])


def assert_complete(sweep):
    assert sweep.state["status"] == "finished"
    assert (len(sweep.trials), set(sweep.statuses)) == (4, {"finished", "pruned"})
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
    running.until(lambda: sweep.trials and sweep.trials[0].checkpoints)
    adopted = owner(sweep.trials[0])
    adopted.suspend()  # So that it is still at work when the new parent looks.
    running.signal(signal.SIGKILL)

    running = project.start("resume", "swept")
    running.until(lambda: "in batches of 2" in running.read("err"))
    adopted.resume()
    running.until(lambda: len(sweep.trials) > 2 and sweep.trials[2].step and owner(sweep.trials[2]))
    owner(sweep.trials[2]).parent().parent().kill()
    done = running.wait()
    assert done.code == 0, done.err
    assert "The job of swept/2 was lost" in done.err
    assert "resuming from step 200" not in (sweep.trials[0].path / "run.log").read_text()
    assert_complete(sweep)
    assert not list(sweep.path.rglob("*.pkl"))


@pytest.fixture
def isolated(project, program):
    """Start trialrun where there is only loopback, since Ray looks towards a public address."""
    script = f'{program("ip")} link set lo up && exec "$@"'
    namespace = [program("unshare"), "--map-root-user", "--net", "sh", "-c", script, "sh"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode:
        program("a network namespace")
    environment = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    family = []

    def start(*words):
        command = [*namespace, sys.executable, ROOT / "run.py", *words]
        family.append(process := psutil.Popen(command, cwd=project.path, env=environment))
        return process

    yield start, family
    for process in family:
        for each in [*process.children(recursive=True), process] if process.is_running() else []:
            each.kill()


def test_ray_survives_a_killed_parent(project, isolated):
    start, family = isolated
    parent, sweep = (
        start(*SEARCH, "hydra/launcher=ray", "+hydra.launcher.ray.init.include_dashboard=false"),
        project.swept(),
    )
    wait_for(lambda: parent.poll() is not None or (len(sweep.trials) > 2 and sweep.trials[2].step))
    family += parent.children(recursive=True)
    parent.kill()
    assert parent.wait() == -signal.SIGKILL
    assert start("resume", "swept").wait() == 0
    assert_complete(sweep)
