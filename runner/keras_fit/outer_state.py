"""Carrying what callbacks do to the values around them through a checkpoint."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from runner.core.state import State, Stateful
from runner.keras_fit.callback_state import CONTAINERS, pack, unpack
from runner.keras_fit.outer_values import OuterValues, layout_of
from runner.store.copies import Copies

_MUTABLE = (*CONTAINERS, np.ndarray, np.random.Generator)


class OuterState:
    """The globals, closures and objects that have changed since the callbacks were given.

    They may be secrets or data, so they go into a local copy, and a checkpoint only names that.
    """

    def __init__(
        self, callbacks: Mapping[str, keras.callbacks.Callback], model: keras.Model, copies: Copies
    ) -> None:
        self._callbacks, self._copies = callbacks, copies
        self._values = OuterValues(dict(callbacks), model)
        self._unchanged: set[str] = set()
        """The costly slots that were found unchanged, since a callback was last called."""

    def note_call(self) -> None:
        self._unchanged.clear()

    def get(self) -> State:
        """`lost` names what has changed and cannot be stored."""
        slots, objects = self._values.slots, self._objects()
        known = {id(value): path for path, value in objects.items()}
        changes, lost, used = {}, set(), set[str]()
        for path, slot in slots.items():
            if path in self._unchanged or not slot.has_changed():
                self._unchanged.update([path] if slot.is_costly else [])
                continue
            value, new = slot.read(), dict[int, str]()
            try:
                if slot.write is None or (slot.digest and layout_of(value) != slot.layout):
                    raise TypeError  # Such as an optimizer that has made its variables since.
                refs = ChainMap(new, known)
                changes[path] = pack(value) if slot.digest else _pack_items(value, refs, used)
                known |= new
            except (TypeError, RecursionError):
                lost.add(slot.label)
        stored = {
            "changes": changes,
            "layouts": [[path, slots[path].layout] for path in changes],
            "objects": sorted(used & self._values.objects.keys()),
        }
        copy = self._copies.add_state(stored) if changes else None
        kept = {slots[path].label for path in changes}
        return {"copy": copy, "kept": sorted(kept), "lost": sorted(lost)}

    def find_lost(self, state: State) -> list[str]:
        """The names that `set` cannot restore."""
        changes = self._load(state)
        return sorted({*state["lost"], *([] if changes else state["kept"])})

    def set(self, state: State) -> None:
        """Call after the callbacks have their own state."""
        changes, objects = self._load(state), self._objects()
        if changes is None:
            return
        for path, slot in self._values.slots.items():
            if slot.write is None:
                continue
            if path in changes:
                packed = changes[path]
                with suppress(KeyError):  # It holds an attribute that its callback has lost.
                    slot.write(unpack(packed) if slot.digest else _unpack_items(packed, objects))
            elif not slot.digest and slot.label not in state["lost"] and slot.has_changed():
                slot.write(slot.first)  # `on_train_begin` has run again.
        self.note_call()

    def _load(self, state: State) -> State | None:
        """None if the copy is missing, or was made when other values were around."""
        if not state["copy"]:
            return {}
        stored = self._copies.find_state(state["copy"])
        return stored["changes"] if stored and self._fits(stored) else None

    def _fits(self, stored: State) -> bool:
        slots = self._values.slots
        has_slots = all(path in slots and slots[path].layout == x for path, x in stored["layouts"])
        return has_slots and self._values.objects.keys() >= set(stored["objects"])

    def _objects(self) -> dict[str, Any]:
        """Those that a stored value refers to, so that what was one object is one again."""
        attributes = {
            f"{key}:{name}": value
            for key, callback in self._callbacks.items()
            if not isinstance(callback, Stateful)
            for name, value in vars(callback).items()
            if isinstance(value, _MUTABLE)
        }
        return attributes | self._values.objects


def _pack_items(items: list[Any], known: MutableMapping[int, str], used: set[str]) -> list[Any]:
    def pack_one(value: Any) -> Any:
        if value is not None and id(value) in known:
            used.add(known[id(value)])
            return ["known", known[id(value)]]
        packed = pack(value, pack_one)
        if not isinstance(value, _MUTABLE):
            return packed
        known[id(value)] = name = f"#{id(value)}"
        return ["new", name, packed]

    return list(map(pack_one, items))


def _unpack_items(items: list[Any], objects: dict[str, Any]) -> list[Any]:
    def unpack_one(packed: Any) -> Any:
        match packed:
            case ["known", name]:
                return objects[name]
            case ["new", name, value]:
                objects[name] = unpack(value, unpack_one)
                return objects[name]
        return unpack(packed, unpack_one)

    return list(map(unpack_one, items))
