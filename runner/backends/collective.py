"""The processes that train one run together. Most runs have only one.

Every worker must make the same calls in the same order.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from runner.core.source import Array

_WORD = np.dtype(np.int64)  # Collectives on a GPU do not take int32.


@dataclass(frozen=True)
class Collective:
    strategy: tf.distribute.Strategy | None = None
    rank: int = 0
    size: int = 1

    @property
    def is_chief(self) -> bool:
        """Only the chief writes files and tracks."""
        return self.rank == 0

    def gather(self, number: int) -> list[int]:
        """Each worker's number, by rank. No worker goes on until all have called."""
        if self.size == 1:
            return [number]
        mine = np.zeros(self.size, np.int64)
        mine[self.rank] = number
        return list(self._sum(mine).tolist())

    def barrier(self) -> None:
        self.gather(0)

    def broadcast(self, message: bytes) -> bytes:
        """The message of the lowest rank that has one. Empty, if none has."""
        lengths = self.gather(len(message))
        if self.size == 1 or not any(lengths):
            return message
        sender, length = next((rank, length) for rank, length in enumerate(lengths) if length)
        padded = (message if sender == self.rank else b"").ljust(
            length + -length % _WORD.itemsize, b"\0"
        )
        return self._sum(np.frombuffer(padded, _WORD)).tobytes()[:length]

    def _sum(self, values: Array) -> Array:
        assert self.strategy
        # A worker with several replicas must still count once.
        local = len(self.strategy.extended.worker_devices)
        contributions = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(values * (context.replica_id_in_sync_group % local == 0))
        )
        return np.asarray(self.strategy.reduce("SUM", contributions, axis=None))
