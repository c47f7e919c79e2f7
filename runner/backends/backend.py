"""What the engine asks of the hardware."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from runner.backends.collective import Collective
from runner.nn.gradients import is_sparse


@dataclass(frozen=True)
class Backend:
    strategy: tf.distribute.Strategy
    device_kind: str
    devices: str
    """In words, such as `2 x NVIDIA T4`."""
    collective: Collective = field(default_factory=Collective)

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def alone(self) -> "Backend":
        """A backend on which this process can compute without the other workers."""
        if self.collective.size == 1:
            return self
        return Backend(tf.distribute.get_strategy(), self.device_kind, self.devices)

    def on_first_replica(self) -> AbstractContextManager[Any]:
        """Place the ops that follow a sum over replicas where that sum is."""
        if self.replicas == 1 or self.device_kind == "TPU":
            return nullcontext()
        scope: AbstractContextManager[Any] = tf.device(self.strategy.extended.worker_devices[0])
        return scope

    def shard_batch(self, batch: dict[str, tf.Tensor]) -> tuple[Any, Any]:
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
        """Run a function on every replica, and add up the tensors that it returns.

        The rows of sparse gradients are joined instead.
        """
        if self.replicas == 1:
            return self.strategy.run(function, arguments)
        like: Any = None

        # One vector for each dtype: few messages between workers, summed in an order that is fixed.
        def call_and_pack(*arguments: Any) -> tuple[dict[str, tf.Tensor], list[Any]]:
            nonlocal like
            like = function(*arguments)
            sparse = filter(is_sparse, tf.nest.flatten(like))
            return {
                dtype: tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
                for dtype, tensors in _by_dtype(like).items()
            }, [(rows.values, rows.indices) for rows in sparse]

        vectors, sparse = self.strategy.run(call_and_pack, arguments)
        joined = iter(sparse)
        parts = {}
        for dtype, tensors in _by_dtype(like).items():
            total = self._all_reduced(vectors[dtype])
            parts[dtype] = iter(tf.split(total, [math.prod(tensor.shape) for tensor in tensors]))

        def unpack(tensor: Any) -> Any:
            if not is_sparse(tensor):
                return tf.reshape(next(parts[tensor.dtype.name]), tensor.shape)
            values, indices = (self.strategy.gather(part, axis=0) for part in next(joined))
            return tf.IndexedSlices(values, indices, tensor.dense_shape)

        return tf.nest.map_structure(unpack, like)

    def _all_reduced(self, vectors: Any) -> tf.Tensor:
        """The sum, made on the replicas' own devices. `strategy.reduce` makes it on the host."""
        total = self.strategy.extended.reduce_to("SUM", vectors, destinations=vectors)
        copies = self.strategy.experimental_local_results(total)
        with tf.control_dependencies(copies):  # A collective hangs unless every device takes part.
            return tf.identity(copies[0])


def _by_dtype(structure: Any) -> dict[str, list[tf.Tensor]]:
    groups: dict[str, list[tf.Tensor]] = {}
    for tensor in tf.nest.flatten(structure):
        if not is_sparse(tensor):
            groups.setdefault(tensor.dtype.name, []).append(tensor)
    return groups
