"""Running the real command line without paying for TensorFlow's import each time."""

import atexit
import csv
import ctypes
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests/fixtures/release-2/digits"
TINY = ("model.widths=[16]", "train.steps=60")

_warm = multiprocessing.get_context("forkserver")
_warm.set_forkserver_preload(["tests.warmth"])


def _join_namespaces(holder):
    setns = ctypes.CDLL(None, use_errno=True).setns
    for kind in ("net",) if os.geteuid() == 0 else ("user", "net"):
        with open(f"/proc/{holder}/ns/{kind}") as namespace:
            assert setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())


def _child(words, cwd, environment, streams, file_size_limit, network, before):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin = open(streams / "in")  # noqa: SIM115
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(streams / name, os.O_WRONLY | os.O_APPEND), descriptor)
    if file_size_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, file_size_limit))
    if network:
        _join_namespaces(network)
    if before:
        before()
    sys.argv = ["trialrun", *words]
    from runner.cli import main
    from tests.warmth import ForkingPopen

    subprocess.Popen = ForkingPopen
    atexit._clear()
    try:
        main()
    finally:  # As an interpreter's exit would, which is when Joblib and Ray end their processes.
        threading._shutdown()
        atexit._run_exitfuncs()


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def id(self):
        return self.out.strip()

    @property
    def json(self):
        return json.loads(self.out)


class Running:
    def __init__(
        self, words, cwd, env=None, stdin="", file_size_limit=None, network=None, before=None
    ):
        """`before` is an importable function, which the new process calls first."""
        self._scratch = tempfile.TemporaryDirectory()
        self._streams = Path(self._scratch.name)
        for name, text in {"in": stdin, "out": "", "err": ""}.items():
            (self._streams / name).write_text(text)
        environment = dict(os.environ) | (env or {})
        arguments = ([*map(str, words)], cwd, environment, self._streams, file_size_limit, network)
        self._process = _warm.Process(target=_child, args=(*arguments, before))
        self._process.start()
        self.pid = self._process.pid

    def read(self, stream):
        return (self._streams / stream).read_text()

    def until(self, condition):
        """Wait for something that the process should bring about while it lives."""

        def holds():
            is_alive, value = self._process.is_alive(), condition()
            assert value or is_alive, self.read("err")
            return value

        return wait_for(holds)

    def signal(self, number):
        os.kill(self.pid, number)
        return self.wait()

    def wait(self, seconds=400):
        self._process.join(seconds)
        assert not self._process.is_alive(), self.read("err")
        return Done(self._process.exitcode, self.read("out"), self.read("err"))

    def kill_if_alive(self):
        if self._process.is_alive():
            for process in [*psutil.Process(self.pid).children(recursive=True), self._process]:
                process.kill()
            self._process.join()


class Run:
    """A run folder, read as a user's script would read it."""

    def __init__(self, path):
        self.path, self.id = path, path.name

    @property
    def result(self):
        return json.loads((self.path / "result.json").read_text())

    @property
    def digest(self):
        assert self.result["weights_sha256"]
        return self.result["weights_sha256"]

    @property
    def records(self):
        journal = self.path / "metrics.jsonl"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def step(self):
        return max((record["step"] for record in self.records), default=0)

    def curve(self, metric):
        found = [each for each in self.records if metric in each["metrics"]]
        return sorted((each["step"], each["metrics"][metric]) for each in found)

    @property
    def curves(self):
        return {name: self.curve(name) for each in self.records for name in each["metrics"]}

    @property
    def results_of_training(self):
        """Every curve but those that measure the machine."""
        timings = ("system/", "_per_second", "input_wait")
        return {
            name: curve
            for name, curve in self.curves.items()
            if not any(word in name for word in timings)
        }

    @property
    def checkpoints(self):
        return sorted(int(file.stem[5:]) for file in self.path.glob("checkpoints/step-*.npz"))


class Sweep:
    def __init__(self, path):
        self.path, self.id = path, path.name

    @property
    def state(self):
        return json.loads((self.path / "sweep.json").read_text())

    @property
    def trials(self):
        paths = sorted(self.path.glob("trials/[0-9]*"), key=lambda path: int(path.name))
        return [Run(path) for path in paths]

    @property
    def statuses(self):
        return [trial.result["status"] for trial in self.trials]

    @property
    def table(self):
        with (self.path / "trials.csv").open(newline="") as file:
            return list(csv.DictReader(file))


class Project:
    """A user's working folder."""

    def __init__(self, path):
        self.path, self.home = path, path / "runs"
        self._started = []
        self.network = None
        """The id of a process whose network namespace every command joins."""

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text).lstrip("\n"))
        return file

    def start(self, *words, **options):
        self._started.append(Running(words, self.path, network=self.network, **options))
        return self._started[-1]

    def __call__(self, *words, code=0, **options):
        done = self.start(*words, **options).wait()
        assert done.code == code, done.err
        if 2 <= code <= 5:
            assert "Traceback" not in done.err
        return done

    def train(self, *words, **options):
        """Train without MLflow or plots, unless the words say otherwise."""
        return self.run(
            self("tracking.mode=offline", "diagnostics.pictures=false", *words, **options).id
        )

    def sweep(self, *words, id="swept", **options):
        """Sweep without MLflow, unless the words say otherwise."""
        sweep = self.swept(id)
        sweep.done = self("-m", "tracking.mode=offline", f"id={id}", *words, **options)
        return sweep

    def swept(self, id="swept"):
        return Sweep(self.home / "digits" / id)

    def run(self, id, name="*"):
        return Run(next(self.home.glob(f"{name}/{id}"), self.home / "digits" / id))

    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.home}/mlflow.db")

    def load_version(self, version):
        """A registered model. Its `source` names it only within the store."""
        import mlflow

        location = self.mlflow().get_model_version_download_uri(version.name, version.version)
        return mlflow.pyfunc.load_model(location)

    def close(self):
        for running in self._started:
            running.kill_if_alive()


def slow_except(cases, *quick):
    """Cases for `parametrize`, of which `make test` runs only the `quick` ones."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def mlflow_runs(client, **tags):
    experiments = [each.experiment_id for each in client.search_experiments()]
    query = " and ".join(f"tags.`trialrun.{key}` = '{value}'" for key, value in tags.items())
    return client.search_runs(experiments, query)


def assert_mirrored(client, run):
    """MLflow has one run for the folder, with its status and exactly its curves."""
    (found,) = mlflow_runs(client, id=run.result["id"])
    assert found.data.tags["trialrun.status"] == run.result["status"]
    histories = {
        name: sorted(
            (each.step, each.value) for each in client.get_metric_history(found.info.run_id, name)
        )
        for name in found.data.metrics
    }
    assert histories == run.curves
    return found
