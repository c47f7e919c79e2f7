"""What the engine asks of the hardware."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from runner.backends.team import Team
from runner.environment import available_cores


@dataclass(frozen=True)
class Backend:
    strategy: tf.distribute.Strategy
    device_kind: str
    devices: str
    """In words, such as `2 x NVIDIA T4`."""
    team: Team = field(default_factory=Team)

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def alone(self) -> "Backend":
        """A backend on which this process can compute without the rest of its team."""
        return (
            self
            if self.team.size == 1
            else Backend(tf.distribute.get_strategy(), self.device_kind, self.devices)
        )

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

    def sum_over_replicas(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function on every replica, and add up the tensors that it returns."""
        if self.replicas == 1:
            return self.strategy.run(function, arguments)
        like: Any = None

        # As one vector: a single message between workers, summed in an order that never varies.
        def packed(*arguments: Any) -> tf.Tensor:
            nonlocal like
            like = function(*arguments)
            return tf.concat(
                [tf.reshape(tf.cast(each, tf.float32), [-1]) for each in tf.nest.flatten(like)], 0
            )

        total = self.strategy.reduce("SUM", self.strategy.run(packed, arguments), axis=None)
        models = tf.nest.flatten(like)
        parts = tf.split(total, [math.prod(each.shape) for each in models])
        tensors = [
            tf.cast(tf.reshape(part, each.shape), each.dtype)
            for part, each in zip(parts, models, strict=True)
        ]
        return tf.nest.pack_sequence_as(like, tensors)


def use_threads(wanted: int) -> int:
    """Ask for a number of threads, and return the number in force: a process sets it only once."""
    with suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(wanted)
        tf.config.threading.set_inter_op_parallelism_threads(wanted)
    return tf.config.threading.get_intra_op_parallelism_threads() or available_cores()
