"""`data=csv`: a table."""

from runner.workloads.tables.source import csv

__all__ = ["csv"]
