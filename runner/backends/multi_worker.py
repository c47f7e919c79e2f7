import faulthandler
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from runner.backends.backend import Backend
from runner.backends.cluster import Membership, membership
from runner.backends.local import before_first_op, use_gpus
from runner.backends.team import Team
from runner.constraints import Count, Positive
from runner.terminal import say

resolvers = tf.distribute.cluster_resolver


def multi_worker(*, local_workers: Count | None, port: Count, join_minutes: Positive) -> Backend:
    """By now, any `local_workers` have been started and are named in the environment."""
    place, gpus = membership(), tf.config.list_physical_devices("GPU")
    if local_workers and (each := len(gpus) // local_workers):
        gpus = gpus[place.rank * each : (place.rank + 1) * each]
    names = use_gpus(gpus) or "CPU"
    resolver = (
        _from_slurm(place, port, len(gpus))
        if place.is_slurms
        else resolvers.TFConfigClusterResolver()
    )
    with before_first_op(), _waiting_at_most(join_minutes):
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    team = Team(strategy, place.rank, place.size)
    return Backend(strategy, "GPU" if gpus else "CPU", f"{place.size} workers with {names}", team)


def _from_slurm(place: Membership, port: int, gpus: int) -> Any:
    # It is asked only for the addresses. It would deal out GPUs too, which Slurm has already done.
    slurm = resolvers.SlurmClusterResolver(
        port_base=port, gpus_per_node=place.size, gpus_per_task=1, auto_set_gpu=False
    )
    return resolvers.SimpleClusterResolver(
        slurm.cluster_spec(), task_type="worker", task_id=place.rank, num_accelerators={"GPU": gpus}
    )


@contextmanager
def _waiting_at_most(minutes: float) -> Iterator[None]:
    """Joining holds the interpreter, so no thread or signal handler of Python's could end it."""
    say(f"Waiting for the other workers, and giving up after backend.join_minutes={minutes:g}…")
    with ExitStack() as stack:
        faulthandler.dump_traceback_later(60 * minutes, exit=True)
        stack.callback(faulthandler.cancel_dump_traceback_later)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        yield
