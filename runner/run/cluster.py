"""Starting the non-chief workers of a `multi_worker` run, and telling which worker this is."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from runner.backends.cluster import membership, tf_config
from runner.config.config import Config
from runner.errors import ConfigError
from runner.store.provenance import processor
from runner.usercode import from_python
from runner.utils.environment import python_command
from runner.utils.machine import available_cores
from runner.utils.terminal import log

_MULTI_WORKER = "runner.backends.multi_worker.multi_worker"
_LOOPBACK = "127.0.0.1"


def is_multi_worker(config: Config) -> bool:
    return config.settings.backend.target == _MULTI_WORKER


def is_non_chief(config: Config) -> bool:
    """Whether this process was started by someone else, to work under another as its chief."""
    is_started_by_others = is_multi_worker(config) and config.value("backend.local_workers") is None
    return is_started_by_others and membership().rank > 0


def in_one_process(config: Config) -> Config:
    """The same replicas on one machine, for a check or a replay."""
    if not is_multi_worker(config):
        return config
    replicas = config.settings.pinned.replicas or config.value("backend.local_workers") or 1
    return config.on_backend("runner.backends.local.mirrored", devices=replicas)


def require_trusted_network(config: Config) -> None:
    """TensorFlow binds its servers to 0.0.0.0, whatever addresses the cluster has."""
    size = config.value("backend.local_workers") if is_multi_worker(config) else None
    if size and config.settings.backend.arguments.get("trusted_network") is not True:
        raise ConfigError(
            "backend.local_workers would let anyone who can reach this machine run code as you: "
            "TensorFlow's workers listen on every network interface, without authentication. Use "
            f"backend=mirrored backend.devices={size}, which opens no port. Or, if you trust the "
            "network and this machine's users, add backend.trusted_network=true."
        )


@contextmanager
def local_workers(config: Config, code: Path | None) -> Iterator[Config]:
    """Start the other `backend.local_workers`, if any, and yield the config for their chief."""
    size = config.value("backend.local_workers") if is_multi_worker(config) else None
    if size is None:
        yield config
        return
    if type(size) is not int or size < 2:
        raise ConfigError(f"backend.local_workers={size} is not allowed. Give 2 or more.")
    require_trusted_network(config)
    passed = from_python.pack_objects()
    if config.settings.pinned.threads is None:
        shared = max(1, available_cores() // size)
        config = config.with_values({"pinned.threads": shared, "pinned.processor": processor()})
    addresses = _free_addresses(size)
    with ExitStack() as stack:
        os.environ["TF_CONFIG"] = tf_config(addresses, 0)
        stack.callback(os.environ.pop, "TF_CONFIG")
        for rank in range(1, size):
            output = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                python_command("runner.run.non_chief"),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"TF_CONFIG": tf_config(addresses, rank)},
            )
            stack.callback(_stop_worker, process, rank, output)
            assert process.stdin
            pickle.dump((config.tree, code, sys.path, passed), process.stdin)
            process.stdin.flush()
        yield config


def _free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [f"{_LOOPBACK}:{probe.getsockname()[1]}" for probe in probes]


def _stop_worker(process: "subprocess.Popen[bytes]", rank: int, output: IO[bytes]) -> None:
    if process.poll() not in (None, 0):
        output.seek(0)
        log(
            f"Worker {rank} ended with code "
            f"{process.returncode}:\n{output.read().decode(errors='replace')}"
        )
    process.kill()
    process.communicate()
