"""What a workload declares to the core, as `WORKLOAD` in its folder's `__init__.py`.

It declares dotted names, not objects, so that nothing is imported until it is needed.
"""

import importlib
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from runner.errors import ConfigError

_ROOT = __name__.partition(".")[0]  # In a logged model, the package has a name of its own.
_OWN_TASKS = {
    "class": "runner.tasks.classification.Classification",
    "value": "runner.tasks.regression.Regression",
    "labels": "runner.tasks.multilabel.Multilabel",
}

Part = Literal[
    "tasks",
    "encoders",
    "decoders",
    "endpoints",
    "readers",
    "writers",
    "commands",
    "other_data",
    "parts_read",
]


@dataclass(frozen=True, kw_only=True)
class Workload:
    tasks: Mapping[str, str] = field(default_factory=dict)
    """The task that `task=auto` makes, by the spec's kind of target."""
    encoders: Mapping[str, str] = field(default_factory=dict)
    """A subclass of `serving.inputs.Encoder`, by the `kind` of a source's `encoding`."""
    decoders: Mapping[str, str] = field(default_factory=dict)
    """A subclass of `serving.outputs.Decoder`, by the `kind` of a task's `decoding`."""
    endpoints: Mapping[str, str] = field(default_factory=dict)
    """The function that makes a SavedModel's `raw` endpoint, by the kind of encoding."""
    readers: Mapping[str, str] = field(default_factory=dict)
    """The function that reads files as `pixels` or as `columns`, for a model of plain arrays."""
    writers: Mapping[str, str] = field(default_factory=dict)
    """The function that writes what `predict` gives in place of CSV, by the kind of decoding."""
    commands: Mapping[str, str] = field(default_factory=dict)
    """A module with `add_arguments` and `execute`, by the subcommand's name."""
    other_data: Mapping[str, str] = field(default_factory=dict)
    """By `data` option, a function that gives the `data` settings for `evaluate --data`.

    It gets the trained settings and the path. Without one, the path replaces `data.path`.
    """
    objectives: Mapping[str, str] = field(default_factory=dict)
    """By `data` option, the default `objective.metric`, where the loss would mislead."""
    parts_read: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a source that reads only parts of its folder, their globs. Outputs may go beside them."""
    format_options: str | None = None
    """A module with `add_arguments` and `read_arguments`, for flags that state a file's format."""
    early_sources: Sequence[str] = ()
    """Sources that need no TensorFlow and cache what they read, so are opened before it loads."""
    requirements: Sequence[str] = ()
    """What a logged model must install if it carries any of this workload's code."""


@cache
def find_workloads() -> dict[str, Workload]:
    """By the name of each one's folder."""
    package = importlib.import_module(f"{_ROOT}.workloads")
    return {
        folder.name: importlib.import_module(f"{package.__name__}.{folder.name}").WORKLOAD
        for folder in pkgutil.iter_modules(package.__path__)
    }


def find_declared(part: Part) -> dict[str, Any]:
    """What all the workloads declare for one part."""
    found: dict[str, Any] = {}
    for workload in find_workloads().values():
        found |= getattr(workload, part)
    return found


def find_tasks() -> dict[str, str]:
    """The name of the task for each kind of target."""
    return _OWN_TASKS | find_declared("tasks")


def load_declared(part: Part, key: str) -> Any:
    """The object that a workload declares under this key, or None."""
    name = find_declared(part).get(key)
    return resolve(name, [name]) if name else None


def resolve(name: str, allowed: Iterable[str]) -> Any:
    """Import a name only if it is allowed, since a signature can come from anywhere."""
    if name not in allowed:
        raise ConfigError(
            f"This model needs {name}, which none of trialrun's workloads declares. If a newer "
            "trialrun wrote it, upgrade trialrun."
        )
    return pkgutil.resolve_name(_ROOT + name.removeprefix("runner"))


def default_objective(data_option: str | None) -> str:
    found = (one.objectives.get(data_option or "") for one in find_workloads().values())
    return next(filter(None, found), "val/loss")
