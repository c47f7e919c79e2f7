import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import tensorflow as tf

from runner.backends.backend import Backend
from runner.backends.cluster import membership
from runner.backends.local import before_first_op, use_gpus
from runner.backends.team import Team
from runner.constraints import Count, Positive
from runner.status import EXIT_FAILED
from runner.terminal import say


def multi_worker(*, local_workers: Count | None, port: Count, join_minutes: Positive) -> Backend:
    """By now, any `local_workers` have been started and are named in the environment."""
    place, gpus = membership(), tf.config.list_physical_devices("GPU")
    neighbours = local_workers or 1
    if place.is_slurms:
        resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
            port_base=port, gpus_per_node=0, gpus_per_task=0, auto_set_gpu=False
        )
    else:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if len(gpus) >= neighbours > 1:
        each = len(gpus) // neighbours
        gpus = gpus[place.rank * each : (place.rank + 1) * each]
    names = use_gpus(gpus) or "CPU"
    with before_first_op(), _waiting_at_most(join_minutes):
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    team = Team(strategy, place.rank, place.size)
    return Backend(strategy, "GPU" if gpus else "CPU", f"{place.size} workers with {names}", team)


@contextmanager
def _waiting_at_most(minutes: float) -> Iterator[None]:
    """Joining blocks outside Python, where neither an exception nor a handler could end it."""

    def give_up() -> None:
        say(
            f"Error: the other workers did not join within backend.join_minutes={minutes:g}. "
            "Check that they have started, and can reach this one.",
            "red",
        )
        os._exit(EXIT_FAILED)

    with ExitStack() as stack:
        timer = threading.Timer(60 * minutes, give_up)
        timer.start()
        stack.callback(timer.cancel)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
        yield
