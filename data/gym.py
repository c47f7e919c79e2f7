"""`data=gym`: a Gymnasium environment."""

from runner.workloads.q_learning.source import Replay

__all__ = ["Replay"]
