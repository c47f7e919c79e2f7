"""How a run uses the cores. TensorFlow fixes this at a process's first op."""

from contextlib import suppress

import tensorflow as tf

from runner.utils.environment import available_cores

_threading = tf.config.threading


def use_threads(wanted: int) -> int:
    """Ask for a number of threads, and return the number in force."""
    with suppress(RuntimeError):
        _threading.set_intra_op_parallelism_threads(wanted)
        _threading.set_inter_op_parallelism_threads(wanted)
    return _threading.get_intra_op_parallelism_threads() or available_cores()


def use_one_thread_per_op() -> bool:
    """Have each op keep to one thread, and say whether that is in force."""
    with suppress(RuntimeError):
        _threading.set_intra_op_parallelism_threads(1)
    return bool(_threading.get_intra_op_parallelism_threads() == 1)
