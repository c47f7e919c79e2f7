"""Stand-ins for terminals, containers and GPUs. A command's process calls one as its `before`."""

import fcntl
import os
import signal
import termios
from pathlib import Path

from runner.utils import machine


def write_container(folder, files, cgroup="0::/\n"):
    """What the kernel would show under /proc and /sys/fs/cgroup."""
    named = {"proc/self/cgroup": cgroup} | {f"cgroup/{name}": text for name, text in files.items()}
    for name, text in named.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n" if name.startswith("cgroup") else text)
    return folder


def enter_container(folder, set_attribute=setattr):
    """The container of `write_container`, on a node with 96 cores."""
    set_attribute(machine, "PROC", Path(folder, "proc"))
    set_attribute(machine, "CGROUPS", Path(folder, "cgroup"))
    set_attribute(os, "sched_getaffinity", lambda pid: range(96))


def write_into(fifo):
    """As with `2>&1 | …`."""
    _write_to(os.open(fifo, os.O_WRONLY))


def log_in(terminal, *, nohup=False):
    """Make it this session's terminal, so that the kernel sends SIGHUP when it is closed."""
    descriptor = os.open(terminal, os.O_RDWR)
    fcntl.ioctl(descriptor, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    _write_to(descriptor)


def _write_to(descriptor):
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)
