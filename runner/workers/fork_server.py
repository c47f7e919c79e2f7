"""The process that imports TensorFlow once and forks a sweep's workers.

It runs no op itself, since a child forked after the first op would hang. `multiprocessing`'s own
fork server would import the user's script again in every worker, and outlive a killed parent.
"""

import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from runner.utils.environment import keep_freed_memory
from runner.utils.importing import import_tensorflow

# Importing these starts no thread, runs no op, and draws no random number.
_SAFE_TO_FORK = (
    *("runner", "tensorflow", "keras", "tensorboard", "mlflow", "hydra", "omegaconf", "absl"),
    *("numpy", "scipy", "pandas", "sklearn", "matplotlib", "seaborn", "PIL", "h5py", "yaml"),
    *("sqlalchemy", "git"),  # MLflow imports them late.
)


def main() -> NoReturn:
    control, lifeline = Connection(int(sys.argv[1])), int(sys.argv[2])
    sys.path[:], modules, passed = control.recv()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Submitit's warning of a timeout is for the job.
    gc.disable()  # Until all that the imports leave behind is frozen.
    import_tensorflow()
    for module in ("runner.workers.worker", *modules):
        with suppress(ModuleNotFoundError):  # The check of its config will say so.
            importlib.import_module(module)
    keep_freed_memory()
    gc.freeze()
    gc.enable()
    workers: set[int] = set()
    with suppress(EOFError, OSError):
        while True:
            request, argument = control.recv()
            if request == "fork":
                channel = recv_handle(control)
                if not (pid := os.fork()):
                    control.close()
                    _work(Connection(channel), lifeline, argument, passed)
                os.close(channel)
                os.setpgid(pid, pid)
                workers.add(pid)
                control.send(pid)
            elif request == "import":
                control.send(_preload(argument))
            elif request == "count GPUs":
                control.send(_count_gpus(argument))
            else:
                workers.remove(argument)
                control.send(_end(argument))
    for pid in workers:  # The parent is gone, however it went.
        _end(pid)
    os._exit(0)


def _preload(modules: Iterable[str]) -> int:
    """Import those of a trial's modules that later forks can share, and return how many."""
    known = len(sys.modules)
    for module in modules:
        if module.partition(".")[0] in _SAFE_TO_FORK:
            with suppress(Exception):  # A trial that needs it tries for itself.
                importlib.import_module(module)
    gc.freeze()
    return len(sys.modules) - known


def _end(pid: int) -> int:
    """Kill a worker and whatever it started, and return its exit code."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _count_gpus(environment: dict[str, str]) -> int:
    """In a child, since a process looks for its devices only once."""
    if not (pid := os.fork()):
        count = 0
        try:
            os.environ.update(environment)
            count = len(importlib.import_module("tensorflow").config.list_physical_devices("GPU"))
        finally:
            os._exit(count)
    return max(0, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _work(
    parent: Connection, lifeline: int, environment: dict[str, str], passed: bytes
) -> NoReturn:
    from runner.run.user_warnings import showing_user_warnings
    from runner.workers.worker import serve

    def die_with_parent() -> None:
        os.read(lifeline, 1)  # Nothing is ever written. This matters if the server was killed too.
        os._exit(1)

    try:
        os.environ.update(environment)
        sys.dont_write_bytecode = True
        threading.Thread(target=die_with_parent, daemon=True).start()
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1, chain=True)  # Show where it hangs, and die.
        with showing_user_warnings():
            serve(parent, passed)
    finally:
        os._exit(1)
