"""The game of Go: SGF files, Minigo's training examples, and the next move."""

from pathlib import Path
from typing import Any

from runner.core.workload import Workload

WORKLOAD = Workload(
    tasks={"go": "runner.workloads.go.task.PolicyAndValue"},
    encoders={"go": "runner.workloads.go.predicting.PositionEncoder"},
    decoders={"go": "runner.workloads.go.predicting.MoveDecoder"},
    commands={"convert": "runner.workloads.go.convert"},
    other_data={"go_bigtable": "runner.workloads.go.choose_files"},
)


def choose_files(trained: dict[str, Any], path: Path) -> dict[str, Any]:
    return {"_target_": "runner.data.go.go", "path": str(path)}
