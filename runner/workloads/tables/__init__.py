"""Tables: reading their files, inferring their columns, and encoding them for a model."""

from runner.core.workload import Workload

WORKLOAD = Workload(
    encoders={"table": "runner.workloads.tables.encoder.TableEncoder"},
    endpoints={"table": "runner.workloads.tables.raw_endpoint.raw_endpoint"},
    readers={"columns": "runner.workloads.tables.encoder.read_columns"},
    format_options="runner.workloads.tables.format_options",
    early_sources=["runner.data.csv.csv"],
    requirements=["chardet>=7.8", "pyarrow", "python-calamine"],
)
