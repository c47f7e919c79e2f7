"""The data that a sweep's worker keeps from one trial to the next."""

import glob
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from runner.config.settings import Settings
from runner.core.source import Array, ModelNeeds, Source, source_extras
from runner.core.state import Stateful
from runner.datasets.adjusted import Augmented
from runner.datasets.cache import stamps
from runner.factory.parts import context_of, open_source
from runner.usercode.user_code import is_named_in, is_ours
from runner.usercode.user_state import checksum

Pins = dict[str, Any] | None

_MOST_SOURCES = 10
_MOST_BYTES_IN_USE = 2 << 30


@dataclass
class OpenedData:
    source: Source
    key: str
    pins: set[str]
    """Each `pinned.data` under which the data would be opened as it was here."""
    may_have_state: bool = False
    """Whether it holds an object of the user's, such as a `Source` or an augmentation."""
    token: str = ""
    """It is another for each source that `for_model` makes."""
    _state: int | None = None
    _latest: tuple[ModelNeeds, Source] | None = None

    def for_model(self, needs: ModelNeeds) -> Source:
        """The same object for the same needs, since making it may read all the data."""
        if not self._latest or self._latest[0] != needs:
            self._latest = needs, source_extras(self.source).for_model(needs)
            if _to_json(None) in self.pins:
                self.pins.add(_to_json(source_extras(self._latest[1]).pins))
            self.token, self._state = uuid.uuid4().hex, self._checksum()
        return self._latest[1]

    @property
    def in_use(self) -> Source:
        return self._latest[1] if self._latest else self.source

    @property
    def is_repeatable(self) -> bool:
        """Whether a second run would get from it what the first did."""
        if isinstance(self.source, Stateful) or source_extras(self.in_use).inexact:
            return False
        return self._state is not None and self._state == self._checksum()

    def _checksum(self) -> int | None:
        return checksum({"source": self.in_use}) if self.may_have_state else 0


@dataclass
class KeptData:
    while_opening: Callable[[], AbstractContextManager[None]] = nullcontext
    opened: list[OpenedData] = field(default_factory=list)
    times_opened: int = 0
    _returned: dict[str, Any] = field(default_factory=dict)
    """What the user's function last returned, which serves every fold and batch size."""

    def find(self, settings: Settings, pins: Pins) -> OpenedData | None:
        key = _key(settings)
        fitting = (data for data in self.opened if data.key == key and _to_json(pins) in data.pins)
        return next((data for data in fitting if data.is_repeatable), None)

    def open(self, settings: Settings, pins: Pins, split_codes: Array | None = None) -> OpenedData:
        found = self.find(settings, pins)
        if found and _has_split(found.source, split_codes):
            return found
        has_room = psutil.Process().memory_info().rss < _MOST_BYTES_IN_USE
        self.opened = [data for data in self.opened if has_room and data.is_repeatable]
        del self.opened[: 1 - _MOST_SOURCES]
        self.times_opened += 1
        with self.while_opening():
            source = open_source(
                settings.data, context_of(settings, pins, split_codes), self._returned
            )
        is_users = isinstance(source, Augmented) or not type(source).__module__.startswith(
            "runner."
        )
        may_have_state = is_users and is_named_in(settings.data.model_dump(by_alias=True))
        self.opened.append(OpenedData(source, _key(settings), {_to_json(pins)}, may_have_state))
        return self.opened[-1]


def _has_split(source: Source, codes: Array | None) -> bool:
    return codes is None or np.array_equal(codes, np.asarray(source_extras(source).split_codes))


def _key(settings: Settings) -> str:
    """Only a source that has state reads the seed, and only a user's pipeline the run's length."""
    context = replace(context_of(settings, None), seed=0)
    if is_ours(settings.data.target):
        context = replace(context, steps=None)
    # Files that were touched are opened again, and their digest then tells if they have changed.
    files = stamps(_named_files(settings.data.arguments))
    return repr((settings.data.target, settings.data.arguments, context, files))


def _named_files(arguments: dict[str, Any]) -> Iterator[Path]:
    """What the path settings name. A folder gives its own entries, since more could take long."""
    for value in (value for key, value in arguments.items() if key.endswith("path") and value):
        for pattern in map(str, value if isinstance(value, list) else [value]):
            matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
            for path in map(Path, sorted(matches)):
                # A pipe is left out, as it can be read only once.
                yield from sorted(path.iterdir()) if path.is_dir() else filter(Path.is_file, [path])


def _to_json(pins: Pins) -> str:
    return json.dumps(pins or None, sort_keys=True)
