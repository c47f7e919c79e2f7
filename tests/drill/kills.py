"""SIGKILL again and again, and then the end must be that of an unbroken start."""

import itertools
import random
import shutil
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from runner.store.home import Home
from runner.tracking.address import Address
from runner.tracking.store import connect
from tests.drill.instrumented import BROKEN, InstrumentedProject, count_writes
from tests.drill.subjects import (
    BUDGET,
    FROM_A_SWEEP,
    SOURCE,
    SUBJECTS,
    TURNS,
    WITHOUT_EXPORTS,
    write_files,
)
from tests.harness import Run, assert_mirrored, mlflow_runs, wait_for

ANY_TIME, DATABASE, EXPORT = "any time", "the first database", "an export"
MOMENTS = (ANY_TIME, ANY_TIME, "a checkpoint", "a sync", "another write")
MOST_KILLS_IN_A_ROW = 5
_MOST_BROKEN = 10
_NAME, _QUIET = ("name=digits", "id=hit"), ("backend.threads=1", "diagnostics.pictures=false")


@dataclass
class Unbroken:
    outcome: object
    seconds: float
    writes: dict[str, int]


class Drill:
    def __init__(self, folder, seed, report=print):
        self.folder, self.draws, self.report = folder, random.Random(seed), report
        self.project, self.tallies = InstrumentedProject(folder / "project"), folder / "tallies"
        write_files(self.project.path)
        self.unbroken = {}
        self.kills, self.endings = Counter(), Counter()
        """By subject, moment and whether it was in a resume, and by subject."""
        self._homes = itertools.count()

    def run(self, kills):
        names = {kind: itertools.cycle(each) for kind, each in SUBJECTS.items()}
        for number, kind in enumerate(itertools.cycle(TURNS)):
            if (left := kills - self.kills.total()) <= 0:
                return
            moments = self.draws.choices(MOMENTS, k=MOST_KILLS_IN_A_ROW)
            if number % 5 == 0:
                moments[0] = DATABASE
            elif number % 5 == 2 and kind not in WITHOUT_EXPORTS:
                moments[-1] = EXPORT
            try:
                self.episode(kind, next(names[kind]), moments[:left])
            except AssertionError:
                self.project.close()
                kept = self.project.home.rename(self.folder / f"broken{number}")
                self.report(f"{traceback.format_exc()}Its home is now {kept}.")
                self.endings[BROKEN] += 1
                if self.endings[BROKEN] == _MOST_BROKEN:
                    return

    def episode(self, kind, name, moments):
        # What is made from a sweep has the sweep's settings.
        words = (*SUBJECTS[kind][name], *_NAME, *(() if kind in FROM_A_SWEEP else _QUIET))
        project = self.project
        if name not in self.unbroken:
            self._new_home(kind, with_database=False)
            seconds, writes = self._measure(words)
            self.unbroken[name] = Unbroken(self._outcome(kind), seconds, writes)
        unbroken = self.unbroken[name]
        self._new_home(kind, with_database=DATABASE not in moments)
        for start, moment in enumerate(each for each in moments if each != EXPORT):
            # A later start has less left to do. One that outlives its moment has finished.
            share = self.draws.random() / (1 if moment == DATABASE else 1 + start / 2)
            is_resume = (project.home / "digits/hit").exists()
            if not self._kill(self._again(words), moment, share, unbroken):
                break
            self.kills[kind, moment, is_resume] += 1
            self.report(f"{self.kills.total():4} {name}: {moment}, at {share:.0%}")
        else:
            project.prepare = None
            project(*self._again(words), env=self._environment)
        assert self._outcome(kind) == unbroken.outcome, f"{name} differs in {project.home}"
        self._assert_recorded()
        if EXPORT in moments:
            self._kill_an_export(kind, name)
        self.endings[kind] += 1

    def _new_home(self, kind, *, with_database):
        shutil.rmtree(self.project.home, ignore_errors=True)
        self.project.home = self.project.path / f"home{next(self._homes)}"
        self._environment = {"TRIALRUN_HOME": str(self.project.home)}
        if kind in FROM_A_SWEEP:
            self._copy_of_source()
        if with_database:
            connect(Address.from_home(Home(self.project.home)))

    def _copy_of_source(self):
        if not (kept := self.folder / "source").exists():
            self.project.prepare = None
            self.project(*SOURCE, *_QUIET, env={"TRIALRUN_HOME": str(kept)})
        shutil.copytree(kept, self.project.home)

    def _again(self, words):
        is_there = (self.project.home / "digits/hit").exists()
        return ("resume", "hit") if self.draws.random() < 0.5 and is_there else words

    def _start(self, words, *fatal):
        shutil.rmtree(self.tallies, ignore_errors=True)
        self.tallies.mkdir()
        self.project.prepare = partial(count_writes, self.project.path, self.tallies, *fatal)
        return self.project.start(*words, env=self._environment)

    def _measure(self, words):
        running, started = self._start(words), time.monotonic()
        done = running.wait()
        assert done.code == 0, done.err
        writes = {file.name: file.stat().st_size for file in self.tallies.iterdir()}
        return time.monotonic() - started, writes

    def _kill(self, words, moment, share, unbroken):
        """Whether the command was still running when its moment came."""
        fatal = (moment, 1 + int(share * unbroken.writes.get(moment, 0)))
        running, stopped = self._start(words, *fatal), self.tallies / "stopped"
        due = time.monotonic() + (share * unbroken.seconds if moment == ANY_TIME else 1e9)
        is_alive = running._process.is_alive
        wait_for(lambda: time.monotonic() > due or stopped.exists() or not is_alive(), 400)
        family, spares_helpers = [], self.draws.random() < 0.5
        with suppress(psutil.NoSuchProcess):
            main = psutil.Process(running.pid)
            main.suspend()  # So that it starts nothing more, and sees no helper die.
            family = [main, *main.children(recursive=True)]
        at_the_moment = int(stopped.read_text()) if stopped.exists() else None
        for process in family:
            if not spares_helpers or process.pid in (running.pid, at_the_moment):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        done = running.wait()
        assert done.code in (0, -9), done.err
        wait_for(lambda: all(map(_has_ended, family)), 60)  # Those spared must end by themselves.
        return done.code == -9

    def _kill_an_export(self, kind, name):
        """The earlier file must stay whole, and the next export must replace it."""
        output = self.project.path / "exported/model.keras"
        words = ("export", "hit", "--output", output)
        timing = Unbroken(None, *self._measure(words))
        before = output.read_bytes()
        if self._kill(words, EXPORT, self.draws.random(), timing):
            self.kills[kind, EXPORT, False] += 1
            self.report(f"{self.kills.total():4} {name}: {EXPORT}")
        assert output.read_bytes() == before
        self._measure(words)
        assert (output.read_bytes(), list(output.parent.iterdir())) == (before, [output])

    def _runs(self):
        return self.project.swept("hit").trials or [Run(self.project.home / "digits/hit")]

    def _outcome(self, kind):
        runs = self._runs()
        assert all(run.result["exact"] for run in runs)
        assert not list(self.project.home.glob("digits/hit/**/.partial*"))
        if kind == "search":
            assert {run.result["status"] for run in runs} <= {"finished", "pruned"}
            assert len(runs) == len({str(run.result["overrides"]) for run in runs}) == BUDGET
            return self.project.swept("hit").state["status"]
        return [
            (run.result["status"], run.digest, run.result["best"], run.results_of_training)
            for run in runs
        ]

    def _assert_recorded(self):
        client, runs = self.project.mlflow(), self._runs()
        for run in runs:
            assert_mirrored(client, run)
        found = mlflow_runs(client)
        assert len(found) == len(runs) + (len(runs) > 1)
        assert "RUNNING" not in {each.info.status for each in found}
        models = client.search_logged_models([found[0].info.experiment_id])
        assert [str(model.status) for model in models] == ["READY"]


def _has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
