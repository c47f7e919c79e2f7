"""Sweeps that are killed, extended, edited under way, or whose trials go wrong."""

import signal
from collections import Counter

import psutil
import pytest

from tests.harness import TINY, assert_mirrored, mlflow_runs, wait_for

SLOW = (
    "model.widths=[16]",
    "train.steps=2000",
    "train.eval_every=500",
    "checkpoint.every=250",
    "backend.xla=false",
)
FAULTY = """
    import ctypes, os, signal, sys, time
    from pathlib import Path
    from runner.models.mlp import mlp

    def net(spec, fault, **settings):
        in_a_trial = "/code/" in __file__ and not Path("fixed").exists()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if in_a_trial and fault == "segfault":
            ctypes.string_at(0)
        if in_a_trial and fault == "exit":
            sys.exit(0)
        if in_a_trial and fault == "hang":
            time.sleep(1000)
        if in_a_trial and fault.startswith("="):
            raise RuntimeError("<script>alert(1)</script> $x^$")
        print("in process", os.getpid())
        return mlp(spec, **settings)
"""


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_trial_that_goes_wrong_costs_only_itself(project):
    project.write("nets.py", FAULTY)
    faults = "+model.fault=none,segfault,exit,hang,'=1+1',kill"
    sweep = project.sweep(
        *TINY, "model._target_=nets.net", faults, "sweep.trial_minutes=0.15", code=1
    )
    assert sweep.statuses == ["finished", *["failed"] * 5]
    reasons = [row["reason"] for row in sweep.table[1:]]
    for reason, expected in zip(
        reasons, ["SIGSEGV", "sys.exit(0)", "trial_minutes", "RuntimeError", "SIGKILL"], strict=True
    ):
        assert expected in reason
    for trial in sweep.trials[1:5]:
        assert 'nets.py", line' in (trial.path / "run.log").read_text()

    assert sweep.table[4]["model.fault"] == "'=1+1"
    report = (sweep.path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in report
    assert "<script>" not in report

    project.write("fixed", "")
    project("resume", "swept", "--retry-failed", code=1)
    assert sweep.statuses == [*["finished"] * 5, "failed"]


@pytest.mark.slow
def test_max_failures_stops_a_sweep(project):
    project.write("nets.py", FAULTY)
    words = ("model._target_=nets.net", "+model.fault=exit", "seed=range(9)", "sweep.workers=1")
    sweep = project.sweep(*TINY, *words, "sweep.max_failures=2", code=1)
    assert (sweep.state["status"], sweep.statuses) == ("failed", ["failed"] * 2)


@pytest.mark.slow
def test_a_sweep_in_which_all_diverge_is_exit_5(project):
    assert (
        project.sweep("optimizer=sgd", "optimizer.lr=1e6,1e7", code=5).statuses == ["diverged"] * 2
    )


@pytest.mark.slow
def test_each_worker_keeps_its_process(project):
    project.write("nets.py", FAULTY)
    words = ("model._target_=nets.net", "+model.fault=none", "optimizer.lr=range(0.01,0.05,0.01)")
    sweep = project.sweep(*TINY, *words)
    logs = [(trial.path / "run.log").read_text() for trial in sweep.trials]
    assert len({log.partition("in process ")[2].split()[0] for log in logs}) == 2


@pytest.mark.parametrize(
    "space",
    [
        ["optimizer.lr=0.01,0.02,0.03", "seed=0,1"],
        ["sweep=tpe", "sweep.trials=6", "optimizer.lr=interval(0.01,0.03)"],
    ],
)
@pytest.mark.slow
def test_killed_midway_and_resumed(tracked, space):
    running, sweep = tracked.start("-m", "id=swept", *SLOW, *space), tracked.swept()
    running.until(lambda: len(sweep.trials) > 3 and sweep.trials[3].checkpoints)
    family = psutil.Process(running.pid).children(recursive=True)
    running.signal(signal.SIGKILL)
    wait_for(lambda: all(map(has_ended, family)), seconds=10)
    before = {trial.id: trial.result for trial in sweep.trials}
    assert before["3"]["status"] == "running"

    tracked("resume", "swept")
    assert sweep.statuses == ["finished"] * 6
    assert len({(row["optimizer.lr"], row["seed"]) for row in sweep.table}) == 6
    kept = [trial for trial in sweep.trials[:2] if "test/loss" not in trial.curves]
    assert all(trial.result == before[trial.id] for trial in kept)
    assert "resuming" not in "".join((trial.path / "run.log").read_text() for trial in kept)
    assert "resuming from step" in (sweep.trials[3].path / "run.log").read_text()
    assert (
        tracked.run(tracked("rerun", "swept/3", "tracking.mode=offline").id).digest
        == sweep.trials[3].digest
    )
    client = tracked.mlflow()
    for trial in sweep.trials:
        assert_mirrored(client, trial)
    assert Counter(run.info.status for run in mlflow_runs(client)) == {"FINISHED": 7}


@pytest.mark.slow
def test_ctrl_c_and_max_minutes_save_the_running_trials(project):
    words = (
        "model.widths=[16]",
        "train.steps=10000000",
        "backend.xla=false",
        "seed=0,1,2",
        "sweep.workers=2",
    )
    running, sweep = (
        project.start("-m", "id=swept", "tracking.mode=offline", *words),
        project.swept(),
    )
    running.until(lambda: len(sweep.trials) == 2 and all(trial.step for trial in sweep.trials))
    assert running.signal(signal.SIGINT).code == 130
    assert (sweep.state["status"], sweep.statuses) == ("interrupted", ["interrupted"] * 2)
    saved = [trial.checkpoints[-1] for trial in sweep.trials]

    project("resume", "swept", "sweep.max_minutes=0.03", code=75)
    assert (sweep.state["status"], sweep.statuses) == ("paused", ["paused"] * 2)
    assert all(trial.result["step"] > step for trial, step in zip(sweep.trials, saved, strict=True))


@pytest.mark.slow
def test_a_grid_is_widened_and_lengthened_from_its_frozen_definition(project):
    project.write("mine/nets.py", "from runner.models.mlp import mlp as net")
    project.write(
        "conf/model/mine.yaml",
        "{_target_: mine.nets.net, widths: [16], activation: relu, dropout: 0}",
    )
    sweep = project.sweep(
        "model=mine", "train.steps=40", "optimizer.lr=1e-3,1e-2", "sweep.keep_top=1"
    )
    untouched = sweep.trials[0].result
    assert [(trial.path / "model.keras").exists() for trial in sweep.trials] == [False, True]
    project.write("mine/nets.py", "raise RuntimeError('edited')")
    project.write("conf/model/mine.yaml", "edited: true")

    assert "model.dropout: 0 -> 0.5" in project("resume", "swept", "model.dropout=0.5", code=2).err
    project("resume", "swept", "optimizer.lr=0.001,0.01,0.03", "optimizer=adam,sgd")
    assert sweep.trials[0].result == untouched
    assert [(row["optimizer"], row["optimizer.lr"]) for row in sweep.table] == [
        (name, rate) for name in ("adam", "sgd") for rate in ("0.001", "0.01", "0.03")
    ]
    assert "not shorter" in project("resume", "swept", "train.steps=20", code=2).err
    project("resume", "swept", "train.steps=60")
    assert [trial.result["step"] for trial in sweep.trials] == [60] * 6
    assert sum(bool(trial.checkpoints) for trial in sweep.trials) == 1
    assert (
        sweep.trials[1].digest
        == project.train(*TINY, "optimizer.lr=0.01", "backend.threads=1").digest
    )


@pytest.mark.slow
def test_widening_an_unfinished_grid_drops_nothing_and_repeats_nothing(tracked):
    words = (
        *TINY,
        "optimizer.lr=0.001,0.002",
        "seed=0,1",
        "data.split_seed=${seed}",
        "sweep.workers=1",
    )
    sweep = tracked.sweep(*words, "backend.xla=false", "sweep.max_minutes=0.001", code=75)
    assert len(sweep.trials) == 1
    tracked(
        "resume",
        "swept",
        "sweep.max_minutes=null",
        "optimizer.lr=0.002,0.003",
        "tracking.mode=live",
    )
    tracked("resume", "swept", "optimizer.lr=0.03", "backend.threads=1")
    assert [(row["optimizer.lr"], row["seed"]) for row in sweep.table] == [
        (rate, seed) for rate in ("0.001", "0.002", "0.003", "0.03") for seed in "01"
    ]
    assert "backend.threads=1" in sweep.trials[-1].result["overrides"]
    client = tracked.mlflow()
    (model,) = client.search_logged_models(["1"])
    winner = client.get_run(model.source_run_id).data
    assert winner.params["optimizer.lr"] == "0.03"


@pytest.mark.slow
def test_workers_end_when_the_parent_and_their_server_are_killed_together(project):
    words = ("model.widths=[16]", "train.steps=10000000", "backend.xla=false", "seed=0,1")
    running, sweep = (
        project.start("-m", "id=swept", "tracking.mode=offline", *words),
        project.swept(),
    )
    running.until(lambda: sweep.trials and sweep.trials[0].step)
    parent = psutil.Process(running.pid)
    family = parent.children(recursive=True)
    for server in parent.children():
        server.suspend()
        parent.kill()
        server.kill()
    wait_for(lambda: all(map(has_ended, family)), seconds=10)


@pytest.mark.slow
def test_a_lucky_seed_does_not_win_for_a_config_whose_other_seed_died(project):
    project.write(
        "nets.py",
        """
        import os
        from runner.models.mlp import mlp

        def net(spec, rate, seed, **settings):
            if (rate, seed) == (0.03, 1):
                os._exit(7)
            return mlp(spec, **settings)
        """,
    )
    words = ("model._target_=nets.net", "+model.rate=${optimizer.lr}", "+model.seed=${seed}")
    sweep = project.sweep(*TINY, *words, "optimizer.lr=0.001,0.03", "seed=0,1", code=1)
    assert sweep.table[3]["reason"] == "its process exited with code 7"
    assert sweep.state["winner"]["settings"] == {"optimizer.lr": 0.001}


CHANGING = """
    from pathlib import Path

    def after(victim, name):
        def hook(report):
            if report.is_last and victim and not Path("changed").exists():
                Path("changed").touch()
                Path("t.csv").rename("original.csv")
                if name:
                    Path(name).rename("t.csv")
        return hook
"""


@pytest.mark.parametrize(
    ("victims", "replacement", "expected", "statuses"),
    [
        ("0,1,2,3", "other.csv", "The data has changed", ["finished", "finished", "paused"]),
        ("0,1", "null", "can no longer be read", ["finished", "finished"]),
    ],
)
@pytest.mark.slow
def test_data_that_changes_stops_the_sweep_once(project, victims, replacement, expected, statuses):
    project.write("changing.py", CHANGING)
    for name, rows in (("t.csv", 200), ("other.csv", 201)):
        project.write(name, "x,y\n" + "".join(f"{n / 7},{'ab'[n % 2]}\n" for n in range(rows)))
    data = ("data=csv", "data.path=t.csv", "data.target=y", "name=digits", "sweep.workers=1")
    hook = ("hooks.h._target_=changing.after", f"hooks.h.name={replacement}")
    sweep = project.sweep(*TINY, *data, *hook, f"hooks.h.victim={victims}", code=2)
    assert (sweep.state["status"], sweep.statuses) == ("paused", statuses)
    assert sweep.done.err.count(expected) == 1

    (project.path / "original.csv").replace(project.path / "t.csv")
    project("resume", "swept")
    assert set(sweep.statuses) == {"finished"}
    assert "test/loss" in sweep.state["metrics"]
