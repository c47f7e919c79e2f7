"""What trialrun reads from its surroundings, and what the libraries must find there."""

import ctypes
import os
import platform
import re
import sys
from pathlib import Path

from runner.errors import ConfigError
from runner.utils.machine import available_cores, visible_cores
from runner.utils.redaction import redact

_REQUIRED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "KERAS_BACKEND": "tensorflow",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_DEFAULTS = {
    # MLflow's own defaults block for minutes on a dead server. The mirror does its own retrying.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # Otherwise oneDNN sets up the kernels of a convolution's gradients anew at each step.
    "TF_MKL_OPTIMIZE_PRIMITIVE_MEMUSE": "0",
    # Otherwise a process that only loads a model takes all the memory of every GPU.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}
OWN_THREAD_POOLS = "TF_OVERRIDE_GLOBAL_THREADPOOL"
"""Lets batch shards have other threads than the rest. TensorFlow reads it at its first op."""
_THREADS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare_environment() -> None:
    """Call before TensorFlow or MLflow is imported. Child processes inherit the result."""
    cores = available_cores()
    threads = dict.fromkeys(_THREADS, str(cores)) if cores < visible_cores() else {}
    # TensorFlow leaves oneDNN off without AVX-512, though it is up to twice as fast there too.
    kernels = {"TF_ENABLE_ONEDNN_OPTS": "1"} if platform.machine() == "x86_64" else {}
    pools = {} if "tensorflow" in sys.modules else {OWN_THREAD_POOLS: "true"}
    for name, value in (_DEFAULTS | threads | kernels | pools).items():
        os.environ.setdefault(name, value)
    os.environ.update(_REQUIRED)


def fix_hash_order() -> None:
    """Start this command anew with `PYTHONHASHSEED` set, which its workers then inherit.

    A script that numbers a `set` of words would otherwise number them differently on a resume.
    """
    words = sys.argv[1:]
    # Not if another program calls the command line, since that program would start again.
    if "PYTHONHASHSEED" not in os.environ and sys.orig_argv[-len(words) :] == words:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONHASHSEED": "0"})


def keep_freed_memory() -> None:
    """Stop glibc from releasing buffers that the next call needs. Only for our own processes."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def default_home() -> Path:
    return local_path("$TRIALRUN_HOME", os.environ.get("TRIALRUN_HOME") or "runs")


def local_path(name: str, text: str) -> Path:
    """The absolute path that a flag or a variable gives."""
    if problem := url_problem(name, text):
        raise ConfigError(problem)
    return Path(text).expanduser().absolute()


def url_problem(name: str, path: str | None) -> str | None:
    """As a path, `s3://bucket` would be a local folder called `s3:`."""
    if not (path and re.match(r"[a-zA-Z][\w+.-]*://", path)):
        return None
    return (
        f"{name}={redact(path)} is a URL, but it must be a path on this machine. To keep runs and "
        "models in S3 or the like, log to an MLflow server that stores its artifacts there, with "
        "tracking.uri=http://HOST:PORT. A run then survives the loss of its machine "
        "(see docs/tracking.md)."
    )


def our_root() -> Path:
    """The folder from which `runner` is imported."""
    return Path(__file__).parents[2]


def python_command(module: str) -> list[str]:
    """The command that runs `main()` of one of our modules, installed or not, from any folder."""
    root = str(our_root())
    # Collecting garbage during the imports takes a quarter of their time, and frees nothing.
    script = (
        f"import gc, sys; sys.path.append({root!r}); gc.disable(); from {module} import main; "
        "gc.freeze(); gc.enable(); main()"
    )
    return [sys.executable, "-P", "-c", script]


def program_name() -> str:
    """What this user types to start trialrun."""
    return f"python {sys.argv[0]}" if Path(sys.argv[0]).name == "run.py" else "trialrun"
