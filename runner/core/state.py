"""The one protocol for whatever must outlive a restart."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

State = dict[str, Any]
"""Numbers, text, NumPy arrays, and lists and dictionaries of those."""


@runtime_checkable
class Stateful(Protocol):
    def get_state(self) -> State: ...

    def set_state(self, state: State) -> None: ...


class Parts:
    """Named parts as one state. Those that have none are passed over."""

    def __init__(self, parts: Mapping[str, object]) -> None:
        self._parts = {name: part for name, part in parts.items() if isinstance(part, Stateful)}

    def get_state(self) -> State:
        return {name: part.get_state() for name, part in self._parts.items()}

    def set_state(self, state: State) -> None:
        for name, part in self._parts.items():
            if name in state:
                part.set_state(state[name])
