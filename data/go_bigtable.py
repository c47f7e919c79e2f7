"""`data=go_bigtable`: games of Go in Bigtable."""

from runner.workloads.go.bigtable import go_bigtable

__all__ = ["go_bigtable"]
