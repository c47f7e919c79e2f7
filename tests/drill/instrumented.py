"""A project whose commands are set up, in their own process, for a fault to be injected."""

import os
import signal
import sqlite3
import sys
import threading
from ctypes import CDLL, get_errno
from functools import partial
from unittest import mock

from tests import harness

BROKEN = "BROKEN"
"""The outcome of a case in which a promise did not hold."""

_WRITES = ("os.rename", "os.remove", "os.mkdir", "os.truncate", "os.rmdir", "sqlite3.connect")


class InstrumentedProject(harness.Project):
    prepare = None
    """Called without arguments before the command. It must be picklable."""

    def start(self, *words, **options):
        with mock.patch.object(harness, "_child", partial(_prepared, self.prepare)):
            return super().start(*words, **options)


def _prepared(prepare, *arguments):
    if prepare:
        prepare()
    harness._child(*arguments)


def join_mounts(holder):
    for kind in ("mnt",) if os.geteuid() == 0 else ("user", "mnt"):
        with open(f"/proc/{holder}/ns/{kind}") as namespace:
            assert CDLL(None, use_errno=True).setns(namespace.fileno(), 0) == 0, get_errno()


def count_writes(project, tallies, fatal_kind=None, fatal_count=None):
    """Count the changes below `project` by kind, in this process and all that it forks.

    The one that is about to make the fatal change stops instead, and leaves its id in `stopped`.
    """
    state = threading.local()

    def count(kind):
        state.is_counting = True
        with open(tallies / kind, "ab", buffering=0) as tally:
            tally.write(b".")
            if (kind, tally.tell()) == (fatal_kind, fatal_count):
                (tallies / "stopping").write_text(str(os.getpid()))
                (tallies / "stopping").rename(tallies / "stopped")
                signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)
        state.is_counting = False

    def audit(event, arguments):
        is_write = event in _WRITES or (event == "open" and arguments[2] & os.O_CREAT)
        is_ours = is_write and str(arguments[0]).startswith(str(project))
        if is_ours and not getattr(state, "is_counting", False):
            count(_kind(str(arguments[0]).removeprefix(str(project))))

    def connect(file, *more, plain=sqlite3.connect, **options):
        database = plain(file, *more, **options)
        if str(file).startswith(str(project)):  # This stops in the middle of a transaction.
            database.set_trace_callback(
                lambda statement: statement == "COMMIT" and count(_kind(str(file)))
            )
        return database

    sys.addaudithook(audit)
    sqlite3.connect = sqlite3.dbapi2.connect = connect


def _kind(path):
    if ".partial-mlflow.db" in path:
        return "the first database"
    if "mlflow.db" in path or "/artifacts/" in path:
        return "a sync"
    if "/checkpoints/" in path:
        return "a checkpoint"
    return "an export" if path.startswith("/exported") else "another write"
