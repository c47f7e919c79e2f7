"""Several processes, perhaps on several machines, as one strategy."""

import faulthandler
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from runner.backends.backend import Backend
from runner.backends.cluster import Membership, membership, place_on_node
from runner.backends.collective import Collective
from runner.backends.local import before_first_op, share_of, use_gpus
from runner.core.constraints import Count, Positive
from runner.core.signals import terminations
from runner.nn.tensorflow_internals import slurm_tasks_by_host
from runner.utils.terminal import duration, say

resolvers = tf.distribute.cluster_resolver
methods = tf.distribute.experimental.CommunicationImplementation


def multi_worker(
    *,
    local_workers: Count | None,
    port: Count,
    join_minutes: Positive,
    trusted_network: bool = False,
) -> Backend:
    """By now, any `local_workers` are running, as `trusted_network` allowed, and in $TF_CONFIG."""
    worker, present = membership(), tf.config.list_physical_devices("GPU")
    index, count = (worker.rank, local_workers) if local_workers else place_on_node()
    gpus = share_of(present, index, count)
    # TensorFlow's default is a ring through the hosts. NCCL refuses two workers on one GPU.
    method = methods.NCCL if len(present) >= count else methods.AUTO
    options = tf.distribute.experimental.CommunicationOptions(implementation=method)
    names = use_gpus(gpus) or "CPU"
    resolver = (
        _from_slurm(worker, port, len(gpus))
        if worker.uses_slurm
        else resolvers.TFConfigClusterResolver()
    )
    # Workers that were started together, here, have died if they take longer than a minute.
    minutes = min(join_minutes, 1) if local_workers else join_minutes
    with before_first_op(), _waiting_at_most(minutes):
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    collective = Collective(strategy, worker.rank, worker.size)
    return Backend(
        strategy, "GPU" if gpus else "CPU", f"{worker.size} workers with {names}", collective
    )


def _from_slurm(worker: Membership, port: int, gpus: int) -> Any:
    # TensorFlow's own resolver sorts the hosts as text, which is not the order of Slurm's ranks.
    hosts = slurm_tasks_by_host(
        os.environ["SLURM_STEP_NODELIST"], os.environ["SLURM_STEP_TASKS_PER_NODE"]
    )
    addresses = [f"{host}:{port + task}" for host, count in hosts for task in range(count)]
    cluster = tf.train.ClusterSpec({"worker": addresses})
    return resolvers.SimpleClusterResolver(
        cluster, task_type="worker", task_id=worker.rank, num_accelerators={"GPU": gpus}
    )


@contextmanager
def _waiting_at_most(minutes: float) -> Iterator[None]:
    """Joining holds the interpreter, so no thread or signal handler of Python's could end it."""
    say(f"Waiting for the other workers, and giving up after {duration(60 * minutes)}…")
    with ExitStack() as stack:
        faulthandler.dump_traceback_later(60 * minutes, exit=True)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        for number in (signal.SIGINT, *terminations()):
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        yield
