"""A home on a small disk of its own, in a mount namespace, that is filled or made read-only."""

import os
import random
import shlex
import shutil
import subprocess
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.drill.damage import SUBJECTS, digests
from tests.drill.instrumented import InstrumentedProject, join_mounts
from tests.harness import assert_mirrored

_PAGE = 4096
_ROOMY = 16 << 20


class Disk:
    def __init__(self, folder, shell):
        self._shell, self._place = shell, folder / "runs"
        self._place.mkdir(parents=True)
        self.project = InstrumentedProject(folder)
        self.project.prepare = partial(join_mounts, shell.pid)
        self.project.home = Path(f"/proc/{shell.pid}/root{self._place}")

    def mount(self, options):
        """Whether it could be done."""
        command = f"mount -t tmpfs -o {options} small {shlex.quote(str(self._place))}; echo $?"
        print(command, file=self._shell.stdin, flush=True)
        return self._shell.stdout.readline() == "0\n"

    def leave_free(self, size=_ROOMY):
        used = shutil.disk_usage(self.project.home).used
        assert self.mount(f"remount,rw,size={max(_PAGE, used + size)}")


@contextmanager
def small_disk(folder):
    """None where this user may not have a mount namespace."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    command = ["unshare", *as_root, "--mount", "sh", "-c", "echo ready && exec sh"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as shell:
        disk = Disk(folder, shell)
        try:
            yield disk if shell.stdout.readline() and disk.mount(f"size={_ROOMY}") else None
        finally:
            disk.project.close()


def fill_up(disk, words, free):
    """Start with so many bytes free, then with room. Says whether the first start was stopped."""
    disk.leave_free(free)
    done = disk.project.start(*words).wait()
    assert "Traceback" not in done.err, done.err
    assert done.code == 0 or any(each in done.err for each in ("disk is full", "No space")), (
        done.err
    )
    disk.leave_free()
    disk.project(*words)
    return bool(done.code)


def drill(folder, seed, rounds, report=print):
    """How often a full disk stopped the training, and how often only the mirror."""
    from mlflow import MlflowClient

    draws, outcomes = random.Random(seed), Counter()
    for number, subject in enumerate(("a finished run", "a paused sweep")):
        words = [word for word in SUBJECTS[subject] if not word.startswith("train.stop_at")]
        with small_disk(folder / f"disk{number}") as disk:
            assert disk, "The drill needs the right to make a mount namespace."
            project = disk.project
            project(*words)
            expected = digests(project)
            needed = sum(each.stat().st_blocks * 512 for each in project.home.glob("digits/**/*"))
            for round in range(rounds):
                project("delete", "hurt", "--yes")
                free = int((round + draws.random()) / rounds * 1.3 * needed)
                outcome = "stopped" if fill_up(disk, words, free) else "went on"
                assert digests(project) == expected
                copy = shutil.copy(project.home / "mlflow.db", folder / f"{number}-{round}.db")
                for run in project.swept("hurt").trials or [project.run("hurt")]:
                    assert_mirrored(MlflowClient(f"sqlite:///{copy}"), run)
                outcomes[outcome] += 1
                report(f"{subject.split()[-1]} with {free:,} bytes free: {outcome}")
    return outcomes
