"""Which source reads the files of `evaluate --data`, for a model trained on each data option."""

from pathlib import Path
from typing import Any

from runner.core.workload import load_declared

# Their `path`, if they have one, does not name labelled examples to score.
_NOT_READERS = ("digits", "fashion_mnist", "custom")


def settings_for(choice: str, target: str, arguments: dict[str, Any], path: Path) -> dict[str, Any]:
    """The `data` settings that read `path`, given those that the model was trained with."""
    if choose := load_declared("other_data", choice):
        return dict(choose(arguments | {"_target_": target}, path))
    if choice in _NOT_READERS or "path" not in arguments:
        name = "npz" if path.suffix == ".npz" or any(path.glob("*.npy")) else "image_folder"
        return {"_target_": f"runner.data.{name}.{name}", "path": str(path)}
    unsplit = dict.fromkeys(arguments.keys() & {"val_path", "test_path", "group", "time"})
    return arguments | unsplit | {"_target_": target, "path": str(path)}
