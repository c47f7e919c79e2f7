"""Giving each trial to a worker that has its graph. This saves time, and changes no result."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from runner.config.marks import Mark
from runner.config.overrides import spell
from runner.config.settings import keys_with
from runner.config.tree import is_under
from runner.sweep.space import Point
from runner.workers.launchers import CacheAffinity

_Item = TypeVar("_Item")

_KEYS_LOOKED_AT = 64


def is_traced(key: str) -> bool:
    """Whether a setting takes part in tracing the step."""
    fed = keys_with(Mark.OUTSIDE_GRAPH, Mark.GRAPH_INPUT, Mark.OPTIONAL_GRAPH_INPUT)
    return not is_under(key, *fed)


def affects_graph(key: str) -> bool:
    """Whether two of its values may need two compiled graphs, which captured numbers do not."""
    is_captured = key == "optimizer.weight_decay" or (is_under(key, "model") and "dropout" in key)
    return is_traced(key) and not is_captured


def graph_key(point: Point) -> str:
    """It is shared by points that probably share a graph. Only a worker can tell for sure."""
    return spell({key: value for key, value in point.items() if affects_graph(key)})


def order_by_affinity(
    keyed: Iterable[tuple[str, _Item]], affinity: Callable[[str], CacheAffinity]
) -> Iterator[_Item]:
    """Each time, the earliest of the items that suit the idle workers best."""
    queues: dict[str, deque[_Item]] = {}
    for key, item in keyed:
        queues.setdefault(key, deque()).append(item)
    while queues:
        key = max(itertools.islice(queues, _KEYS_LOOKED_AT), key=affinity)
        yield queues[key].popleft()
        if not queues[key]:
            del queues[key]
