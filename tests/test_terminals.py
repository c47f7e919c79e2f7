"""A run or a sweep whose output loses its reader."""

import os
import threading
from contextlib import suppress
from functools import partial

import pytest

from tests.harness import TINY, slow_except
from tests.machines import log_in, write_into

QUIET = ("tracking.mode=offline", "diagnostics.pictures=false")
ENDLESS = ("model.widths=[16]", "train.steps=10000000", "backend.xla=false", *QUIET)
SWEEP = ("-m", "seed=0,1", "sweep.workers=2")
CHATTY = """
def hook():
    return lambda report: print("step", report.step, flush=True)
"""


def start(project, kind, *words, **options):
    """The command, and a function that lists its runs."""
    running = project.start(*(SWEEP if kind == "sweep" else ()), *words, "id=it", **options)
    return running, lambda: project.swept("it").trials if kind == "sweep" else [project.run("it")]


@pytest.mark.parametrize("lines", slow_except([1, 0], 1))
@pytest.mark.parametrize("kind", slow_except(["run", "sweep", "eager"], "run"))
def test_training_goes_on_when_a_pipe_is_closed(project, kind, lines):
    project.write("chatty.py", CHATTY)
    os.mkfifo(fifo := project.path / "fifo")
    words = [*TINY, *QUIET, "hooks.chatty._target_=chatty.hook"]
    words += ["debug=eager", "train.steps=3"] if kind == "eager" else []
    running, runs = start(project, kind, *words, before=partial(write_into, fifo))
    with fifo.open() as head:
        assert all(head.readline() for _ in range(lines))
    assert running.wait().code == 0
    assert {run.result["status"] for run in runs()} == {"finished"}
    assert all((run.path / "model.keras").is_file() for run in runs())


class Terminal:
    """The far end of an SSH connection."""

    def __init__(self):
        self._far, self._near = os.openpty()
        self.name, self._is_open = os.ttyname(self._near), True
        os.set_blocking(self._far, False)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while self._is_open:
            threading.Event().wait(0.05)
            with suppress(OSError):
                os.read(self._far, 1 << 16)

    def hang_up(self):
        self._is_open = False
        self._reader.join()
        os.close(self._near)
        os.close(self._far)


@pytest.mark.parametrize("kind", slow_except(["run", "sweep"], "run"))
def test_a_hang_up_saves_and_exits(project, kind):
    terminal = Terminal()
    running, runs = start(project, kind, *ENDLESS, before=partial(log_in, terminal.name))
    running.until(lambda: len(runs()) == 1 + (kind == "sweep") and all(run.step for run in runs()))
    terminal.hang_up()
    assert running.wait().code == 129
    for run in runs():
        assert (run.result["status"], run.result["reason"]) == ("interrupted", "received SIGHUP")
        assert run.checkpoints == [run.result["step"]]


@pytest.mark.parametrize("kind", ["run", "sweep"])
@pytest.mark.slow
def test_under_nohup_training_outlives_its_terminal(project, kind):
    project.write(
        "held.py",
        """
        import os, time

        def hook():
            def wait(report):
                while not os.path.exists("hung up"):
                    open("waiting", "w").close()
                    time.sleep(0.01)

            return wait
        """,
    )
    terminal, words = Terminal(), (*TINY, *QUIET, "hooks.held._target_=held.hook")
    running, runs = start(project, kind, *words, before=partial(log_in, terminal.name, nohup=True))
    running.until((project.path / "waiting").exists)
    terminal.hang_up()
    project.write("hung up", "")
    assert running.wait().code == 0
    assert {run.result["status"] for run in runs()} == {"finished"}
