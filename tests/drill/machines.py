"""Machines that are lost with their disk: SIGKILL, an empty home, and the same command again.

The record is on a real MLflow server, and the files are in an S3-compatible store.
"""

import itertools
import json
import random
import re
import shutil
import traceback
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
from mlflow.entities import ViewType

from runner.store.home import Home
from runner.tracking.address import Address
from runner.tracking.heartbeat import HEARTBEAT_TAG
from runner.tracking.store import connect
from tests.drill.instrumented import BROKEN
from tests.harness import Project, Run, Sweep, assert_mirrored, wait_for
from tests.servers import S3, TrackingServer

_MLP = ("model.widths=[16]", "backend.xla=false", "backend.threads=1", "diagnostics.pictures=false")
_LONG = ("train.steps=6000", "train.eval_every=500", "train.log_every=100", "checkpoint.every=250")
SUBJECTS = {
    "run": (*_MLP, *_LONG, "model.dropout=0.1", "train.ema=0.9"),
    "grid": ("-m", *_MLP, *_LONG, "train.steps=2500", "optimizer.lr=0.01,0.03", "seed=0,1"),
}
# Through the server, and from the machine straight to the store.
_ROUTES = {"proxied": None, "direct": f"{S3.BUCKET}/direct"}
_MOST_KILLS_IN_A_ROW = 5


@contextmanager
def servers(folder):
    """A tracking server whose artifacts are in S3, and the environment to use it in."""
    connect(store := Address.from_home(Home(folder / "mlflow")))
    with (
        S3(folder / "s3") as s3,
        TrackingServer(
            folder / "mlflow", store.uri, f"--artifacts-destination={S3.BUCKET}/proxied", env=s3.env
        ) as server,
    ):
        for name, location in _ROUTES.items():
            server.client().create_experiment(name, location)
        yield server, s3.env | {"MLFLOW_TRACKING_URI": server.uri}


class Drill:
    def __init__(self, project, server, env, seed, report, far=0):
        """`far` is the share of the kills whose heartbeat seems to come from another machine."""
        self.far = far
        self.project, self.client, self.env = project, server.client(), env
        self._logs = list(server.folder.parent.glob("*/server.log"))
        self.draws, self.report, self.found = random.Random(seed), report, Counter()
        self._numbers = itertools.count()

    def run(self, subject, kills):
        before, words = self._requests(), (*SUBJECTS[subject], "name=proxied")
        self.project(*words, f"id=unbroken-{subject}", env=self.env)
        requests, expected = self._requests() - before, self._outcome(f"unbroken-{subject}")
        routes = itertools.cycle(self.draws.sample(list(_ROUTES), 2))
        while kills > 0:
            name, id = next(routes), f"lost-{subject}-{next(self._numbers)}"
            try:
                kills -= self._episode(
                    subject, name, id, min(kills, _MOST_KILLS_IN_A_ROW), requests
                )
                assert self._outcome(id) == expected, f"{id} differs"
            except AssertionError:
                self.report(traceback.format_exc())
                self.found[BROKEN] += 1
                return

    def _episode(self, subject, name, id, most, requests):
        """Returns the number of kills."""
        words, seen = (*SUBJECTS[subject], f"name={name}", f"id={id}"), set()
        kills = 0
        while True:
            shutil.rmtree(self.project.home, ignore_errors=True)
            running = self.project.start(*words, env=self.env)
            # A later start has less left to do. One that outlives its moment has finished.
            moment = self.draws.randrange(int(requests / (1.5 + kills / 4)))
            if kills < most:
                self._kill_after(running, moment)
            done, tops = running.wait(), self._tops(name, id)
            assert done.code in (0, -9), done.err
            assert "Warning" not in done.err, done.err
            if kills and (start := _start_in(done.err)):
                self.found[f"a {subject} went on {start}"] += 1
            seen |= {top.info.run_id for top in tops}
            assert len(seen) <= 1, f"{id} has the MLflow runs {seen}"
            if done.code == 0:
                return kills
            kills += 1
            self.found[f"a {subject} was killed"] += 1
            self.report(f"{subject} {name}/{id}: killed after {moment} requests")
            if tops and tops[0].info.status == "FINISHED" and _is_complete(tops[0]):
                shutil.rmtree(self.project.home)  # It had nothing left to do but exit.
                self.project("show", tops[0].info.run_id, env=self.env)
                return kills
            if tops and HEARTBEAT_TAG in tops[0].data.tags and self.draws.random() < self.far:
                beat = json.loads(tops[0].data.tags[HEARTBEAT_TAG]) | {
                    "host": "far",
                    "machine": "?",
                }
                self.client.set_tag(tops[0].info.run_id, HEARTBEAT_TAG, json.dumps(beat))
                self.found["a heartbeat came from another machine"] += 1

    def _kill_after(self, running, requests):
        """The servers' requests are the clock, which a busy machine does not put out of step."""
        due = self._requests() + requests
        wait_for(lambda: self._requests() >= due or not running._process.is_alive(), 600)
        _pull_the_plug(running)

    def _requests(self):
        return sum(log.read_bytes().count(b" HTTP/1.1") for log in self._logs)

    def _tops(self, name, id):
        experiment = self.client.get_experiment_by_name(name).experiment_id
        return self.client.search_runs([experiment], f"tags.`trialrun.id` = '{id}'", ViewType.ALL)

    def _outcome(self, id):
        """The results, once MLflow is known to have one run for each folder and each step once."""
        (path,) = self.project.home.glob(f"*/{id}")
        (top,), runs = self._tops(path.parent.name, id), Sweep(path).trials or [Run(path)]
        query = f"tags.`mlflow.parentRunId` = '{top.info.run_id}'"
        trials = self.client.search_runs([top.info.experiment_id], query, ViewType.ALL)
        assert len(trials) == len(Sweep(path).trials)
        found = [assert_mirrored(self.client, run) for run in runs]
        assert {run.info.status for run in (top, *found)} == {"FINISHED"}
        assert _is_complete(top)
        assert all(run.result["exact"] for run in runs)
        models = self.client.search_logged_models([top.info.experiment_id])
        ours = [model for model in models if model.source_run_id in {r.info.run_id for r in found}]
        assert [str(model.status) for model in ours] == ["READY"]
        return [(run.digest, run.result["best"], run.results_of_training) for run in runs]


def _pull_the_plug(running):
    with suppress(psutil.NoSuchProcess):
        (main := psutil.Process(running.pid)).suspend()  # So that it starts nothing more.
        # It goes first, since a signal to stop may take effect only after it has seen a helper die.
        for process in [main, *main.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_complete(top):
    files = top.data.tags.get("mlflow.trialrun.files", "")
    return bool(files) and '"snapshot"' not in files


def _start_in(output):
    """How far along a start found its run or sweep, if it came as far as saying so."""
    if "resuming from step" in output:
        return "from a checkpoint"
    if re.search(r"^ +sweep ", output, re.MULTILINE):
        return "with finished trials" if " are done" in output else "with no finished trial"
    return "from step 0" if re.search(r"^\w+/lost-", output, re.MULTILINE) else None


def drill(folder, seed, kills, report=print):
    """Kills a run and a grid so many times each. Counts those, and how they went on."""
    (folder / "machine").mkdir(parents=True)
    project = Project(folder / "machine")
    with servers(folder / "servers") as (server, env):
        machines = Drill(project, server, env, seed, report, far=0.25)
        try:
            for subject in SUBJECTS:
                machines.run(subject, kills)
        finally:
            project.close()
    return machines.found
