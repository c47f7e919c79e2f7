"""Moved to `table`."""

from runner.workloads.tables.table import decimal_of as decimal_of
