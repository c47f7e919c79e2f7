"""Where a run trains. A backend is made before TensorFlow's first op, which fixes its devices."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from runner.environment import available_cores
from runner.errors import ConfigError


@dataclass(frozen=True)
class Backend:
    strategy: tf.distribute.Strategy
    device_kind: str
    devices: str
    """In words, such as `1 x NVIDIA T4`."""

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def share_out(self, batch: dict[str, tf.Tensor]) -> tuple[Any, Any]:
        """Each replica's rows of a global batch, and its number, to pass to `strategy.run`."""

        def share(context: tf.distribute.experimental.ValueContext) -> tuple[Any, Any]:
            replica = context.replica_id_in_sync_group
            rows = {
                name: tf.split(values, self.replicas)[replica] for name, values in batch.items()
            }
            return rows, tf.constant(replica, tf.int64)

        shares, replica = self.strategy.experimental_distribute_values_from_function(share)
        return shares, replica


def auto() -> Backend:
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus:
        return cpu()
    with suppress(RuntimeError):  # An earlier run in this process has decided.
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
    return Backend(tf.distribute.get_strategy(), "GPU", name)


def cpu() -> Backend:
    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError as error:
        raise ConfigError(
            "backend=cpu cannot hide the GPU from a process that has already used TensorFlow. "
            "Start a new process, or use backend=auto."
        ) from error
    tf.config.experimental.enable_op_determinism()
    return Backend(tf.distribute.get_strategy(), "CPU", "CPU")


def use_threads(wanted: int) -> int:
    """Ask for a number of threads, and return the number in force: a process sets it only once."""
    with suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(wanted)
        tf.config.threading.set_inter_op_parallelism_threads(wanted)
    return tf.config.threading.get_intra_op_parallelism_threads() or available_cores()
