"""Containers' limits, too little memory, and a home that several people use."""

import os
from functools import partial

import numpy as np
import pytest
import yaml

from runner.store.checkpoints import Checkpoint, Checkpoints, Note
from runner.utils import machine
from runner.utils.environment import prepare_environment
from tests.harness import TINY
from tests.machines import enter_container, write_container

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")
GIB = 1 << 30


def in_container(project, files):
    return partial(enter_container, write_container(project.path / "container", files))


def threads_of(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())["pinned"]["threads"]


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        ("0::/\n", {"cpu.max": "max 100000"}, 96),
        ("0::/\n", {"cpu.max": "20000 100000"}, 1),
        ("0::/pod/app\n", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/abc\n",
            {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 50000},
            2,
        ),
        ("3:cpu:/\n", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 50000}, 96),
        ("", {}, 96),
    ],
)
def test_the_cores_are_those_of_the_tightest_quota(tmp_path, monkeypatch, cgroup, files, cores):
    enter_container(write_container(tmp_path, files, cgroup), monkeypatch.setattr)
    assert machine.available_cores() == cores
    monkeypatch.setattr(os, "environ", {})
    prepare_environment()
    assert os.environ.get("TF_NUM_INTRAOP_THREADS", "96") == str(cores)


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/a\n", {"memory.max": GIB, "a/memory.max": "max", "a/memory.events": "oom_kill 2"}),
        (
            "4:memory:/\n",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.oom_control": "oom_kill_disable 0\noom_kill 2",
            },
        ),
    ],
)
def test_the_memory_is_the_containers(tmp_path, monkeypatch, cgroup, files):
    enter_container(write_container(tmp_path, files, cgroup), monkeypatch.setattr)
    assert (machine.memory_limit(), machine.out_of_memory_kills()) == (GIB, 2)


def test_a_run_follows_a_cpu_quota(project):
    run = project.train(*TINY, before=in_container(project, {"cpu.max": "300000 100000"}))
    assert threads_of(run) == 3


@pytest.mark.parametrize(
    ("files", "words", "header", "threads"),
    [
        ({}, [], "2, with 1 thread each\n", 1),
        ({}, ["sweep.workers=1", "backend.threads=3"], "1, with 3 threads each\n", 3),
        ({"memory.max": GIB * 5 // 4}, [], "1, with 2 threads each (memory has room for", 2),
    ],
    ids=["cores", "threads given", "memory"],
)
@pytest.mark.slow
def test_a_sweep_follows_its_container(project, files, words, header, threads):
    before = in_container(project, {"cpu.max": "200000 100000"} | files)
    sweep = project.sweep(*TINY, "seed=0,1,2", *words, before=before)
    assert f"workers   {header}" in sweep.done.err
    assert list(map(threads_of, sweep.trials)) == [threads] * 3


HUNGRY = """
import os, signal, keras, tensorflow as tf

class Hungry(keras.layers.Layer):
    def call(self, x, training=False):
        if not training:
            return x
        size = tf.cast(tf.reduce_max(x) * 0, tf.int64) + 2**45
        return x + tf.reduce_sum(tf.sin(tf.fill([size], tf.reduce_max(x))))

def net(spec, **unused):
    layers = [keras.layers.Flatten(), Hungry(), keras.layers.Dense(spec.outputs)]
    return keras.Sequential([keras.Input(spec.input_shape), *layers])

def killed(is_for_memory):
    def hook(report):
        with open("container/cgroup/memory.events", "w") as events:
            events.write(f"oom_kill {int(is_for_memory)}")
        os.kill(os.getpid(), signal.SIGKILL)

    return hook
"""


@pytest.mark.parametrize(
    ("words", "files", "expected"),
    [
        (["model.widths=[100000000000000]"], {}, "a smaller model"),
        (["model.widths=[1000,1000]"], {"memory.max": 20_000_000}, "1,076,010 parameters"),
        (["model._target_=hungry.net"], {}, "train.micro_batches=2"),
    ],
    ids=["weights", "optimizer", "activations"],
)
@pytest.mark.slow
def test_too_little_memory_is_explained(project, words, files, expected):
    project.write("hungry.py", HUNGRY)
    done = project(*QUIET, *words, before=in_container(project, files), code=1)
    last = done.err.splitlines()[-1]
    assert last.startswith("Error: There is not enough memory")
    assert expected in last
    assert "Traceback" not in done.err


@pytest.mark.slow
def test_a_trial_that_the_kernel_kills_for_memory_says_so(project):
    project.write("hungry.py", HUNGRY)
    words = ("hooks.it._target_=hungry.killed", "hooks.it.is_for_memory=false,true")
    before = in_container(project, {"memory.events": "oom_kill 0"})
    sweep = project.sweep(*TINY, *words, "sweep.workers=1", before=before, code=1)
    other, for_memory = (trial.result["reason"] for trial in sweep.trials)
    assert other == "its process was killed by SIGKILL"
    assert "lack of memory. Try fewer sweep.workers" in for_memory


@pytest.mark.slow
def test_last_is_ones_own_last_run(project):
    ann, bob, cat = ({"LOGNAME": name} for name in ("ann", "bob", "cat"))
    for name, env in {"anns": ann, "bobs": bob}.items():
        project.train("model.widths=[]", "train.steps=1", f"id={name}", env=env)
    assert project("show", "last", "--json", env=ann).json["id"] == "anns"
    assert project("show", "last", "--json", env=bob).json["id"] == "bobs"
    assert "cat has none" in project("resume", "last", env=cat, code=2).err


@pytest.mark.slow
def test_the_homes_store_shares_its_large_files_with_the_run(tracked):
    def shared(run):
        stored = {file.stat().st_ino for file in (tracked.home / "artifacts").rglob("*")}
        return {file.name for file in run.path.rglob("*") if file.stat().st_ino in stored}

    run = tracked.train(*TINY, "tracking.mode=live", "train.stop_at=20")
    assert shared(run) == {"step-00000020.npz", "best-00000020.npz"}
    first = (run.path / "checkpoints/step-00000020.npz").read_bytes()
    tracked("resume", run.id)
    assert shared(run) == {"step-00000060.npz", "best-00000060.npz", "model.keras"}
    assert (run.path / "checkpoints/step-00000020.npz").read_bytes() == first
    assert not (run.path / "checkpoints/best-00000020.npz").exists()
    tracked("resume", run.id, "tracking.register=served")
    assert shared(run) == {"step-00000060.npz", "best-00000060.npz"}


def test_best_weights_that_an_earlier_checkpoint_holds_are_not_stored_again(tmp_path):
    checkpoints, notes = Checkpoints(tmp_path), []
    # At step 2, something changed the weights after they were scored. Step 4 was no better.
    for step, best_step, best in [(1, 1, 1), (2, 2, -2), (3, 3, 3), (4, 3, 3), (5, 5, 5)]:
        engine = {"weights": [np.full(3, step)], "average": []}
        notes = [*notes, Note(step, 0, best_step)]
        checkpoints.save(Checkpoint({"trainer": {"engine": engine}}, [np.full(3, best)], notes))
    assert checkpoints.steps("best") == [2, 3, 5]
    assert [checkpoints.load(step).best_weights[0][0] for step in range(1, 6)] == [1, -2, 3, 3, 5]

    for step in range(2, 6):
        os.truncate(checkpoints.file("step", step), 10)
    assert checkpoints.recover().best_weights[0][0] == 1
    assert checkpoints.steps("best") == [1]
