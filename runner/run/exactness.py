"""What can keep a resumed run from being bit-identical to an unbroken one."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from runner.config.config import Config
from runner.config.resuming import FREE
from runner.config.settings import Pinned
from runner.config.tree import flatten, is_under
from runner.nn.step_cost import STATEFUL_RANDOM_OPS
from runner.utils.redaction import redact_values

_IN_WORDS = {
    "environment": "a setting that comes from the environment has changed",
    "used": "the model's own optimizer, loss or default arguments have changed",
    "data": "the data is read in another order or way",
    "schedule_steps": "its learning rate schedule is laid out again for the new length",
    "teacher_digest": "the teacher has changed",
}


def environment_digest(config: Config) -> str | None:
    """A digest of the settings that `${oc.env:…}` fills in, since their values are not stored."""
    interpolated = (key for key, value in flatten(config.tree).items() if "${" in str(value))
    keys = [key for key in interpolated if not is_under(key, *FREE)]
    values = redact_values({key: config.value(key) for key in keys})
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16] if keys else None


def changed_pins(before: Pinned, now: Pinned) -> Iterator[str]:
    if before.corrected:  # Its other pins were made by other code.
        yield before.corrected
        return
    for name, old in before:
        if name != "given" and old != (new := getattr(now, name)):
            yield _IN_WORDS.get(name, f"{name} was {old} and is {new}")


def raw_random_ops(traced: Any) -> list[str]:
    """The stateful random ops in a graph. Their state is in no checkpoint."""
    functions = traced.graph.as_graph_def().library.function
    ops = {node.op for function in functions for node in function.node_def}
    return sorted(ops & STATEFUL_RANDOM_OPS)
