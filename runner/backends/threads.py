"""How a run uses the cores. TensorFlow fixes this at a process's first op."""

from contextlib import suppress

import tensorflow as tf

from runner.utils.environment import available_cores

# These models' ops are too small to share among threads, so each thread takes some of the rows.
_MOST_LANES = {
    "runner.models.byte_gru.byte_gru": 4,  # Each lane has its own copy of the graph.
    "runner.models.convnet.convnet": 2,
    "runner.models.dual_net.dual_net": 2,  # A convolution has two gradients to run side by side.
}
_FEWEST_ROWS_IN_A_LANE = 16

_threading = tf.config.threading


def use_threads(wanted: int) -> int:
    """Ask for a number of threads, and return the number in force."""
    with suppress(RuntimeError):
        _threading.set_intra_op_parallelism_threads(wanted)
        _threading.set_inter_op_parallelism_threads(wanted)
    return _threading.get_intra_op_parallelism_threads() or available_cores()


def lanes_pay_off(model: str, batch_size: int, threads: int) -> bool:
    """`model` is a `_target_`."""
    rows, spare = divmod(batch_size, threads)
    has_rows = rows >= _FEWEST_ROWS_IN_A_LANE and not spare
    return 1 < threads <= _MOST_LANES.get(model, 1) and has_rows


def use_lanes() -> bool:
    """Have each op keep to one thread, and say whether that is in force."""
    with suppress(RuntimeError):
        _threading.set_intra_op_parallelism_threads(1)
    return bool(_threading.get_intra_op_parallelism_threads() == 1)
