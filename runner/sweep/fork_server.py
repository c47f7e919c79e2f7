"""The process that imports TensorFlow and forks a sweep's workers, as its parent sees it."""

import gc
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from runner.errors import TrialrunError
from runner.utils.environment import python_command
from runner.utils.importing import import_tensorflow

_SERVER = "runner.run.fork_server"

_started_early: list["ForkServer"] = []


class ForkServer:
    def __init__(self, module: str = _SERVER) -> None:
        self._control, theirs = Pipe()
        lifeline, self._held = os.pipe()
        self._noise = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*python_command(module), str(theirs.fileno()), str(lifeline)],
            pass_fds=(theirs.fileno(), lifeline),
            stdin=subprocess.DEVNULL,
            stdout=self._noise,
            stderr=self._noise,
            start_new_session=True,  # Ctrl-C is for the parent, which passes it on.
        )
        theirs.close()
        os.close(lifeline)

    @classmethod
    def importing(cls, modules: Iterable[str]) -> "ForkServer":
        server = _started_early.pop() if _started_early else cls()
        path = [each for each in sys.path if each not in ("", os.getcwd())]
        server._control.send((path, list(modules)))
        return server

    def call(self, request: str, argument: Any, channel: Connection | None = None) -> int:
        try:
            self._control.send((request, argument))
            if channel:
                send_handle(self._control, channel.fileno(), self._process.pid)
            return int(self._control.recv())
        except (EOFError, OSError) as error:
            self._noise.seek(0)
            output = self._noise.read()[-2000:].decode(errors="replace")
            raise TrialrunError(
                f"The process that starts workers has died. It said:\n{output}"
            ) from error

    def close(self, *, has_workers: bool) -> None:
        if self._control.closed:
            return
        self._control.close()
        if not has_workers:  # It may still be importing, and has nobody to wait for.
            self._process.kill()
        self._process.wait()
        os.close(self._held)
        self._noise.close()


@contextmanager
def head_start() -> Iterator[None]:
    """Start the next pool's server now. Its imports are the longest wait before a first trial."""
    _started_early.append(ForkServer(__name__))
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().close(has_workers=False)


def main() -> None:
    """A server with a head start imports TensorFlow before it hears what else is wanted."""
    gc.disable()
    import_tensorflow()
    importlib.import_module("runner.run.worker")
    importlib.import_module(_SERVER).main()
