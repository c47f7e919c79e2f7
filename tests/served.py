"""A logged model behind MLflow's own server."""

import json
import os
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import pandas as pd
import psutil

from tests.conftest import unused_port
from tests.harness import wait_for


@contextmanager
def serving(project, uri, tmp_path):
    """A real `mlflow models serve`, in a folder that has none of the user's code."""
    port, log = unused_port(), tmp_path / "server.log"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", uri, f"--port={port}"]
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": f"sqlite:///{project.home}/mlflow.db",
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
    }

    def answers():
        assert server.poll() is None, log.read_text()
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/ping").read()

    def ask(body, kind):
        address = f"http://127.0.0.1:{port}/invocations"
        request = urllib.request.Request(address, body.encode(), {"Content-Type": kind})
        with urllib.request.urlopen(request) as response:
            return pd.DataFrame(json.load(response)["predictions"])

    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host=127.0.0.1", "--env-manager=local"],
            cwd=tmp_path,
            env=environment,
            stdout=output,
            stderr=output,
        )
    try:
        wait_for(answers)
        yield ask
    finally:
        if server.poll() is None:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()
        server.wait()
