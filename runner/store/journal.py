"""The journal, `metrics.jsonl`: lines of metrics, in which each (metric, step) stands once."""

import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from runner.utils.files import flush_to_disk, to_json, write_text

_BEYOND_ANY_COUNT = 1e15


@dataclass(frozen=True)
class Entry:
    step: int
    time: float
    metrics: dict[str, float]

    @property
    def line(self) -> str:
        return to_json(vars(self)) + "\n"


def is_timing(metric: str) -> bool:
    """Whether a metric measures the machine, so that a replay of its step gives another value."""
    return metric.startswith("system/") or metric.endswith(("_per_second", "/input_wait"))


def whole_lines(file: Path, start: int = 0) -> bytes:
    """The journal from a byte on, up to its last line break. What follows is torn or unfinished."""
    try:
        with file.open("rb") as stream:
            stream.seek(start)
            content = stream.read()
    except FileNotFoundError:
        return b""
    return content[: content.rfind(b"\n") + 1]


def parse(content: bytes) -> Iterator[Entry]:
    for line in content.split(b"\n")[:-1]:
        try:
            raw = json.loads(line)
            values = raw["metrics"].items()
            metrics = {name: math.nan if value is None else float(value) for name, value in values}
            entry = Entry(int(raw["step"]), float(raw["time"]), metrics)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            continue  # A damaged line costs only its own values.
        if 0 <= entry.step < _BEYOND_ANY_COUNT and 0 <= entry.time < _BEYOND_ANY_COUNT:
            yield entry


def read(file: Path) -> Iterator[Entry]:
    return parse(whole_lines(file))


def at(file: Path, step: int | None) -> dict[str, float]:
    """The metrics of one step. Only its own lines are parsed."""
    lines = re.findall(rb'\{"step": %d,.*\n' % step, whole_lines(file)) if step is not None else []
    return {name: v for entry in parse(b"".join(lines)) for name, v in entry.metrics.items()}


def span(file: Path) -> tuple[float, float] | None:
    """When training first logged something, and when it last did."""
    lines = whole_lines(file).splitlines(keepends=True)
    lines = [line for line in lines if b'"train/' in line or b'"val/' in line]
    times = [entry.time for entry in parse(b"".join(lines[:1] + lines[-1:]))]
    return (times[0], times[-1]) if times else None


def curves(entries: Iterable[Entry]) -> dict[str, dict[int, float]]:
    """Each metric's values by step, in the order of the steps."""
    found: dict[str, dict[int, float]] = {}
    for entry in sorted(entries, key=lambda entry: entry.step):
        for name, value in entry.metrics.items():
            found.setdefault(name, {})[entry.step] = value
    return found


class Journal:
    """The writer, for a run that goes on from the checkpoint at `step`."""

    def __init__(self, file: Path, step: int) -> None:
        self._file, self._checkpoint = file, step
        file.touch()
        content = whole_lines(file)
        os.truncate(file, len(content))
        self.latest: dict[str, float] = {}
        """Each metric's last value, up to the step that the run has now reached."""
        entries = sorted(parse(content), key=lambda entry: entry.step)
        self.damaged_lines = content.count(b"\n") - len(entries)
        self.reach = entries[-1].step if entries else 0
        for entry in entries:
            if entry.step <= step:
                self.latest |= entry.metrics
        self._earlier = _by_step(entries)
        """What earlier starts recorded. A script repeats some of it from before the checkpoint."""
        self._measured: dict[int, Entry] = {}
        """What this start has recorded, by step."""

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        """Write what is missing. A replay that gives other values replaces the earlier start's."""
        values = {name: float(value) for name, value in metrics.items()}
        now, earlier = round(time.time(), 3), self._earlier.get(step, {})
        measured = self._measured.setdefault(step, Entry(step, now, {})).metrics
        missing = {
            name: value
            for name, value in values.items()
            if name not in earlier and str(measured.get(name)) != str(value)  # A NaN repeats too.
        }
        measured |= values
        repeated = {name: earlier[name] for name in values if name in earlier}
        self.latest |= values
        if any(_contradicts(name, stored, values[name]) for name, stored in repeated.items()):
            self._cut_back()
            return
        self.latest |= repeated
        if missing and not (earlier and all(map(is_timing, missing))):
            with self._file.open("a", encoding="utf-8") as stream:
                stream.write(Entry(step, now, missing).line)

    def end_at(self, step: int) -> None:
        """The run is over. Drop whatever an earlier start recorded beyond its last step."""
        if any(later > step and later not in self._measured for later in self._earlier):
            self._cut_back()

    def commit(self) -> None:
        flush_to_disk(self._file)

    def _cut_back(self) -> None:
        """Keep what was logged up to the checkpoint, and what this start has measured."""
        measured, kept = curves(self._measured.values()), []
        for entry in read(self._file):
            step, values = entry.step, entry.metrics.items()
            rest = {name: value for name, value in values if step not in measured.get(name, ())}
            if step <= self._checkpoint and rest:
                kept.append(Entry(step, entry.time, rest))
        lines = (entry.line for entry in [*kept, *self._measured.values()] if entry.metrics)
        write_text(self._file, "".join(lines))
        self._earlier = _by_step(kept)


def _by_step(entries: Iterable[Entry]) -> dict[int, dict[str, float]]:
    found: dict[int, dict[str, float]] = {}
    for entry in entries:
        found.setdefault(entry.step, {}).update(entry.metrics)
    return found


def _contradicts(metric: str, stored: float, replayed: float) -> bool:
    both_non_finite = not (math.isfinite(stored) or math.isfinite(replayed))
    return stored != replayed and not both_non_finite and not is_timing(metric)
