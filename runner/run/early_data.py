"""Opening the data before TensorFlow is imported, so that a bad file is reported at once."""

from pathlib import Path

from runner.config.settings import Settings
from runner.config.targets import instantiate
from runner.core.source import Array, Context, Source
from runner.core.spec import TargetKind
from runner.core.workload import find_tasks, find_workloads

_SOURCES = [name for workload in find_workloads().values() for name in workload.early_sources]
# These need no TensorFlow either, but would be read twice by a run that trains.
_UNCACHED_SOURCES = ("runner.data.digits.digits", "runner.data.fashion_mnist.fashion_mnist")
# The `target` of each task of ours, which takes TensorFlow to look up.
_WANTED: dict[str, TargetKind | None] = {"runner.tasks.auto.auto": None}
_WANTED |= {task: kind for kind, task in find_tasks().items()}


def check_data_early(settings: Settings, split_codes: Array | None = None) -> Source | None:
    """The data, if it is of a kind that can be opened now, and quickly again."""
    return open_early(settings, split_codes) if settings.data.target in _SOURCES else None


def open_early(settings: Settings, split_codes: Array | None = None) -> Source | None:
    """The data, if it can be opened without TensorFlow."""
    data, task, pinned = settings.data, settings.task.target, settings.pinned
    is_adjusted = {"scale", "augment", "live", "steps_per_epoch"} & data.arguments.keys()
    is_plain = data.target in _UNCACHED_SOURCES and not is_adjusted
    if not (data.target in _SOURCES or is_plain) or task not in _WANTED:
        return None
    paths = (value for key, value in data.arguments.items() if key.endswith("path"))
    if not any(Path(path).is_fifo() for path in paths if isinstance(path, str)):  # Read only once.
        context = Context(
            _WANTED[task],
            pinned=pinned.data or {},
            split_codes=split_codes,
            embeds_columns=settings.model.embeds_columns,
        )
        source: Source = instantiate("data", data, context=context)
        return source
    return None
