"""`data=text`: files as bytes."""

from runner.workloads.bytes.source import text

__all__ = ["text"]
