"""`data=go`: games of Go in files."""

from runner.workloads.go.source import go

__all__ = ["go"]
