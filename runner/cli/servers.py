"""Web servers that run on loopback for as long as a command does."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from runner.errors import ConfigError, TrialrunError
from runner.tracking.address import Address

HOST = "127.0.0.1"
_PORTS_TO_TRY = 100
_STOPPING_SECONDS = 5


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    url: str
    log: Path

    def wait_until_ready(self) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            self.require_alive()
            with suppress(OSError), direct.open(self.url, timeout=2):
                return
            time.sleep(0.2)

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise TrialrunError(f"The server has stopped. Its output is in {self.log}.")


def free_port(asked: int | None, default: int) -> int:
    for port in range(default, default + _PORTS_TO_TRY) if asked is None else [asked]:
        with suppress(OSError, OverflowError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise ConfigError(f"Port {asked or default} cannot be used. Choose another with --port.")


def serving_mlflow(address: Address, port: int) -> AbstractContextManager[Server]:
    command = ["mlflow", "server", "--backend-store-uri", address.uri, "--workers", "1"]
    command += ["--default-artifact-root", address.artifacts, "--no-serve-artifacts"]
    return _serving(command, port, address.home, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")


def serving_tensorboard(home: Path, port: int) -> AbstractContextManager[Server]:
    # The fast loader is a separate program that listens on a port of its own choice.
    command = ["tensorboard.main", "--logdir", str(home), "--load_fast", "false"]
    return _serving(command, port, home)


@contextmanager
def _serving(command: Sequence[str], port: int, home: Path, **environment: str) -> Iterator[Server]:
    log = home / "ui.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *command, "--host", HOST, "--port", str(port)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=home,
            env={**os.environ, **environment},
        )
    try:
        yield Server(process, f"http://{HOST}:{port}", log)
    finally:
        _stop_with_children(process.pid)
        process.wait()


def _stop_with_children(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.terminate()
        for member in psutil.wait_procs(family, _STOPPING_SECONDS)[1]:
            member.kill()
