"""Text and other files as bytes: predicting the next one, and generating new files."""

from runner.core.workload import Workload

WORKLOAD = Workload(
    tasks={"bytes": "runner.workloads.bytes.task.NextByte"},
    encoders={"bytes": "runner.workloads.bytes.predicting.ByteEncoder"},
    decoders={"bytes": "runner.workloads.bytes.predicting.ByteDecoder"},
    commands={"generate": "runner.workloads.bytes.generate"},
)
