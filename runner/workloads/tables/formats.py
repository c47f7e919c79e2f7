"""Moved to `table`."""

from runner.workloads.tables.table import choose_decimal

decimal_of = choose_decimal
